"""One batch on its way through a recipe, and what happens to its bad samples."""

import time
from collections.abc import Iterator
from typing import Any, Literal

from dali_pipelines.engine.recipe import Recipe, Restage, Turn
from dali_pipelines.engine.runtime import Runtime
from python_ops.errors import DataError, Mismatch
from python_ops.plan.steps import Draw


class Job:
    """Each phase is a set of tasks, one for each sample, that may run on different threads.

    When the last has ended, `advance` starts the next phase and returns its number of tasks.
    """

    def __init__(
        self, recipe: Recipe, runtime: Runtime, turn: Turn, skip: bool, refill: bool
    ) -> None:
        self.turn, self.stats = turn, recipe.stats_type()
        self.batch: Any = None
        self.error: BaseException | None = None
        self._recipe, self._runtime, self._skip = recipe, runtime, skip
        self._draws = turn.steps.draws(turn.step) if turn.step < len(turn.steps) else []
        self._substitutes: Iterator[Draw] | None = None
        self._refill = refill
        self.size = len(self._draws)
        self._phase: Literal["read", "decode"] = "read"
        self._samples: list[Any] = [None] * self.size
        self._stage: Any = None
        self._errors: dict[int, BaseException] = {}
        self._seconds: list[float] = []

    def work(self, index: int) -> None:
        start = time.perf_counter()
        try:
            if self._phase == "read":
                draw = self._draws[index]
                self._samples[index] = self._recipe.read(draw, self.turn, self._runtime)
            else:
                self._recipe.fill(self._stage, index, self._runtime)
        except BaseException as error:
            self._errors[index] = error
        self._seconds.append(time.perf_counter() - start)

    def advance(self) -> int:
        try:
            return self._advance()
        except BaseException as error:
            self.error, self._samples, self._stage = error, [], None
            return 0

    def finish(self) -> int:
        """Make the batch. Returns the number of tasks that must run first, usually none."""
        if not self._samples:
            return 0
        start = time.perf_counter()
        try:
            with self._runtime.side_stream():
                self.batch = self._recipe.finish(self._stage, self.stats, self._runtime)
            self.stats.samples, self.stats.batches = len(self._samples), 1
            self.stats.substituted = int(self._substitutes is not None)
        except Restage:
            self._phase = "read"
            return self.advance()
        except BaseException as error:
            self.batch, self.error = None, error
        finally:
            self.stats.count_time("graph", time.perf_counter() - start)
        self._samples, self._stage = [], None
        return 0

    def _advance(self) -> int:
        self.stats.count_time(self._phase, sum(self._seconds))
        errors, self._errors, self._seconds = dict(sorted(self._errors.items())), {}, []
        for error in errors.values():
            if not (self._skip and isinstance(error, DataError)) or isinstance(error, Mismatch):
                raise error
            if self._substitutes is None:
                # A copy: the original's traceback would keep the batch's memory alive.
                self.stats.skipped.append(DataError(*error.args))
        if self._phase == "decode" and not errors:
            return 0
        self._samples = [s for index, s in enumerate(self._samples) if index not in errors]
        self._stage = None
        if not self._samples:
            return self._substitute() if self._refill else 0
        self._phase, self._stage = "decode", self._recipe.stage(self._samples, self._runtime)
        return len(self._samples)

    def _substitute(self) -> int:
        if self._substitutes is None:
            self._substitutes = self.turn.steps.substitutes(self.turn.step)
        draw = next(self._substitutes, None)
        if draw is None:
            first = self.stats.skipped[0]
            cause = f"{first.cause}; and no good sample was found to take its place"
            raise DataError(first.path, first.location, cause)
        self._phase, self._draws, self._samples = "read", [draw], [None]
        return 1
