"""From conversations and texts to NeMo's duplex batch."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch

from dali_pipelines.duplex.rules import Alignment
from dali_pipelines.engine.columns import Padding
from dali_pipelines.engine.job import Job
from dali_pipelines.engine.kind import Kind, Target
from dali_pipelines.engine.placement import resolve_device
from dali_pipelines.engine.stats import Stats
from python_ops.duplex.conversation import Conversation
from python_ops.duplex.dataset import CHANNELS, DuplexDataset
from python_ops.plan.steps import Draw
from python_ops.samples.sample import Sample

_TEXT_KEYS = ("text_tokens", "text_token_lens")


@dataclass
class DuplexStats(Stats):
    """`Stats`, and what only the duplex loader counts."""

    tokens_lost: int = 0
    """Text tokens that did not fit into their turn or between their marks."""
    turns_not_aligned: int = 0
    augmented: Counter[str] = field(default_factory=Counter)
    """Samples by stage: "noise", "room", "mic", "codec" and "interruption"."""


class DuplexBatch(TypedDict):
    """The conversations and the texts of one batch. docs/duplex.md lists the keys of each."""

    audio_data: dict[str, Any] | None
    text_data: dict[str, torch.Tensor] | None


class DuplexKind(Kind):
    name, stats_type = "duplex", DuplexStats
    dataset: DuplexDataset

    def __init__(
        self, dataset: DuplexDataset, filters: dict[str, Any], alignment: Alignment | None
    ) -> None:
        padded = {
            f"{name}_tokens": Padding(f"{name}_token_lens", dataset.rules.pad)
            for name in (*CHANNELS, "text")
        }
        padded["source_audio"] = Padding("source_audio_lens", 0, "int32")
        super().__init__(dataset, filters, padded)
        self._alignment = alignment

    def prepare(self, target: Target, draw: Draw) -> dict[int, str | None] | None:
        """Forced alignment stays in this process, so that there is one copy of its model."""
        if self._alignment is None:
            return None
        talk, (aligner, asked) = self.dataset.record(draw.row), self._alignment
        if not isinstance(talk, Conversation):
            return None
        device = target.device if asked == "auto" else resolve_device(asked)
        return aligner.marked_texts(talk, self.dataset.rules.roles.user, str(device))

    def batch(self, job: Job) -> DuplexBatch:
        talks = [sample for sample in job.samples if not sample.part]
        prompted = any(len(sample.fields["prompt_tokens"]) for sample in talks)
        data = job.collator.collate(job.samples, taken=() if prompted else ["prompt_tokens"])
        texts = {key: data.pop(key) for key in list(data) if key in _TEXT_KEYS}
        return {"audio_data": data or None, "text_data": texts or None}

    def length(self, sample: Sample) -> int | None:
        return None if sample.part else len(sample.fields["source_audio"])
