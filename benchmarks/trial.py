"""One contender in a process of its own. It also runs in NeMo's environment.

A contender is a function that returns endless (units of work, batch) pairs. This prints one line of
JSON when the imports are done, and one with the result; it goes on after a line on standard input.
"""

import importlib
import itertools
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

Batches = Iterator[tuple[float, Any]]


def timed(batches: Batches, first_pass: int, seconds: float, start: float) -> dict[str, float]:
    """Units a second during the first pass over the files, start-up included, and after it."""
    units = sum(count for count, _ in itertools.islice(batches, first_pass))
    first = units / (time.perf_counter() - start)
    for _ in itertools.islice(batches, 4):  # What was prefetched may belong to the first pass.
        pass
    units, start = 0, time.perf_counter()
    for number, (count, _) in enumerate(batches, 1):
        units += count
        if (elapsed := time.perf_counter() - start) >= seconds and number % first_pass == 0:
            break
    return {"first": first, "later": units / elapsed}


def save_outputs(batches: Batches, count: int, path: str) -> None:
    """Each tensor's shape, and its values: of a large one, every 101st."""
    arrays = {}
    for number, (_, batch) in enumerate(itertools.islice(batches, count)):
        for key, value in batch.items():
            if hasattr(value, "numpy"):
                flat = value.cpu().numpy().reshape(-1)
                arrays[f"{key} {number}"] = flat[:: 1 if flat.size < 10**5 else 101].copy()
                arrays[f"shape of {key} {number}"] = np.array(value.shape)
    np.savez(path, **arrays)


def _tell(result: object) -> None:
    print("\nTRIAL " + json.dumps(result), flush=True)
    sys.stdin.readline()


def main() -> None:
    order = json.loads(sys.argv[1])
    module, *_ = map(importlib.import_module, [order["module"], *order["imports"]])
    _tell("imported")
    start = time.perf_counter()
    batches = getattr(module, order["function"])(**order["options"])
    if not isinstance(batches, Iterator):  # a measurement of its own
        _tell(batches)
    elif order.get("outputs"):
        save_outputs(batches, order["first_pass"], order["outputs"])
        _tell("saved")
    else:
        _tell(timed(batches, order["first_pass"], order["seconds"], start))


if __name__ == "__main__":
    main()
