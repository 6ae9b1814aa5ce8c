"""One batch on its way from the plan to the device, and what happens to its bad samples."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from dali_pipelines.engine.collate_fn import on_device
from dali_pipelines.engine.collator import Collator
from dali_pipelines.engine.cuda import side_stream
from dali_pipelines.engine.kind import Kind
from dali_pipelines.engine.upcoming import Step
from python_ops.errors import DataError, Mismatch, bare
from python_ops.plan.steps import Draw
from python_ops.samples.sample import Sample, with_views
from python_ops.workers.pool import Cancelled, Loading, Outcome, Pool, Prepare

ErrorPolicy = Literal["raise", "skip", "skip and refill"]


class Job:
    """Its samples begin to load when it is made. `run` waits for them and makes the batch."""

    def __init__(
        self, step: Step, kind: Kind, pool: Pool, collator: Collator, on_error: ErrorPolicy
    ) -> None:
        self.steps, self.step, self.pool, self.collator = step.steps, step.number, pool, collator
        self._kind, self._on_error, self._cancelled = kind, on_error, False
        self.stats = kind.stats_type()
        self.samples: list[Sample] = []
        self.batch: Any = None
        self.rows: list[int] = []
        """Those that the batch holds. With none, there is no batch."""
        self.event: Any = None
        """On a GPU, the batch is complete once this CUDA event is."""
        self.error: BaseException | None = None
        self.moved: list[Any] = []
        """The tensors in a batch from `collate_fn`, which may lie within any object."""
        target = collator.target._replace(graph="never") if pool.loader.collate else collator.target
        self.prepare = partial(kind.prepare, target)
        self.size = len(step.draws)
        self.loading: Loading = pool.submit(step.draws, self.prepare, step.tickets)

    def run(self) -> None:
        """Sets `batch` or `error`, or neither if all of its samples were skipped."""
        try:
            self.samples = self._good(self.loading.result())
            self._make_batch()
            if self.size and not self.samples and self._on_error == "skip and refill":
                self._substitute()
        except BaseException as error:
            self.batch, self.error = None, error
        self.samples = []
        if self._cancelled:
            self.error = None

    def cancel(self) -> None:
        # An error's traceback refers to this job, and that cycle would keep its samples' memory.
        self._cancelled, self.error = True, None
        self.loading.cancel()

    def load(self, draws: Sequence[Draw], prepare: Prepare) -> list[Outcome]:
        """Have the workers load some draws, and wait for them."""
        self.loading = self.pool.submit(draws, prepare)
        if self._cancelled:
            self.loading.cancel()
        return self.loading.result()

    def reload(self, samples: Sequence[Sample], prepare: Prepare) -> None:
        """Load some samples again, another way. One that then proves bad leaves the batch."""
        again = dict(zip(samples, self.load([s.draw for s in samples], prepare), strict=True))
        self.samples = self._good([again.get(sample, sample) for sample in self.samples])

    def _good(self, outcomes: list[Outcome]) -> list[Sample]:
        for error in outcomes:
            if isinstance(error, BaseException):
                skip = self._on_error != "raise" and not isinstance(error, Mismatch)
                if not (skip and isinstance(error, DataError)):
                    raise error
                if not self.stats.substituted:
                    self.stats.skipped.append(bare(error))
        return with_views(sample for sample in outcomes if isinstance(sample, Sample))

    def _make_batch(self) -> None:
        if self._cancelled:
            raise Cancelled
        if not self.samples:
            return
        start, collator, is_collated = time.perf_counter(), self.collator, self.pool.loader.collate
        try:
            with side_stream(collator.device) as self.event:
                self.batch = self._from_worker() if is_collated else self._kind.batch(self)
        finally:
            if collator.failures:
                self.pool.warn(". Also, ".join(collator.failures), UserWarning)
                collator.failures.clear()
        self.stats.fallback_batches = int(collator.has_fallen_back and bool(self.samples))
        lengths = [] if is_collated else [self._kind.length(sample) for sample in self.samples]
        self.stats.count_batch(self.samples, lengths)
        self.rows = [sample.draw.row for sample in self.samples]
        self.stats.stage_seconds["graph"] += time.perf_counter() - start

    def _from_worker(self) -> Any:
        loading = self.loading
        (batch, error), loading.collated = (loading.collated, loading.collate_error), None
        if error:
            loading.collate_error = None
            raise error
        batch, self.moved = on_device(batch, self.collator.device)
        return batch

    def _substitute(self) -> None:
        self.stats.substituted = 1
        for draw in self.steps.substitutes(self.step):
            self.samples = self._good(self.load([draw], self.prepare))
            self._make_batch()
            if self.samples:
                return
        first = self.stats.skipped[0]
        cause = f"{first.cause}; and no good sample was found to take its place"
        raise DataError(first.path, first.location, cause)
