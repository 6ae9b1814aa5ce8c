"""A loader's workers and its read-ahead, which start and end together."""

import itertools
import time
from functools import partial
from typing import Literal

from dali_pipelines.engine.options import Options
from python_ops.plan.randomness import key_of
from python_ops.read_ahead import process as fetcher
from python_ops.read_ahead.tickets import ReadAhead
from python_ops.samples.loading import SampleLoader
from python_ops.workers.forks import Child, ForkServer, Program
from python_ops.workers.pool import Pool, in_threads_because
from python_ops.workers.process import Warn
from python_ops.workers.serve import serve

Where = Literal["processes", "threads", "caller"]

_LEAST_FOR_PROCESSES = 64  # samples; fewer are not worth a fork


def where_to_load(options: Options, workers: int, samples: int, runs_user_code: bool) -> Where:
    """Code that was written for a `DataLoader` runs where it would run in one."""
    if options.worker_type != "auto":
        return "processes" if options.worker_type == "process" else "threads"
    if runs_user_code and options.num_workers == 0:
        return "threads" if options.timeout else "caller"  # which could not time itself out
    is_worthwhile = workers > 1 and samples >= _LEAST_FOR_PROCESSES
    return "processes" if runs_user_code or is_worthwhile else "threads"


class Workers:
    """Worker processes see this process as it is when this is made."""

    def __init__(
        self, loader: SampleLoader, where: Where, count: int, key: int, warn: Warn
    ) -> None:
        """`key` decides the seeds that `get_worker_info` gives."""
        self._count, self._key, self._starts = count, key, [itertools.count() for _ in range(count)]
        reads, self._server = loader.dataset.reads(), None
        if where == "processes":
            programs: dict[str, Program] = {"worker": partial(serve, loader)}
            programs |= {"fetcher": partial(fetcher.serve, reads)} if reads else {}
            try:
                self._server = ForkServer(programs, loader.runs_user_code)
            except OSError as error:
                warn(in_threads_because(f"they cannot be started: {error}"), UserWarning)
        self.ahead = ReadAhead(reads, count, self._server, warn) if reads else None
        start = self._start if self._server else None
        self.pool = Pool(loader, 0 if where == "caller" else count, start, warn)

    def close(self, patience: float) -> None:
        """`patience` is the seconds to wait for worker threads, and for the user's code."""
        self.pool.stop()
        self.pool.join(deadline := time.monotonic() + patience)
        self.pool.start = None  # It refers back to this.
        if self.ahead:
            self.ahead.close(deadline)
        if self._server:
            self._server.close()

    def _start(self, number: int, memory: int) -> Child:
        assert self._server
        descriptors = [memory, self.ahead.memory.fileno()] if self.ahead else [memory]
        # A worker that replaces a dead one must not repeat its draws.
        seed = key_of(self._key, number, next(self._starts[number]))
        return self._server.start("worker", descriptors, number, self._count, seed)
