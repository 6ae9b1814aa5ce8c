"""A process that runs contenders. It also runs in NeMo's environment.

A contender is a function that returns endless (units of work, batch) pairs. This does its imports,
says so, and then answers each order on standard input with lines of JSON on the descriptor that is
its first argument. An order normally runs in a fork, which is as good as a fresh process and saves
NeMo's half minute of imports.
"""

import importlib
import itertools
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

Batches = Iterator[tuple[float, Any]]


def _used(batches: Batches) -> Batches:
    """Read every page, as a training step would. Until then, shared memory is not even mapped."""
    for units, batch in batches:
        for value in batch.values():
            if hasattr(value, "numpy") and not value.is_cuda:
                value.numpy().reshape(-1)[:: 4096 // value.element_size()].sum()
        batch = value = None
        yield units, None


def timed(
    batches: Batches, first_pass: int, seconds: float, start: float, paused: str | None, skip: int
) -> None:
    """Tell the units a second of the first pass over the files, start-up included, and then later.

    The file `paused` holds the seconds for which the harness has kept this process stopped.
    """
    stopped = np.memmap(paused, np.float64, "r") if paused else np.zeros(1)

    def clock() -> float:
        before, now = float(stopped[0]), time.perf_counter()
        return now - before if stopped[0] == before else clock()

    units = sum(count for count, _ in itertools.islice(batches, first_pass))
    _tell(units / (clock() - start))
    for _ in itertools.islice(batches, skip):  # What was prefetched may belong to the first pass.
        pass
    units, start = 0, clock()
    for number, (count, _) in enumerate(batches, 1):
        units += count
        if (elapsed := clock() - start) >= seconds and number % first_pass == 0:
            break
    _tell(units / elapsed)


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
    os.write(int(sys.argv[1]), json.dumps(result).encode() + b"\n")


def _run(module: ModuleType, order: dict[str, Any]) -> None:
    os.environ["XDG_CACHE_HOME"] = order["cache"]
    start = time.perf_counter()
    batches = getattr(module, order["function"])(**order["options"])
    if not isinstance(batches, Iterator):  # a measurement of its own
        _tell(batches)
    elif order.get("outputs"):
        save_outputs(batches, order["first_pass"], order["outputs"])
        _tell("saved")
    else:
        paused, skip = order.get("paused"), order.get("skip", 4)
        timed(_used(batches), order["first_pass"], order["seconds"], start, paused, skip)
    signal.pause()  # The harness ends this process and all of its workers.


def main() -> None:
    module, *_ = map(importlib.import_module, sys.argv[2:])
    _tell("imported")
    for line in sys.stdin:
        order = json.loads(line)
        if not order["fork"] or not os.fork():
            _run(module, order)
        elif os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGTERM:
            sys.exit("the contender failed")
        _tell("ended")


if __name__ == "__main__":
    main()
