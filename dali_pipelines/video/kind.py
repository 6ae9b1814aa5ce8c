"""From video samples to a batch, by whichever decoder each was given."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
import torch

from dali_pipelines.engine.columns import Origin, Padding, numbers
from dali_pipelines.engine.cuda import nvdec_engines
from dali_pipelines.engine.job import Job
from dali_pipelines.engine.kind import Kind, Target
from dali_pipelines.engine.lazy_dali import dali
from dali_pipelines.engine.stats import Stats
from dali_pipelines.video.nvdec.routes import (
    DECODER_FAILED,
    DIFFERS,
    READER_FAILED,
    DaliRoutes,
    encoded,
)
from dali_pipelines.video.steps import FramesStep
from python_ops.errors import Mismatch
from python_ops.plan.steps import Draw
from python_ops.samples.sample import Sample
from python_ops.video.dataset import VideoDataset
from python_ops.video.decoders.route import SMALL, SPARSE, DecoderName, Route
from python_ops.video.transform import FrameTransform

MAPPED, VIEWS = "map runs on the host", "views are cut on the host"
_NO_NEWS = {None, SMALL, SPARSE, MAPPED, VIEWS, DECODER_FAILED, READER_FAILED, DIFFERS}
"""Reasons that get no warning here: the host is the right choice, or there has been one."""
_CPU_ENGINES = 2  # DALI's CPU backend only stands in for NVDEC.


@dataclass
class VideoStats(Stats):
    """`Stats`, and what only the video loader counts."""

    decoded_by: Counter[str] = field(default_factory=Counter)
    """Samples by decoder: "dali_reader", "dali_decoder", "pyav", or "cache"."""
    fallback_reasons: Counter[str] = field(default_factory=Counter)
    """Why samples went through PyAV when DALI might have decoded them."""
    unknown_characters: int = 0
    augmented: Counter[str] = field(default_factory=Counter)
    """Samples by the stage of `audio_cfg` that ran on them."""


class _InEveryBatch(TypedDict):
    video: torch.Tensor
    """(B, T, H, W, 3) uint8, unless a `VideoTransform` says otherwise. Padding is 0."""
    video_lens: torch.Tensor
    """(B,) int64 frames."""
    sample_id: torch.Tensor
    """(B,) int32, for `get_manifest_sample` and `sample`."""
    text: list[str]


class VideoBatch(_InEveryBatch, total=False):
    """A batch with `return_dict=True`. The user's fields come beside these keys.

    It always has `video`, `video_lens`, `sample_id` and `text`.
    """

    tokens: torch.Tensor
    """(B, U) int64. Absent, as are its lengths, with neither a tokenizer nor labels."""
    token_lens: torch.Tensor
    """(B,) int64."""
    audio: torch.Tensor
    """(B, S) float32, with `audio=True`. Padding is 0."""
    audio_lens: torch.Tensor
    """(B,) int64 samples."""
    label: torch.Tensor
    """(B,) int64, with `label_field`."""
    view: torch.Tensor
    """(B,) int64, with `views`. Outside training it is `window * crops + crop`."""


class VideoKind(Kind):
    name, stats_type = "video", VideoStats
    dataset: VideoDataset

    def __init__(
        self,
        dataset: VideoDataset,
        filters: dict[str, Any],
        decoder: DecoderName,
        budget: int,
        host_reason: str | None,
        pad: Mapping[str, float],
        tuple_keys: Sequence[str] | None,
    ) -> None:
        """Batches are tuples of the `tuple_keys`, or without them dicts. `budget` is in bytes.
        With a `host_reason`, no clip goes to DALI's decoders."""
        padded = {"tokens": Padding("token_lens", dataset.text.pad)}
        if dataset.sound:
            padded["audio"] = Padding("audio_lens")
        if "frame_times" in dataset.fields:
            padded["frame_times"] = Padding("frame_times_lens", pad.get("frame_times", 0))
        super().__init__(dataset, filters, padded)
        self._decoder, self._host_reason, self._tuple_keys = decoder, host_reason, tuple_keys
        self.in_order = decoder.startswith("dali")
        self._budget = budget
        self._dali: DaliRoutes | None = None

    def prepare(self, target: Target, draw: Draw) -> Route:
        on_host = target.graph == "never" or (self._decoder == "auto" and target.graph != "always")
        if on_host or self._decoder == "pyav":
            return Route("pyav")
        if reason := self._host_reason or (self._dali and self._dali.abandoned):
            return Route("pyav", reason=reason)
        return self._route(target.device)

    def for_collate_fn(self, sample: Sample) -> dict[str, Any]:
        """With the rest of the transform, which would else be done on the batch."""
        if self.dataset.transform.is_plain:
            return sample.fields
        video = FramesStep(self.dataset.transform, [sample]).on_cpu(np.empty)["video"][0]
        return sample.fields | {"video": video if video.dtype == torch.bfloat16 else video.numpy()}

    def length(self, sample: Sample) -> int:
        return sample.notes.frames

    def batch(self, job: Job) -> Any:
        decoded, device = None, job.collator.device
        _check_one_size(job.samples, job.collator.origin)
        if encoded(job.samples):
            if not self._dali:
                self._dali = DaliRoutes(self.dataset, self._route(device), device)
            decoded = self._dali.decode(job)
        return self._shaped(job, self._collate(job, decoded) if job.samples else {})

    def close(self) -> None:
        if self._dali:
            self._dali.close()

    def _route(self, device: torch.device) -> Route:
        gpu = device.type == "cuda"
        engines = nvdec_engines(device.index) if gpu else _CPU_ENGINES
        # DALI 2.4's decoder takes all video for BT.601. A later one may follow the tag.
        may_follow_tag = self._decoder == "dali_decoder" and not dali.__version__.startswith("2.4.")
        return Route(self._decoder, gpu, None, self._budget, engines, may_follow_tag)

    def _shaped(self, job: Job, batch: dict[str, Any]) -> Any:
        for reason in {sample.notes.fallback_reason for sample in job.samples} - _NO_NEWS:
            text = f"decoding some clips with PyAV, and not with DALI: {reason}"
            job.pool.warn(text, UserWarning)
        if not batch:
            return None
        return tuple(batch[key] for key in self._tuple_keys) if self._tuple_keys else batch

    def _collate(self, job: Job, decoded: torch.Tensor | None) -> dict[str, Any]:
        """One pipeline run, and a second if both the host and DALI have decoded clips."""
        samples, collator, transform = job.samples, job.collator, self.dataset.transform
        own = {"video_lens": numbers([self.length(sample) for sample in samples], "int64")}
        ids = [sample.fields.get("sample_id", sample.draw.row) for sample in samples]
        if ids == [sample.draw.row for sample in samples]:  # unless `map` gave ids of its own
            own["sample_id"] = numbers(ids, "int32")
        on_host = [sample for sample in samples if sample.notes.has_pixels]
        steps = [FramesStep(transform, on_host)] if on_host else []
        if decoded is not None and not transform.is_plain:
            steps.append(FramesStep(transform, encoded(samples), decoded))
        batch = collator.collate(samples, next(iter(steps), None), {"video", *own}, own)
        parts = [batch.pop("video")] if steps else []
        parts += [collator.run(step, {})["video"] for step in steps[1:]]
        parts += [decoded] if decoded is not None and transform.is_plain else []
        video = _joined(parts, samples, transform) if parts[1:] else parts[0]
        return {"video": video, "video_lens": batch["video_lens"], **batch}


def _joined(
    parts: list[torch.Tensor], samples: list[Sample], transform: FrameTransform
) -> torch.Tensor:
    """The host's clips and DALI's, in the order of the samples."""
    time, shape = transform.axis("T"), list(parts[0].shape[1:])
    shape[time] = max(part.shape[1 + time] for part in parts)
    video, (hosts, dalis) = parts[0].new_zeros(len(samples), *shape), map(iter, parts)
    for row, sample in zip(video, samples, strict=True):
        clip = next(hosts if sample.notes.has_pixels else dalis)
        row.narrow(time, 0, clip.shape[time]).copy_(clip)
    return video


def _check_one_size(samples: list[Sample], origin: Origin) -> None:
    def size(sample: Sample) -> tuple[int, ...]:
        video = sample.notes
        return sample.fields["video"].shape[1:3] if video.has_pixels else video.framing.crop.size

    for other in samples:
        if size(other) != size(samples[0]):
            raise Mismatch(
                *origin(other.draw.row),
                "its frames are {}x{}, but those of {} ({}) in the same batch are {}x{}: ".format(
                    *size(other), *origin(samples[0].draw.row), *size(samples[0])
                )
                + "give a VideoTransform with resize or crop",
            )
