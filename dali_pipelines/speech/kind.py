"""From utterances to NeMo's batch for speech recognition."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
import torch

from dali_pipelines.common.cuts import CutStats
from dali_pipelines.engine.columns import Padding, numbers
from dali_pipelines.engine.job import Job
from dali_pipelines.engine.kind import Kind
from dali_pipelines.speech.graph import LogMelStep
from dali_pipelines.speech.logmel import LogMel
from dali_pipelines.speech.masks import SpecAugment
from python_ops.samples.sample import Sample
from python_ops.speech.dataset import SpeechDataset


@dataclass
class SpeechStats(CutStats):
    """`Stats`, and what only the speech loader counts."""

    advice = "A supervision without timed words must lie whole in a cut: use `trim_to_supervisions`"
    unknown_characters: int = 0
    augmented: Counter[str] = field(default_factory=Counter)
    """Samples by what ran on them: "speed", or a stage of `audio_cfg`."""


class _InEveryBatch(TypedDict):
    sample_id: torch.Tensor
    """(B,) int32, for `get_manifest_sample` and `sample`."""
    text: list[str]


class SpeechBatch(_InEveryBatch, total=False):
    """A batch with `return_dict=True`. The user's fields come beside these keys."""

    audio: torch.Tensor
    """(B, S) float32, unless `audio=False`. Padding is 0."""
    audio_lens: torch.Tensor
    """(B,) int64 samples."""
    tokens: torch.Tensor
    """(B, U) int64. Absent, as are its lengths, with neither a tokenizer nor labels."""
    token_lens: torch.Tensor
    """(B,) int64."""
    features: torch.Tensor
    """(B, mels, T) float32, with `features`."""
    feature_lens: torch.Tensor
    """(B,) int64 frames."""


class SpeechKind(Kind):
    name, stats_type = "speech", SpeechStats
    dataset: SpeechDataset

    def __init__(
        self,
        dataset: SpeechDataset,
        filters: dict[str, Any],
        arrays: Mapping[str, Padding],
        features: LogMel | None,
        masks: SpecAugment | None,
        tuple_keys: Sequence[str] | None,
    ) -> None:
        """Batches are tuples of the `tuple_keys`, or without them dicts."""
        padded = {"tokens": Padding("token_lens", dataset.text.pad)}
        if dataset.with_audio:
            padded["audio"] = Padding("audio_lens")
        super().__init__(dataset, filters, padded | dict(arrays))
        self._features, self._masks, self._tuple_keys = features, masks, tuple_keys

    def batch(self, job: Job) -> Any:
        keys = self._tuple_keys
        if self._features:
            step = LogMelStep(self._features, self._masks, job.samples)
            lengths = {"feature_lens": numbers(step.lengths, "int64")}
            batch = job.collator.collate(job.samples, step, ["audio"] * bool(keys), lengths)
        else:
            batch = job.collator.collate(job.samples)
        return tuple(batch[key] for key in keys) if keys else batch

    def for_collate_fn(self, sample: Sample) -> dict[str, Any]:
        """With its features, which would else be made for the batch."""
        if not self._features:
            return sample.fields
        step = LogMelStep(self._features, self._masks, [sample])
        return sample.fields | {"features": step.on_cpu(np.empty)["features"][0].numpy()}

    def length(self, sample: Sample) -> int | None:
        return len(sample.fields["audio"]) if self.dataset.with_audio else None
