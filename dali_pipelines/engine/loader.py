"""The part of every loader that the caller sees: epochs, length and state."""

import os
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch

from dali_pipelines.engine import state
from dali_pipelines.engine.job import Job
from dali_pipelines.engine.options import Options
from dali_pipelines.engine.placement import resolve_device, resolve_ranks
from dali_pipelines.engine.recipe import Recipe
from dali_pipelines.engine.session import Session
from dali_pipelines.engine.state import Cursor
from dali_pipelines.engine.stats import Stats
from python_ops import arguments
from python_ops.errors import DataError
from python_ops.plan.planner import Planner, PlanOptions
from python_ops.plan.steps import step_count

BatchT = TypeVar("BatchT")
StatsT = TypeVar("StatsT", bound=Stats)
LoaderT = TypeVar("LoaderT", bound="Loader")


class Loader(Generic[BatchT, StatsT]):
    """An iterable of batches. Each `for` over it is one epoch."""

    stats: StatsT
    batch_sampler = None
    """Lightning expects this of a validation loader that has a `sampler`."""

    def __init__(self, kind: str, recipe: Recipe, options: Options, plan: PlanOptions) -> None:
        self._recipe, self._options = recipe, options
        self._planner = Planner(recipe.catalog, plan)
        self._identity = state.identity(kind, recipe.catalog, recipe.filters, plan)
        self._cursor = self._upcoming = Cursor()
        """Where the caller has got to, and where the next `for` starts."""
        self._loaded: tuple[Cursor, int | None] | None = None
        self._session: Session | None = None
        self._fixed_ranks: tuple[int, int] | None = None
        self._reader: object = None
        """Stands for the one iterator that may take batches."""
        self._rehearse = False
        """Take the route of a CUDA run on DALI's CPU backend. For tests and `doctor`."""
        self._reset_stats()

    def __iter__(self) -> Iterator[BatchT]:
        return _Epoch(self)

    def __len__(self) -> int:
        """This rank's batches in a whole epoch: the same for every epoch and after a resume."""
        return step_count(self._planner.count, *self._ranks(), self._planner.options)

    @property
    def device(self) -> torch.device:
        """Where the batches are."""
        if self._session:
            return self._session.runtime.device
        return resolve_device(self._options.device)

    @property
    def dataset(self) -> range:
        """The sample numbers, so that `len(loader.dataset)` works as for a `DataLoader`."""
        return range(self._planner.rows)

    @property
    def sampler(self) -> "_Sampler":
        """Has `set_epoch`, for loops and trainers written around a `DataLoader`."""
        return _Sampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Make the next `for` this epoch. The epoch of a loaded state keeps its position."""
        epoch = arguments.integer("epoch", epoch)
        resumed = self._loaded and self._loaded[0].epoch == epoch
        self._cursor = self._upcoming = (
            self._loaded[0] if self._loaded and resumed else Cursor(epoch)
        )

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out. JSON-safe, and the same on every rank."""
        world_size = None
        if self._planner.options.replicate:
            world_size = self._loaded[1] if self._loaded else self._ranks()[1]
        return state.save(self._cursor, self._identity, world_size)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue where `state_dict` was taken, at any world size.

        Raises:
            ValueError: The rows, filters, weights, seed, shuffling or batch limits differ.
        """
        cursor, world_size = state.load(state_dict, self._identity)
        if self._options.world_size or self._ranks()[1] > 1:  # Else the group may come later.
            self._check_replicas(cursor, world_size)
        self._cursor, self._loaded, self._reader = cursor, (cursor, world_size), None
        self._upcoming = Cursor(cursor.epoch + 1) if cursor.finished else cursor

    def close(self) -> None:
        """Stop all background work. Batches stay valid, and another `for` starts it again."""
        session, self._session, self._reader = self._session, None, None
        if session:
            self._finalizer.detach()
            session.close()

    def __enter__(self: LoaderT) -> LoaderT:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ranks(self) -> tuple[int, int]:
        return self._fixed_ranks or resolve_ranks(self._options)

    def _resumed_steps(self, epoch: int) -> int | None:
        """How much of `len` a loaded state leaves behind it, if a trainer is now in `epoch`."""
        if self._loaded is None:
            return None
        cursor = self._loaded[0]
        if cursor.finished or cursor.epoch != epoch:
            return len(self)
        left = self._planner.count - cursor.position
        return len(self) - step_count(left, *self._ranks(), self._planner.options)

    def _reset_stats(self) -> None:
        self.stats = self._recipe.stats_type()  # type: ignore[assignment]

    def _check_replicas(self, cursor: Cursor, saved_size: int | None) -> None:
        size = self._ranks()[1]
        if saved_size not in (None, size) and cursor.position and not cursor.finished:
            raise ValueError(
                f"with shard_strategy='replicate' an epoch begun at world_size={saved_size} cannot "
                f"continue at world_size={size}: resume from the end of an epoch"
            )

    def _begin(self, reader: object) -> Cursor:
        start = self._upcoming
        if self._loaded:
            self._check_replicas(start, self._loaded[1])
        self._fixed_ranks = self._ranks()
        if self._session is None or self._session.owner != os.getpid():
            self._session = Session(
                self._recipe, self._planner, self._options, self._fixed_ranks, self._rehearse
            )
            self._finalizer = weakref.finalize(self, self._session.abandon)
            self._finalizer.atexit = False
        self._reader = reader
        self._reset_stats()
        if not start.finished:
            self._session.seek(start)
        return start

    def _take(self, reader: object) -> Job:
        """The next step's job, with its bad samples counted or raised."""
        if reader is not self._reader or not self._session or self._session.owner != os.getpid():
            raise RuntimeError(
                "this iterator has ended: its loader has since been iterated anew, given a state, "
                "closed or forked"
            )
        start = time.perf_counter()
        try:
            job = self._session.take()
        except BaseException:  # Ctrl-C
            self.close()
            raise
        job.stats.wait_seconds = time.perf_counter() - start
        allowed = self._options.max_errors - len(self.stats.skipped)
        if job.error is None and len(job.stats.skipped) > allowed:
            last, limit = job.stats.skipped[allowed], self._options.max_errors
            cause = f"{last.cause}; this is one more bad sample than max_errors={limit} allows"
            job.error = DataError(last.path, last.location, cause)
        if job.error is None:
            self.stats.add(job.stats)
            self._session.runtime.hand_over(job.batch)
        return job


