"""Finds the device without starting CUDA in this process, whose forks could then not use it."""

import os
import platform
import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

import av
import numpy as np
import nvidia.dali
import torch

from benchmarks.gpu.isolation import Failed, isolated


def find_gpu(seconds: float) -> tuple[str | None, str]:
    """The GPU's name, if there is one, and how to start processes that can use it.

    A fork saves each contender the imports. It cannot use CUDA if one of them has started it.
    """
    if torch.version.cuda is None:
        return None, "fork"
    ask = partial(isolated, _gpu_name, seconds / 2)
    try:
        (name,) = ask("fork")
    except Failed:
        name = None
    if name:
        return name, "fork"
    (name,) = ask("spawn")
    return name, "spawn" if name else "fork"


def _gpu_name() -> Iterator[str | None]:
    if torch.cuda.is_available():
        torch.zeros(1, device="cuda")
        yield torch.cuda.get_device_name()
    else:
        yield None


def describe() -> dict[str, Any]:
    return {
        "cores": len(os.sched_getaffinity(0)),
        "shared_memory_bytes": shutil.disk_usage("/dev/shm").free,  # A DataLoader needs gigabytes.
        "python": platform.python_version(),
        **{module.__name__: module.__version__ for module in (torch, nvidia.dali, av, np)},
    }
