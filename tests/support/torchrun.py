"""Real ranks on this machine."""

import os
import subprocess
import sys


def torchrun(world, script, folder, timeout):
    """Runs `script folder` on each rank, with the folder as its cache too."""
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "XDG_CACHE_HOME": str(folder)}
    return subprocess.run(
        [sys.executable, *launch, f"--nproc-per-node={world}", script, folder],
        capture_output=True, text=True, timeout=timeout, env=os.environ | environment,
    )  # fmt: skip
