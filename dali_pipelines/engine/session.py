"""A loader's background work, from its first batch until it is closed."""

import atexit
import itertools
import os
import threading
import weakref
from collections.abc import Iterator

from dali_pipelines.engine.job import Job
from dali_pipelines.engine.options import Options
from dali_pipelines.engine.placement import resolve_device, resolve_workers
from dali_pipelines.engine.recipe import Recipe, Turn
from dali_pipelines.engine.runtime import Runtime
from dali_pipelines.engine.state import Cursor
from dali_pipelines.engine.stream import Stream
from python_ops.plan.planner import Planner
from python_ops.plan.steps import Steps

_LEAST_FOR_PROCESSES = 64  # samples; fewer are loaded before a process has started
_open: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Session:
    def __init__(
        self,
        recipe: Recipe,
        planner: Planner,
        options: Options,
        ranks: tuple[int, int],
        rehearse: bool,
    ) -> None:
        self._recipe, self._planner, self._options, self._ranks = recipe, planner, options, ranks
        device, workers = resolve_device(options.device), resolve_workers(options)
        processes = wants_processes(options, workers, planner.order.length)
        self.runtime = Runtime(device, workers, processes, rehearse)
        self._stream: Stream | None = None
        self._head: tuple[int, int] | None = None
        """The epoch and position of the batch that the stream gives next."""
        self.owner = os.getpid()
        _open.add(self)

    def seek(self, cursor: Cursor) -> None:
        """Go on from `cursor`, keeping what was prefetched if it starts there."""
        if self._head == cursor[:2]:
            return
        self._end_stream()
        jobs = _jobs(self._recipe, self.runtime, self._planner, self._options, self._ranks, cursor)
        self._stream = Stream(jobs, self.runtime.workers, self._options.prefetch)
        self._head = cursor[:2]

    def take(self) -> Job:
        assert self._stream is not None
        self._head = None
        job = self._stream.take()
        steps, step = job.turn
        last = step + 1 >= len(steps)
        self._head = (steps.epoch + 1, 0) if last else (steps.epoch, steps.position(step + 1))
        return job

    def close(self) -> None:
        if os.getpid() != self.owner:  # A forked child has the objects but not the threads.
            return
        if self._stream:
            self._stream.stop()
        self.runtime.pool.interrupt()
        self._end_stream()
        self.runtime.close()

    def abandon(self) -> None:
        """Close for the garbage collector, which may be running inside one of our own threads."""
        if threading.current_thread().name.startswith("dali-pipelines"):
            threading.Thread(target=self.close, name="closing-dali-pipelines").start()
        else:
            self.close()

    def _end_stream(self) -> None:
        stream, self._stream, self._head = self._stream, None, None
        if stream:
            stream.stop()
            stream.join()
            self._recipe.stop()


def wants_processes(options: Options, workers: int, samples: int) -> bool:
    if options.worker_type != "auto":
        return options.worker_type == "process"
    return workers > 1 and samples >= _LEAST_FOR_PROCESSES


def _jobs(
    recipe: Recipe,
    runtime: Runtime,
    planner: Planner,
    options: Options,
    ranks: tuple[int, int],
    start: Cursor,
) -> Iterator[Job]:
    skip, refill = options.on_error == "skip", planner.options.even_steps
    for epoch in itertools.count(start.epoch):
        steps = Steps(planner, epoch, start.position if epoch == start.epoch else 0, *ranks)
        for step in range(max(1, len(steps))):  # An empty job marks an epoch with no steps.
            yield Job(recipe, runtime, Turn(steps, step), skip, refill)


@atexit.register
def _close_all() -> None:
    # Registered after DALI's own hook, so that it runs before DALI shuts its pipelines down.
    for session in list(_open):
        session.close()
