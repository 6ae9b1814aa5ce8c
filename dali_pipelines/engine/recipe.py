"""What a kind of data supplies to the engine."""

from abc import ABC, abstractmethod
from typing import Any, Generic, NamedTuple, TypeVar

from dali_pipelines.engine.runtime import Runtime
from dali_pipelines.engine.stats import Stats
from python_ops.plan.catalog import Catalog
from python_ops.plan.steps import Draw, Steps

SampleT = TypeVar("SampleT")
StageT = TypeVar("StageT")


class Turn(NamedTuple):
    """Where in the plan a batch is, for a recipe that has to look ahead."""

    steps: Steps
    step: int


class Restage(Exception):
    """Raised by `finish` to have the same samples staged and filled again, another way."""


class Recipe(ABC, Generic[SampleT, StageT]):
    """A batch is made in four moves: read each sample, stage, fill each sample, finish.

    Reading finds out how large a sample is, so that filling can decode it straight into the batch.
    A `DataError` from `read` or `fill` marks that sample as bad; the rest are then staged anew.
    """

    catalog: Catalog
    filters: dict[str, Any]
    """The options that select rows. A saved state must agree on them."""
    stats_type: type[Stats] = Stats

    @abstractmethod
    def read(self, draw: Draw, turn: Turn, runtime: Runtime) -> SampleT:
        """On any worker."""

    @abstractmethod
    def stage(self, samples: list[SampleT], runtime: Runtime) -> StageT:
        """Set memory aside for the batch. On any worker."""

    @abstractmethod
    def fill(self, stage: StageT, index: int, runtime: Runtime) -> None:
        """Decode one sample into its place. On any worker."""

    @abstractmethod
    def finish(self, stage: StageT, stats: Any, runtime: Runtime) -> Any:
        """Run the graph, count into `stats`, and return the batch. On one thread, in order."""

    def stop(self) -> None:
        """Let go of whatever was made for batches that will not be delivered."""
