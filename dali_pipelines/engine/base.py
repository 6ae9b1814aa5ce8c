"""The part of every loader that the caller sees: epochs, length and state."""

import copy
import dataclasses
import operator
import os
import pickle
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch

from dali_pipelines.engine import state
from dali_pipelines.engine.epoch import Epoch
from dali_pipelines.engine.job import Job
from dali_pipelines.engine.kind import Kind, Target
from dali_pipelines.engine.options import Options
from dali_pipelines.engine.placement import resolve_device, resolve_ranks
from dali_pipelines.engine.session import Notices, Session
from dali_pipelines.engine.state import Cursor
from dali_pipelines.engine.stats import Stats
from python_ops import arguments
from python_ops.errors import DataError
from python_ops.plan.planner import Planner, PlanOptions
from python_ops.plan.steps import first_draw, step_count
from python_ops.samples.loading import SampleLoader
from python_ops.samples.values import private_copy
from python_ops.workers import pickling
from python_ops.workers.pool import Outcome

BatchT = TypeVar("BatchT")
StatsT = TypeVar("StatsT", bound=Stats)
LoaderT = TypeVar("LoaderT", bound="BaseLoader")


class BaseLoader(Generic[BatchT, StatsT]):
    """An iterable of batches. Each `for` over it is one epoch.

    A copy, made by pickling or by `copy.deepcopy`, goes on from the same position.
    """

    stats: StatsT
    batch_sampler = None
    """Lightning expects this of a validation loader that has a `sampler`."""
    _length: tuple[tuple, int] | None = None

    def __init__(self, kind: Kind, options: Options, plan: PlanOptions) -> None:
        for option, names in ("fields", options.fields), ("pad", options.pad):
            if taken := [name for name in names if name in kind.dataset.reserved]:
                allowed = f"without {taken[0]!r}, a key that the loader makes itself"
                arguments.refuse(option, getattr(options, option), allowed)
        self._kind, self._options = kind, options
        self._plan(plan)
        self._cursor = self._upcoming = Cursor()
        """Where the caller has got to, and where the next `for` starts."""
        self._loaded: tuple[Cursor, int | None] | None = None
        self._loaded_epoch = 0
        """The epoch, as `set_epoch` is told it, in which a loaded state goes on."""
        self._around_epoch: Callable[[Epoch], Iterator[BatchT]] | None = None
        """Set by an integration that has to follow each `for`."""
        self._session: Session | None = None
        self._finalizer: weakref.finalize | None = None
        self._fixed_ranks: tuple[int, int] | None = None
        self._iterator: object = None
        """The token of the newest iterator. Older ones may take no more batches."""
        self._notices, self._has_skipped = Notices(), False
        self._rehearse = False
        """Take the route of a CUDA run on DALI's CPU backend. For tests, `demo` and `doctor`."""
        self._reset_stats()

    def __iter__(self) -> Iterator[BatchT]:
        return self._around_epoch(Epoch(self)) if self._around_epoch else Epoch(self)

    def __len__(self) -> int:
        """This rank's batches in a whole epoch: the same for every epoch and after a resume."""
        key = self._planner, self._ranks()
        if self._length is None or self._length[0] != key:  # Finding it may take a whole plan.
            self._length = key, step_count(self._planner, *key[1])
        return self._length[1]

    @property
    def device(self) -> torch.device:
        """Where the batches are."""
        if self._session:
            return self._session.collator.device
        return resolve_device(self._options.device)

    @property
    def dataset(self) -> Any:
        """The sample numbers, so that `len(loader.dataset)` works as for a `DataLoader`."""
        return range(self._planner.rows)

    @property
    def sampler(self) -> "_Sampler":
        """Has `set_epoch`, for loops and trainers written around a `DataLoader`."""
        return _Sampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Make the next `for` this epoch. The epoch of a loaded state keeps its position."""
        epoch = arguments.integer("epoch", epoch)
        resumed = self._loaded_epoch == epoch
        self._cursor = self._upcoming = (
            self._loaded[0] if self._loaded and resumed else Cursor(epoch)
        )

    def sample(self, index: int) -> Any:
        """One sample to look at, loaded in this process as epoch 0 would, with `map` applied."""
        rows = self._planner.rows
        if not -rows <= operator.index(index) < rows:
            raise IndexError(f"there is no sample {index} among {rows}")
        options, plan = self._options, self._planner.options
        draw = first_draw(
            plan, operator.index(index) % rows, self._ranks()[0] if plan.replicate else 0
        )
        given = self._kind.prepare(Target(self.device, "never"), draw)
        loader = SampleLoader(self._kind.dataset, options.map, options.pad)
        sample = loader.look(draw, given)
        return loader.dataset.as_given(sample, private_copy(sample.fields))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out. JSON-safe, and the same on every rank."""
        return state.save(self._cursor, self._identity, self._planner, self._replicas())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue where `state_dict` was taken, at any world size.

        Raises:
            ValueError: The rows, filters, weights, seed, shuffling or batch limits differ.
        """
        catalog = self._kind.dataset.catalog
        cursor, world_size = state.load(state_dict, self._identity, self._planner, catalog)
        if self._options.world_size or self._ranks()[1] > 1:  # Else the group may come later.
            self._check_replicas(cursor, world_size)
        self._cursor, self._loaded, self._iterator = cursor, (cursor, world_size), None
        self._upcoming = Cursor(cursor.epoch + 1) if cursor.finished else cursor
        self._loaded_epoch = cursor.epoch

    def close(self) -> None:
        """Stop all background work. Batches stay valid, and another `for` starts it again."""
        self._close()

    def __enter__(self: LoaderT) -> LoaderT:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple:
        # Through cloudpickle, as `map` may be a lambda.
        return _unpickled, (pickling.dumps((type(self), self._copied_attributes())),)

    def __deepcopy__(self: LoaderT, memo: dict) -> LoaderT:
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self._copied_attributes(), memo))
        return twin

    def _copied_attributes(self) -> dict[str, Any]:
        """All but the background work, and the rank, which the copy's process finds for itself."""
        attributes = vars(self) | dict.fromkeys(
            ("_session", "_finalizer", "_iterator", "_fixed_ranks", "_around_epoch")
        )
        if self._cursor.position and not self._cursor.finished:
            attributes |= {"_upcoming": self._cursor, "_loaded": (self._cursor, self._replicas())}
            attributes["_loaded_epoch"] = self._cursor.epoch
        return attributes | {"_notices": Notices()}

    def _plan(self, plan: PlanOptions) -> None:
        kind, catalog = self._kind, self._kind.dataset.catalog
        self._planner = Planner(catalog, plan)
        self._identity = state.identity(kind.name, catalog, kind.filters, plan)

    def _replan(self, **changes: Any) -> None:
        """Change the seed, `even_steps`, the ranks or the device, or take up new weights."""
        self._close()
        self._options = options = dataclasses.replace(self._options, **changes)
        self._fixed_ranks, even = None, bool(options.even_steps)
        self._plan(dataclasses.replace(self._planner.options, seed=options.seed, even_steps=even))

    def _close(self, patient: bool = True) -> None:
        session, self._session, self._iterator = self._session, None, None
        if session and self._finalizer:
            self._finalizer.detach()
            session.close(patient)

    def _replicas(self) -> int | None:
        """The world size, where the position holds for that size alone."""
        if not self._planner.options.replicate:
            return None
        return self._loaded[1] if self._loaded else self._ranks()[1]

    def _ranks(self) -> tuple[int, int]:
        return self._fixed_ranks or resolve_ranks(self._options)

    def _reset_stats(self) -> None:
        self.stats = self._kind.stats_type()  # type: ignore[assignment]

    def _check_replicas(self, cursor: Cursor, saved_size: int | None) -> None:
        size = self._ranks()[1]
        if saved_size not in (None, size) and cursor.position and not cursor.finished:
            raise ValueError(
                f"with shard_strategy='replicate' an epoch begun at world_size={saved_size} cannot "
                f"continue at world_size={size}: resume from the end of an epoch"
            )

    def _open_session(self) -> Session:
        self._fixed_ranks = ranks = self._ranks()
        if self._session is None or self._session.owner != os.getpid():
            given = self._kind, self._planner, self._options, ranks, self._rehearse, self._notices
            self._session = Session(*given)
            self._finalizer = weakref.finalize(self, self._session.abandon)
            self._finalizer.atexit = False
        return self._session

    def _outcomes(self) -> Iterator[Outcome]:
        """Every row's sample or error, in the order of the data, from the workers."""
        plan = self._planner.options
        draws = (first_draw(plan, row, 0) for row in range(self._planner.rows))
        return self._open_session().outcomes(draws)

    def _begin(self, token: object) -> Cursor:
        start = self._upcoming
        if self._loaded:
            self._check_replicas(start, self._loaded[1])
        session, self._iterator = self._open_session(), token
        self._reset_stats()
        if not start.finished:
            session.seek(start)
        return start

    def _take(self, token: object) -> Job:
        """The next step's job, with its bad samples counted or raised."""
        if token is not self._iterator or not self._session or self._session.owner != os.getpid():
            raise RuntimeError(
                "this iterator has ended: its loader has since been iterated anew, given a state, "
                "closed or forked"
            )
        start = time.perf_counter()
        try:
            job = self._session.take()
        except BaseException as error:  # Ctrl-C, or `timeout`
            self._close(patient=not isinstance(error, TimeoutError))
            raise
        job.stats.wait_seconds = time.perf_counter() - start
        allowed = self._options.max_errors - len(self.stats.skipped)
        if job.error is None and len(job.stats.skipped) > allowed:
            last, limit = job.stats.skipped[allowed], self._options.max_errors
            cause = f"{last.cause}; this is one more bad sample than max_errors={limit} allows"
            job.error = DataError(last.path, last.location, cause)
        if job.error is None:
            self.stats.add(job.stats)
        return job


def _unpickled(content: bytes) -> BaseLoader:
    cls, attributes = pickle.loads(content)
    vars(loader := object.__new__(cls)).update(attributes)
    return loader


class _Sampler:
    def __init__(self, loader: BaseLoader) -> None:
        self.set_epoch = loader.set_epoch
