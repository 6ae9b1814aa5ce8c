import sys
import time

if __name__ == "__main__":
    started = time.monotonic()  # Importing torch and DALI counts towards the deadline.
    from benchmarks.gpu.cli import main

    sys.exit(main(sys.argv[1:], started))
