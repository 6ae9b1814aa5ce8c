"""From conversations and texts to NeMo's duplex batch."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch
from msgspec.structs import replace

from dali_pipelines.common.cuts import CutStats
from dali_pipelines.duplex.options import TIMING_WORDS, Alignment
from dali_pipelines.engine.columns import Padding
from dali_pipelines.engine.job import Job
from dali_pipelines.engine.kind import Kind, Target
from dali_pipelines.engine.placement import resolve_device
from dali_pipelines.engine.stats import Stats
from python_ops.cuts.conversation.structs import Conversation
from python_ops.duplex.dataset import CHANNELS, DuplexDataset
from python_ops.plan.steps import Draw
from python_ops.samples.sample import Sample

_TEXT_KEYS = ("text_tokens", "text_token_lens")
_NOT_IN_S2S = ("sample_id", "prompt_tokens", "source_texts", "task")


@dataclass
class DuplexStats(CutStats):
    """`Stats`, and what only the duplex loader counts."""

    advice = (
        "A turn without timed words must lie whole in one window or cut: give whole recordings "
        "with a longer window=, or first time the words with `dali-pipelines align`"
    )
    tokens_lost: int = 0
    """Text tokens that did not fit into their turn or between their marks."""
    turns_not_aligned: int = 0
    turns_untimed: int = 0
    """Turns whose words `timed_words` could not place, as they have no times."""
    augmented: Counter[str] = field(default_factory=Counter)
    """Samples by stage: "noise", "room", "mic", "codec" and "interruption"."""

    def add(self, batch: Stats) -> None:
        """Add a batch's counts, and warn of the epoch's first loss of each kind."""
        assert isinstance(batch, DuplexStats)
        super().add(batch)
        if batch.turns_untimed and self.turns_untimed == batch.turns_untimed:
            warnings.warn(
                "some turns have no times for their words, which then follow each other from the "
                f"turn's start. stats.turns_untimed counts them. {TIMING_WORDS}",
                stacklevel=2,
            )
        if batch.tokens_lost and self.tokens_lost == batch.tokens_lost:
            warnings.warn(
                "some turns have more tokens than frames, or than their time marks allow. As in "
                "NeMo the rest are dropped, and stats.tokens_lost counts them",
                stacklevel=2,
            )


class DuplexBatch(TypedDict, total=False):
    """The first two keys, or with `batch_format="s2s"` the rest. docs/duplex.md explains them."""

    audio_data: dict[str, Any] | None
    text_data: dict[str, torch.Tensor] | None

    source_audio: torch.Tensor
    source_audio_lens: torch.Tensor
    target_audio: torch.Tensor
    target_audio_lens: torch.Tensor
    source_tokens: torch.Tensor
    source_token_lens: torch.Tensor
    target_tokens: torch.Tensor
    target_token_lens: torch.Tensor
    target_texts: list[str]


class DuplexKind(Kind):
    name, stats_type = "duplex", DuplexStats
    dataset: DuplexDataset

    def __init__(
        self,
        dataset: DuplexDataset,
        filters: dict[str, Any],
        alignment: Alignment | None,
        arrays: dict[str, Padding],
    ) -> None:
        padded = arrays | {
            f"{name}_tokens": Padding(f"{name}_token_lens", dataset.rules.pad)
            for name in (*CHANNELS, "text")
        }
        for key in dataset.arrays.keys() & {"source_audio", "target_audio"}:
            padded[key] = Padding(f"{key}_lens", 0, "int32")
        super().__init__(dataset, filters, padded)
        self._alignment, self.flat = alignment, dataset.rules.s2s

    def prepare(self, target: Target, draw: Draw) -> dict[int, str | None] | None:
        """Forced alignment stays in this process, so that there is one copy of its model."""
        if self._alignment is None:
            return None
        (talk, _), (aligner, asked, wanted) = self.dataset.record(draw), self._alignment
        if not isinstance(talk, Conversation):
            return None
        device = target.device if asked == "auto" else resolve_device(asked)
        roles, texts = self.dataset.rules.roles, dict[int, str | None]()
        heard = {
            "user": talk.audio,
            "agent": talk.target or (talk.audio if talk.hears_agent else None),
        }
        for role in wanted:
            if audio := heard[role]:
                own = {number for number, turn in enumerate(talk.turns) if roles.of(turn) == role}
                texts |= aligner.marked_texts(replace(talk, audio=audio), own, str(device))
        return texts

    def batch(self, job: Job) -> dict[str, Any]:
        if self.flat:
            return job.collator.collate(job.samples, taken=_NOT_IN_S2S)
        talks = [sample for sample in job.samples if not sample.part]
        prompted = any(len(sample.fields["prompt_tokens"]) for sample in talks)
        data = job.collator.collate(job.samples, taken=() if prompted else ["prompt_tokens"])
        texts = {key: data.pop(key) for key in list(data) if key in _TEXT_KEYS}
        return {"audio_data": data or None, "text_data": texts or None}

    def length(self, sample: Sample) -> int | None:
        measured = "source_audio" if self.dataset.with_audio else "source_tokens"
        return None if sample.part else len(sample.fields[measured])
