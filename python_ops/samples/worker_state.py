"""The process-wide state that code written for a `DataLoader`'s workers relies on.

It is set only in worker processes, which are ours. In a thread it is the training loop's.
"""

import random
import sys
from typing import Any

import numpy as np

_facts: dict[str, int] = {}
_described: Any = None


def begin(number: int, count: int, seed: int, dataset: Any) -> None:
    """At the start of worker `number` of `count`."""
    _facts.update(id=number, num_workers=count, seed=seed >> 1)
    seed_generators(seed)
    describe_worker(dataset)


def is_worker_process() -> bool:
    return bool(_facts)


def describe_worker(dataset: Any) -> None:
    """Have `torch.utils.data.get_worker_info()` answer, with this data set."""
    global _described
    if _facts and dataset is not _described:
        worker: Any = sys.modules["torch.utils.data._utils.worker"]
        worker._worker_info, _described = worker.WorkerInfo(**_facts, dataset=dataset), dataset


def seed_generators(key: int) -> None:
    """The global ones, which much existing code draws from."""
    random.seed(key)
    np.random.seed(key >> 32)  # Torch takes the other half. All 64 bits would cost 10 µs more.
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)
