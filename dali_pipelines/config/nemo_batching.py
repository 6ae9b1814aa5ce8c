"""NeMo's other limits on a batch, as the cost that each row has in a duration budget."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dali_pipelines.config.block import ConfigBlock, unquoted
from python_ops import arguments
from python_ops.plan.catalog import SourceRows


@dataclass(frozen=True)
class Quadratic:
    """`quadratic_duration`: a cut of that many seconds counts twice, as attention would have it."""

    seconds: float

    @property
    def identity(self) -> dict[str, Any]:
        return {"quadratic_duration": self.seconds}

    def apply(self, part: SourceRows) -> None:
        assert part.durations is not None
        part.durations = part.durations + part.durations**2 / self.seconds


@dataclass(frozen=True)
class Buckets:
    """`bucket_batch_size`: a batch comes from one bucket, and has that bucket's size."""

    bins: list[float]
    """The longest duration in each bucket."""
    sizes: list[int]

    @property
    def identity(self) -> dict[str, Any]:
        return {"bucket_duration_bins": self.bins, "bucket_batch_size": self.sizes}

    def apply(self, part: SourceRows) -> None:
        """A row costs one over its bucket's size, out of a budget of 1."""
        assert part.durations is not None
        # Broken rows, whose duration is NaN, and long texts go into the last bucket.
        buckets = np.minimum(np.searchsorted(self.bins, part.durations), len(self.bins) - 1)
        part.durations = 1 / np.array(self.sizes)[buckets]
        groups = 0 if part.groups is None else part.groups.astype(np.int32)
        part.groups = groups * len(self.bins) + buckets.astype(np.int32)


def batching_of(block: ConfigBlock, options: dict[str, Any]) -> Quadratic | Buckets | None:
    """`options` are those that the block gives the loader. They are changed to fit."""
    sizes = unquoted(block.take("bucket_batch_size"))
    quadratic = unquoted(block.take("quadratic_duration"))
    if sizes is None:
        block.overrides.pop("bucket_duration_bins", None)
        budget = block.overrides.get("max_batch_duration", options.get("max_batch_duration"))
        if quadratic is None or budget is None:
            return None
        return Quadratic(arguments.positive("quadratic_duration", quadratic))
    bins = unquoted(block.take("bucket_duration_bins"))
    if not isinstance(bins, list) or not bins or any(isinstance(edge, list) for edge in bins):
        allowed = "a list of durations, for bucket_batch_size; pairs with tokens are not supported"
        arguments.refuse("bucket_duration_bins", bins, allowed)
    edges = [arguments.positive("bucket_duration_bins", edge) for edge in bins]
    if edges != sorted(edges):
        arguments.refuse("bucket_duration_bins", bins, "in rising order")
    if not isinstance(sizes, list) or len(sizes) != len(bins):
        arguments.refuse("bucket_batch_size", sizes, f"a list of {len(bins)}: one for each bin")
    if (budget := block.overrides.pop("max_batch_duration", None)) is not None:
        arguments.refuse("max_batch_duration", budget, "None beside bucket_batch_size")
    # As in NeMo, the block's other limits give way, and cuts past the last bin are left out.
    longest = arguments.number("max_duration", options.get("max_duration", math.inf))
    options.update(batch_size=None, max_batch_duration=1.0, max_duration=min(longest, edges[-1]))
    return Buckets(edges, [arguments.integer("bucket_batch_size", size, 1) for size in sizes])
