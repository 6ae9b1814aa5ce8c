"""A loader's background work, from its first batch until it is closed.

Nothing here refers to the loader, so dropping the loader lets it be collected and closed.
"""

import atexit
import copy
import itertools
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

from dali_pipelines.engine import collate_fn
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
from dali_pipelines.engine.workers import Workers, where_to_load
from python_ops.errors import CacheTooSmall
from python_ops.plan.planner import Planner
from python_ops.plan.randomness import key_of
from python_ops.plan.steps import Draw
from python_ops.samples.loading import SampleLoader
from python_ops.workers.lock import Lock
from python_ops.workers.pool import Outcome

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
    ) -> None:
        self._kind, self._planner, self._options = copy.copy(kind), planner, options
        self._ranks, self._notices, self.owner = ranks, notices, os.getpid()
        self._count = count = resolve_workers(options.num_workers, ranks[1])
        padded = {name: Padding(f"{name}_lens", fill) for name, fill in options.pad.items()}
        self.collator = Collator(
            resolve_device(options.device),
            rehearse,
            count,
            padded | dict(kind.padded),
            kind.dataset.origin,
        )
        collate = options.collate_fn and partial(collate_fn.call, options.collate_fn, self._kind)
        # If processes give way to threads, the user's code may not be written for those.
        lock = nullcontext() if options.worker_type == "thread" else kind.dataset.lock or Lock()
        self._loader = SampleLoader(kind.dataset, options.map, options.pad, collate, lock)
        self._for_one_epoch = self._loader.runs_user_code
        """The user's code must see its objects as they are when each `for` begins. So its workers
        are new for each, and nothing of the next epoch is loaded ahead."""
        self._where = where_to_load(options, count, planner.order.length, self._for_one_epoch)
        self._workers: Workers | None = None
        # On the CPU's shortcut collating is real work, so several batches are collated at once.
        parallel = self.collator.shortcut and not kind.in_order
        collators = min(count, _MOST_COLLATORS) if parallel else 1
        self._collators = Background("collator", collators)
        # With a `collate_fn` each worker makes whole batches.
        self._depth = max(options.prefetch, count + 1) if collate else options.prefetch
        # Batches leave in order, so a worker needs a spare sample while a slow one holds them up.
        self._least_samples = 2 * count - 1 + (collators - 1) * kind.small_batches
        self._prefetcher: Prefetcher | None = None
        self._head: tuple[int, int] | None = None
        """The epoch and position of the batch that the prefetcher gives next."""
        _open.add(self)

    def seek(self, cursor: Cursor) -> None:
        """Begin a `for` at `cursor`, keeping what was prefetched if it starts there."""
        if self._head == cursor[:2] and not self._for_one_epoch:
            return
        self._cancel()
        if self._for_one_epoch:
            self._end_workers(_PATIENCE_SECONDS)
        workers = self._start_workers(cursor)
        skip: ErrorPolicy = "skip and refill" if self._planner.options.even_steps else "skip"
        make = partial(
            Job,
            kind=self._kind,
            pool=workers.pool,
            collator=self.collator,
            on_error=skip if self._options.on_error == "skip" else "raise",
        )
        upcoming = Upcoming(cursor, self._planner, self._ranks, workers.ahead, self._for_one_epoch)
        depth, least = self._depth, self._least_samples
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
            hand_over([job.batch, job.moved], job.event, self.collator.device)
        job.moved = []
        if last and self._for_one_epoch:  # They hold the user's files and connections open.
            self._cancel()
            self._end_workers(_PATIENCE_SECONDS)
        return job

    def outcomes(self, draws: Iterator[Draw]) -> Iterator[Outcome]:
        """Each draw's sample or error, in order, without collating them."""
        prepare = partial(self._kind.prepare, Target(self.collator.device, "never"))
        pool = self._start_workers(Cursor()).pool
        loadings = (pool.submit([draw], prepare) for draw in draws)
        queue = deque(itertools.islice(loadings, 2 * self._count))
        while queue:
            pool.help_until(queue[0].done)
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
        if self._workers:
            self._workers.pool.stop()
        # Pipelines belong to the one collator's thread. If that is held up, it closes them later.
        self._collators.submit(self._kind.close)
        self._collators.submit(self.collator.close)
        self._collators.close(_PATIENCE_SECONDS)
        self._end_workers(_PATIENCE_SECONDS if patient else 0.1)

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
        if self._workers and self._workers.ahead:
            self._workers.ahead.cancel()

    def _start_workers(self, cursor: Cursor) -> Workers:
        if not self._workers:
            key = key_of(self._options.seed, self._ranks[0], cursor.epoch, cursor.position)
            self._workers = Workers(self._loader, self._where, self._count, key, self._notices.add)
        return self._workers

    def _end_workers(self, patience: float) -> None:
        workers, self._workers = self._workers, None
        if workers:
            if self._where == "processes" and not workers.pool.start:  # They have fallen back.
                self._where = "threads"
            workers.close(patience)

    def _warn_of_stall(self, text: str) -> None:
        self._notices.give()
        warnings.warn(text, stacklevel=2)


# A forked child has a session's objects, but must not free its CUDA memory.
_inherited: list[Session] = []
os.register_at_fork(after_in_child=lambda: _inherited.extend(_open))


@atexit.register
def _close_all() -> None:
    for session in list(_open):
        session.close()