class _Epoch(Generic[BatchT]):
    """Takes its place in the plan at the first `next`: trainers call `set_epoch` after `iter`."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._token = loader, object()
        self._start: Cursor | None = None
        self._end: Cursor | None = None
        self._used = self._over = False

    def __iter__(self) -> "_Epoch[BatchT]":
        return self

    def __next__(self) -> BatchT:
        loader = self._loader
        if self._start is None:
            self._start = loader._begin(self._token)
            self._end = self._start if self._start.finished else None
        while self._end is None:
            job = loader._take(self._token)
            steps, step = job.turn
            if step + 1 >= len(steps):
                self._end = Cursor(steps.epoch, steps.total, True)
            batch, job.batch = job.batch, None
            if job.error is not None:
                try:
                    raise job.error
                finally:
                    job.error = None  # or a cycle through this frame would keep the loader open
            if batch is not None:
                done = self._end if steps.finishes(step) else None
                self._reach(done or Cursor(steps.epoch, steps.position(step + 1)))
                return batch
        if not self._over and loader._reader is self._token:
            self._reach(self._end)
        self._over = True
        raise StopIteration

    def _reach(self, cursor: Cursor) -> None:
        self._loader._cursor = cursor
        if not self._used:
            self._used = True
            self._loader._upcoming, self._loader._loaded = Cursor(cursor.epoch + 1), None


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch
