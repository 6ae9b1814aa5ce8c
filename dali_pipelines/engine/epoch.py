"""The iterator of one `for` over a loader."""

from typing import TYPE_CHECKING, Generic, TypeVar

from dali_pipelines.engine.state import Cursor
from python_ops.plan.steps import Steps

if TYPE_CHECKING:
    from dali_pipelines.engine.base import BaseLoader

BatchT = TypeVar("BatchT")


class Epoch(Generic[BatchT]):
    """Takes its place in the plan at the first `next`: trainers call `set_epoch` after `iter`."""

    def __init__(self, loader: "BaseLoader") -> None:
        self.loader, self._token = loader, object()
        self.batch_size = 0
        """The samples in the newest batch."""
        self._newest: tuple[Steps, int, bool] | None = None
        """Its step, and whether its sample is a substitute."""
        self._start: Cursor | None = None
        self._end: Cursor | None = None
        self._used = self._over = False

    @property
    def ended(self) -> bool:
        """Whether this rank has had its last batch."""
        return self._end is not None

    @property
    def repeated(self) -> bool:
        """Whether the newest batch is there only so that this rank has a step."""
        if self._newest is None:
            return False
        steps, step, substituted = self._newest
        return substituted or steps.repeats(step)

    def __iter__(self) -> "Epoch[BatchT]":
        return self

    def __next__(self) -> BatchT:
        loader = self.loader
        if self._start is None:
            self._start = loader._begin(self._token)
            self._end = self._start if self._start.finished else None
        while self._end is None:
            job = loader._take(self._token)
            steps, step = job.steps, job.step
            if step + 1 >= len(steps):
                self._end = Cursor(steps.epoch, steps.total, True)
            batch, job.batch = job.batch, None
            if job.error is not None:
                try:
                    raise job.error
                finally:
                    job.error = None  # or a cycle through this frame would keep the loader open
            if batch is not None:
                self.batch_size = job.stats.samples
                self._newest = steps, step, bool(job.stats.substituted)
                done = self._end if steps.finishes(step) else None
                self._reach(done or Cursor(steps.epoch, steps.position(step + 1)))
                return batch
        if not self._over and loader._iterator is self._token:
            self._reach(self._end)
        self._over = True
        raise StopIteration

    def _reach(self, cursor: Cursor) -> None:
        self.loader._cursor = cursor
        if not self._used:
            self._used = True
            self.loader._upcoming, self.loader._loaded = Cursor(cursor.epoch + 1), None
