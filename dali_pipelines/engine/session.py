"""A loader's background work, from its first batch until it is closed.

Nothing here refers to the loader, so dropping the loader lets it be collected and closed.
"""

import atexit
import copy
import itertools
import math
import os
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from functools import partial

from dali_pipelines.engine.background import Background
from dali_pipelines.engine.collator import Collator
from dali_pipelines.engine.columns import Padding
from dali_pipelines.engine.cuda import hand_over
from dali_pipelines.engine.job import ErrorPolicy, Job
from dali_pipelines.engine.kind import Kind, Target
from dali_pipelines.engine.options import Options
from dali_pipelines.engine.placement import resolve_device, resolve_workers
from dali_pipelines.engine.prefetcher import Prefetcher
from dali_pipelines.engine.state import Cursor
from dali_pipelines.engine.upcoming import Upcoming
from python_ops.errors import CacheTooSmall
from python_ops.plan.planner import Planner
from python_ops.plan.steps import Draw
from python_ops.read_ahead.tickets import ReadAhead
from python_ops.samples.loading import SampleLoader
from python_ops.workers.pool import Outcome, Pool
from python_ops.workers.spares import Spares

_LEAST_FOR_PROCESSES = 64  # samples; fewer are loaded before a process has started
_PATIENCE_SECONDS = 5.0  # on closing, for a thread that may be stuck
_MOST_COLLATORS = 8
_open: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Notices:
    """Warnings from the background. Each is given once, on the caller's thread."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[str, type[Warning]]] = deque()
        self._given: set[str] = set()

    def add(self, text: str, category: type[Warning] = UserWarning) -> None:
        self._waiting.append((text, category))

    def give(self) -> None:
        while self._waiting:
            text, category = self._waiting.popleft()
            if text not in self._given:
                self._given.add(text)
                warnings.warn(text, category, stacklevel=2)


class Session:
    def __init__(
        self,
        kind: Kind,
        planner: Planner,
        options: Options,
        ranks: tuple[int, int],
        rehearse: bool,
        notices: Notices,
        spares: Spares | None,
    ) -> None:
        self._kind, self._planner, self._options = copy.copy(kind), planner, options
        self._ranks, self._notices, self.owner = ranks, notices, os.getpid()
        self._workers = workers = resolve_workers(options.num_workers, ranks[1])
        padded = {name: Padding(f"{name}_lens", fill) for name, fill in options.pad.items()}
        self.collator = Collator(
            resolve_device(options.device),
            rehearse,
            workers,
            padded | dict(kind.padded),
            kind.dataset.origin,
        )
        processes = takes_processes(options, workers, planner.order.length)
        reads = kind.dataset.reads()
        self._ahead = ReadAhead(reads, workers, processes, notices.add) if reads else None
        shared = [self._ahead.memory.fileno()] if self._ahead else []
        loader = SampleLoader(kind.dataset, options.map, options.pad)
        self._pool = Pool(loader, workers, processes, notices.add, shared, spares)
        # On the CPU's shortcut collating is real work, so several batches are collated at once.
        parallel = self.collator.shortcut and not kind.in_order
        collators = min(workers, _MOST_COLLATORS) if parallel else 1
        self._collators = Background("collator", collators)
        # Batches leave in order, so a worker needs a spare sample while a slow one holds them up.
        self._least_samples = 2 * workers - 1 + (collators - 1) * kind.small_batches
        self._prefetcher: Prefetcher | None = None
        self._head: tuple[int, int] | None = None
        """The epoch and position of the batch that the prefetcher gives next."""
        _open.add(self)

    def seek(self, cursor: Cursor) -> None:
        """Go on from `cursor`, keeping what was prefetched if it starts there."""
        if self._head != cursor[:2]:
            self._cancel()
            skip: ErrorPolicy = "skip and refill" if self._planner.options.even_steps else "skip"
            make = partial(
                Job,
                kind=self._kind,
                pool=self._pool,
                collator=self.collator,
                on_error=skip if self._options.on_error == "skip" else "raise",
            )
            upcoming = Upcoming(cursor, self._planner, self._ranks, self._ahead)
            depth, least = self._options.prefetch, self._least_samples
            self._prefetcher = Prefetcher(upcoming, make, self._collators, depth, least)
            self._head = cursor[:2]

    def take(self) -> Job:
        prefetcher, self._head = self._prefetcher, None
        assert prefetcher is not None
        try:
            prefetcher.wait(self._options.timeout, self._warn_of_stall)
        finally:
            self._notices.give()
        job = prefetcher.take()
        steps, following = job.steps, job.step + 1
        last = following >= len(steps)
        self._head = (steps.epoch + 1, 0) if last else (steps.epoch, steps.position(following))
        if job.event is not None and job.batch is not None:
            hand_over(job.batch, job.event, self.collator.device)
        return job

    def outcomes(self, draws: Iterator[Draw]) -> Iterator[Outcome]:
        """Each draw's sample or error, in order, without collating them."""
        prepare = partial(self._kind.prepare, Target(self.collator.device, "never"))
        loadings = (self._pool.submit([draw], prepare) for draw in draws)
        queue = deque(itertools.islice(loadings, 2 * self._workers))
        while queue:
            (outcome,) = queue.popleft().result()
            if isinstance(outcome, CacheTooSmall):  # The sample is sound.
                raise outcome
            yield outcome
            self._notices.give()
            queue.extend(itertools.islice(loadings, 1))

    def close(self, patient: bool = True) -> None:
        """If `patient`, wait a while for worker threads, which cannot be killed."""
        if os.getpid() != self.owner:
            return
        _open.discard(self)
        self._cancel()
        self._pool.stop()
        # Pipelines belong to the one collator's thread. If that is held up, it closes them later.
        self._collators.submit(self._kind.close)
        self._collators.submit(self.collator.close)
        self._collators.close(_PATIENCE_SECONDS)
        deadline = time.monotonic() + (_PATIENCE_SECONDS if patient else 0.1)
        self._pool.join(deadline)
        if self._ahead:
            self._ahead.close(deadline)

    def abandon(self) -> None:
        """Close for the garbage collector, which may be running on a thread that closing waits
        for: one of our own, or the one on which fsspec makes requests."""
        if threading.current_thread() is threading.main_thread():
            self.close()
        else:
            threading.Thread(target=self.close, name="closing-dali-pipelines").start()

    def _cancel(self) -> None:
        prefetcher, self._prefetcher, self._head = self._prefetcher, None, None
        if prefetcher:
            prefetcher.cancel()
        if self._ahead:
            self._ahead.cancel()

    def _warn_of_stall(self, text: str) -> None:
        self._notices.give()
        warnings.warn(text, stacklevel=2)


def takes_processes(options: Options, workers: int, samples: float = math.inf) -> bool:
    if options.worker_type == "auto":
        return workers > 1 and samples >= _LEAST_FOR_PROCESSES
    return options.worker_type == "process"


# A forked child has a session's objects, but must not free its CUDA memory.
_inherited: list[Session] = []
os.register_at_fork(after_in_child=lambda: _inherited.extend(_open))


@atexit.register
def _close_all() -> None:
    for session in list(_open):
        session.close()
