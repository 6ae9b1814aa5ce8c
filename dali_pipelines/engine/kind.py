"""What a kind of data supplies to the engine in the training process.

The other half is its `Dataset`, which workers hold.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

from dali_pipelines.engine.columns import Padding
from dali_pipelines.engine.stats import Stats
from python_ops.plan.steps import Draw
from python_ops.samples.sample import Dataset, Sample

if TYPE_CHECKING:
    from dali_pipelines.engine.job import Job


class Target(NamedTuple):
    """Where a sample is going."""

    device: torch.device
    graph: Literal["always", "if needed", "never"]
    """Whether it passes through DALI: on a GPU, on the CPU's shortcut, or when only looked at."""


class Kind:
    """As it stands, it gives a dict of all fields. Each run of a loader has a shallow copy."""

    name = "dataset"
    """What a saved state calls the loader."""
    stats_type: type[Stats] = Stats
    in_order = False
    """Whether its batches must be made one at a time."""
    small_batches = False
    """Whether a batch is often one sample of a few MB. A few more are then loaded ahead, as workers
    would else stand idle while those are collated."""

    def __init__(
        self, dataset: Dataset, filters: dict[str, Any], padded: Mapping[str, Padding]
    ) -> None:
        """`filters` are the options that select rows. `padded` are the kind's own padded fields."""
        self.dataset, self.filters, self.padded = dataset, filters, padded

    def prepare(self, target: Target, draw: Draw) -> Any:
        """What the worker needs from this process to load a sample. Called on a worker's thread."""
        return None

    def batch(self, job: "Job") -> Any:
        """The batch of `job.samples`."""
        return job.collator.collate(job.samples)

    def for_collate_fn(self, sample: Sample) -> Any:
        """A sample as the user's `collate_fn` gets it. Called in a worker."""
        return self.dataset.as_given(sample, sample.fields)

    def length(self, sample: Sample) -> int | None:
        """The frames or audio samples that count as data, beside the padding."""
        return None

    def close(self) -> None:
        """Let go of whatever was made for batches that will not be delivered."""
