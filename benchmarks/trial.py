"""A process that runs contenders. It also runs in NeMo's environment.

A contender is a function that returns endless (units of work, batch) pairs. This does its imports,
says so, and then answers each order on standard input with lines of JSON on the descriptor that is
its first argument. An order runs in a fork, which is as good as a fresh process and saves
NeMo's half minute of imports.
"""

import itertools
import json
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np
import psutil

Batches = Iterator[tuple[float, Any]]


def _used(batches: Batches) -> Batches:
    """Read every page, as a training step would. Until then, shared memory is not even mapped."""
    for units, batch in batches:
        for value in batch.values():
            if hasattr(value, "numpy") and not value.is_cuda:
                value.numpy().reshape(-1)[:: 4096 // value.element_size()].sum()
        batch = value = None
        yield units, None


def _cpu_seconds() -> np.ndarray:
    """Those of this process, and those of its workers with the programs that they have run."""
    workers = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            workers += sum(child.cpu_times()[:4])
    return np.array([time.process_time(), workers])


def timed(batches: Batches, start: float, order: dict[str, Any]) -> None:
    """Tell how the first pass over the files went, start-up included, and then the later rounds.

    A round is whole passes. The file `paused` holds the seconds for which the harness has kept this
    process stopped.
    """
    stopped = np.memmap(order["paused"], np.float64, "r") if "paused" in order else np.zeros(1)

    def clock() -> float:
        before, now = float(stopped[0]), time.perf_counter()
        return now - before if stopped[0] == before else clock()

    def passes(count: int) -> float:
        return sum(units for units, _ in itertools.islice(batches, count * order["first_pass"]))

    _tell({"units": passes(1), "seconds": clock() - start})
    if not order["rounds"]:
        return
    for _ in itertools.islice(batches, order.get("skip", 0)):
        pass
    speeds, count, cpu = [], 0, _cpu_seconds()
    for _ in range(order["rounds"]):
        units, start = 0.0, clock()
        while not units or clock() - start < order["seconds"]:
            units, count = units + passes(1), count + order["first_pass"]
        speeds.append(units / (clock() - start))
    main, workers = (_cpu_seconds() - cpu) / count
    _tell({"speeds": speeds, "main_cpu": main, "workers_cpu": workers})


def _saving(batches: Batches, order: dict[str, Any]) -> Batches:
    """Save the first pass's tensors: each shape, and the values or, if large, every 101st."""
    arrays = {}
    for number, (units, batch) in enumerate(itertools.islice(batches, order["first_pass"]), 1):
        for key, value in batch.items():
            if hasattr(value, "numpy"):
                flat = value.cpu().numpy().reshape(-1)
                step = 1 if flat.size < 10**5 or order.get("whole") else 101
                arrays[f"{key} {number}"] = flat[::step].copy()
                arrays[f"shape of {key} {number}"] = np.array(value.shape)
        if number == order["first_pass"]:
            np.savez(order["outputs"], **arrays)
        yield units, batch
    batch = value = flat = None
    yield from batches


def _tell(result: object) -> None:
    os.write(int(sys.argv[1]), json.dumps(result).encode() + b"\n")


def _run(module: ModuleType, order: dict[str, Any]) -> None:
    os.environ["XDG_CACHE_HOME"] = order["cache"]
    start = time.perf_counter()
    batches = getattr(module, order["function"])(**order["options"])
    if not isinstance(batches, Iterator):  # a measurement of its own
        _tell(batches)
    else:
        timed(_used(_saving(batches, order) if "outputs" in order else batches), start, order)
    signal.pause()  # The harness ends this process and all of its workers.


def main() -> None:
    module, *_ = map(pkgutil.resolve_name, sys.argv[2:])
    _tell("imported")
    for line in sys.stdin:
        if not os.fork():
            try:
                _run(module, json.loads(line))
            except BaseException:
                traceback.print_exc()
            os._exit(1)  # without waiting for the threads that a failure has left
        if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGKILL:
            sys.exit("the contender failed")
        _tell("ended")


if __name__ == "__main__":
    main()
