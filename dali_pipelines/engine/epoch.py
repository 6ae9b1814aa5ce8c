"""The iterator of one `for` over a loader."""

import warnings
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch

from dali_pipelines.engine.state import Cursor
from dali_pipelines.engine.stats import Stats
from python_ops.plan.steps import Steps

if TYPE_CHECKING:
    from dali_pipelines.engine.base import BaseLoader

BatchT = TypeVar("BatchT")


class Epoch(Generic[BatchT]):
    """Takes its place in the plan at the first `next`: trainers call `set_epoch` after `iter`."""

    def __init__(self, loader: "BaseLoader") -> None:
        self.loader, self._token = loader, object()
        self.rows: list[int] = []
        """The numbers of the samples in the newest batch."""
        self._newest: tuple[Steps, int, bool] | None = None
        """Its step, and whether its sample is a substitute."""
        self._start: Cursor | None = None
        self._end: Cursor | None = None
        self._used = self._over = False
        self._left_out = 0
        """Steps that skips have emptied."""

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
            self._report_skips(job.stats)
            if not job.rows:
                self._left_out += 1
                continue
            self.rows = job.rows
            self._newest = steps, step, bool(job.stats.substituted)
            self._reach(self._after(steps, step))
            return self._marked(batch, steps)
        if not self._over and loader._iterator is self._token:
            self._reach(self._end)
        self._over = True
        raise StopIteration

    def _after(self, steps: Steps, step: int) -> Cursor:
        # The other ranks cannot know of our skips, and have only got as far as our batches count.
        step -= self._left_out if self.loader._ranks()[1] > 1 else 0
        if steps.finishes(step):
            return Cursor(steps.epoch, steps.total, True)
        return Cursor(steps.epoch, steps.position(step + 1))

    def _marked(self, batch: Any, steps: Steps) -> BatchT:
        """All batches of an epoch in which a sample may repeat say so, that their keys agree."""
        loader, plan = self.loader, self.loader._planner.options
        may_substitute = plan.even_steps and not plan.train and loader._options.on_error == "skip"
        # An integration leaves the repeats out by itself, and may pass every key to a model.
        is_wanted = isinstance(batch, dict) and not loader._around_epoch
        if is_wanted and (steps.has_repeats or may_substitute):
            if "is_repeat" in batch:
                raise ValueError("the samples have 'is_repeat', but even_steps makes that key")
            batch["is_repeat"] = torch.full((len(self.rows),), self.repeated, device=loader.device)
        return batch

    def _report_skips(self, batch: Stats) -> None:
        loader, listed = self.loader, "loader.stats.skipped lists them"
        if batch.skipped and not loader._has_skipped:
            loader._has_skipped = True
            first = batch.skipped[0]
            warnings.warn(f"skipping bad samples; {listed}. The first: {first}", stacklevel=3)
        if self._end and (count := len(loader.stats.skipped)):
            samples = "1 bad sample" if count == 1 else f"{count} bad samples"
            warnings.warn(f"epoch {self._end.epoch} skipped {samples}; {listed}", stacklevel=3)

    def _reach(self, cursor: Cursor) -> None:
        self.loader._cursor = cursor
        if not self._used:
            self._used = True
            self.loader._upcoming, self.loader._loaded = Cursor(cursor.epoch + 1), None
