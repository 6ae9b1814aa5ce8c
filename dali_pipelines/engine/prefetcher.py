"""An ordered queue of the batches that are being made ahead of the caller."""

import math
from collections import deque
from collections.abc import Callable

from dali_pipelines.engine.background import Background, Future
from dali_pipelines.engine.job import Job
from dali_pipelines.engine.upcoming import Step, Upcoming
from python_ops.errors import printable, redact
from python_ops.workers.waiting import wait_awake

STALL_SECONDS = 60.0
"""A wait of this length is warned of."""
_MOST_NAMED = 10


class Prefetcher:
    """It holds `depth` batches, or more until they have `least_samples` in all."""

    def __init__(
        self,
        upcoming: Upcoming,
        start: Callable[[Step], Job],
        threads: Background,
        depth: int,
        least_samples: int,
    ) -> None:
        self._upcoming, self._start, self._threads, self._depth = upcoming, start, threads, depth
        self._least_samples, self._samples = least_samples, 0
        self._queue: deque[tuple[Job, Future]] = deque()
        self._cancelled = False

    def wait(self, timeout: float | None, on_stall: Callable[[str], None]) -> None:
        """Until the next job is done. `on_stall` is told, once a minute, what it waits for."""
        self._fill()
        job, future = self._queue[0]
        self._upcoming.look_ahead(job.steps)
        job.pool.help_until(future.done)
        left, stalls = timeout or math.inf, 0
        while not wait_awake(future.done.wait, min(left, STALL_SECONDS)):
            if left <= STALL_SECONDS:
                raise TimeoutError(f"no batch after timeout={timeout:g} s: {_awaited(job)}")
            left, stalls = left - STALL_SECONDS, stalls + 1
            on_stall(f"no batch after {stalls * STALL_SECONDS:g} s: {_awaited(job)}")

    def take(self) -> Job:
        """The job that `wait` has waited for."""
        if self._cancelled:
            raise RuntimeError("the loader was closed")
        job, _ = self._queue.popleft()
        self._samples -= job.size or 1
        self._fill()
        return job

    def cancel(self) -> None:
        self._cancelled = True
        for job, _ in list(self._queue):
            job.cancel()

    def _fill(self) -> None:
        while len(self._queue) < self._depth or self._samples < self._least_samples:
            if not (step := next(self._upcoming, None)):
                return
            job = self._start(step)
            self._samples += job.size or 1
            self._queue.append((job, self._threads.submit(job.run)))


def _awaited(job: Job) -> str:
    """The job's samples that are being loaded; else the others that keep the workers from them."""
    running = job.pool.in_progress()
    draws = [draw for loading, draw in running if loading is job.loading]
    doing = "still loading"
    if job.samples and job.loading.done.is_set():
        doing, draws = "DALI is still working on", [sample.draw for sample in job.samples]
    draws = draws or [draw for _, draw in running] or list(job.loading.draws)
    origins = (job.collator.origin(draw.row) for draw in draws[:_MOST_NAMED])
    names = ", ".join(f"{path} ({where})" if where else path for path, where in origins)
    more = f" and {len(draws) - _MOST_NAMED} more" * (len(draws) > _MOST_NAMED)
    return printable(redact(f"{doing} {names}{more}"))
