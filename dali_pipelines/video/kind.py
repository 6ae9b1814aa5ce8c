"""From video samples to a batch, by whichever decoder each was given."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch

from dali_pipelines.engine.columns import Origin, Padding, numbers
from dali_pipelines.engine.graph_steps import GraphStep
from dali_pipelines.engine.job import Job
from dali_pipelines.engine.kind import Kind, Target
from dali_pipelines.engine.stats import Stats
from dali_pipelines.video.reader import Reader
from dali_pipelines.video.steps import DecoderStep, FramesStep
from python_ops.errors import Mismatch, redact, summary
from python_ops.plan.steps import Draw
from python_ops.samples.sample import Sample
from python_ops.video.dataset import VideoDataset
from python_ops.video.decoders import DecoderName, Route
from python_ops.video.transform import FrameTransform

TOLERANCE = 3.0
"""The mean absolute difference from PyAV that a frame may have, of 255."""
_FAILED, _DIFFERS = "dali_decoder failed", "dali_decoder differs from PyAV"
_SAID_ALREADY = {None, _FAILED, _DIFFERS}


@dataclass
class VideoStats(Stats):
    """`Stats`, and what only the video loader counts."""

    decoded_by: Counter[str] = field(default_factory=Counter)
    """Samples by decoder: "dali_reader", "dali_decoder", "pyav", or "cache"."""
    fallback_reasons: Counter[str] = field(default_factory=Counter)
    """Why samples went through PyAV when a DALI decoder was asked for."""
    unknown_characters: int = 0
    augmented: Counter[str] = field(default_factory=Counter)
    """Samples by the stage of `audio_cfg` that ran on them."""


class VideoBatch(TypedDict):
    """A batch with `return_dict=True`. The user's fields come beside these keys."""

    video: torch.Tensor
    """(B, T, H, W, 3) uint8, unless a `VideoTransform` says otherwise. Padding is 0."""
    video_lens: torch.Tensor
    """(B,) int64 frames."""
    tokens: torch.Tensor
    """(B, U) int64. Absent, as are its lengths, with neither a tokenizer nor labels."""
    token_lens: torch.Tensor
    """(B,) int64."""
    sample_id: torch.Tensor
    """(B,) int32, for `get_manifest_sample` and `sample`."""
    text: list[str]
    audio: torch.Tensor
    """(B, S) float32, with `audio=True`. Padding is 0."""
    audio_lens: torch.Tensor
    """(B,) int64 samples."""


class VideoKind(Kind):
    name, stats_type = "video", VideoStats
    dataset: VideoDataset

    def __init__(
        self,
        dataset: VideoDataset,
        filters: dict[str, Any],
        decoder: DecoderName,
        batch_size: int,
        tuple_keys: Sequence[str] | None,
    ) -> None:
        """Batches are tuples of the `tuple_keys`, or without them dicts."""
        padded = {"tokens": Padding("token_lens", dataset.text.pad)}
        if dataset.sound:
            padded["audio"] = Padding("audio_lens")
        super().__init__(dataset, filters, padded)
        self._decoder, self._batch_size, self._tuple_keys = decoder, batch_size, tuple_keys
        self.in_order = decoder.startswith("dali")
        self._reader: Reader | None = None
        self._unproven = decoder == "auto"
        """Whether DALI's first frames have yet to be compared with PyAV's."""
        self._has_failed = self._has_warned = False
        self._abandoned: str | None = None
        """Why everything now goes through PyAV."""

    def prepare(self, target: Target, draw: Draw) -> Route:
        on_host = target.graph == "never" or (self._decoder == "auto" and target.graph != "always")
        if on_host or self._abandoned:
            return Route("pyav", reason=self._abandoned)
        return Route(self._decoder, target.device.type == "cuda")

    def length(self, sample: Sample) -> int:
        return sample.notes.frames

    def batch(self, job: Job) -> Any:
        if self._abandoned:
            _decode_on_host(job, self._abandoned)
        try:
            batch = self._collate(job)
        except RuntimeError as error:
            self._give_way(job, error)
        else:
            if not (self._unproven and _for_dali(job.samples)) or self._agrees(job, batch["video"]):
                return self._shaped(job, batch)
        return self._shaped(job, self._collate(job))

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    def _shaped(self, job: Job, batch: dict[str, Any]) -> Any:
        for reason in {sample.notes.fallback_reason for sample in job.samples} - _SAID_ALREADY:
            text = f"decoding some clips with PyAV, and not with DALI: {reason}"
            job.pool.warn(text, UserWarning)
        if not self._has_warned:
            texts = (sample.notes.warning for sample in job.samples)
            if first := next(filter(None, texts), None):
                self._has_warned = True
                job.pool.warn(first, UserWarning)
        if not batch:
            return None
        return tuple(batch[key] for key in self._tuple_keys) if self._tuple_keys else batch

    def _collate(self, job: Job) -> dict[str, Any]:
        """One pipeline run, and one more for each further decoder or codec in the batch."""
        steps = self._steps(job)
        samples, collator = job.samples, job.collator
        if not samples:
            return {}
        _check_one_size(samples, collator.origin)
        own = {"video_lens": numbers([self.length(sample) for sample in samples], "int64")}
        ids = [sample.fields.get("sample_id", sample.draw.row) for sample in samples]
        if ids == [sample.draw.row for sample in samples]:  # unless `map` gave ids of its own
            own["sample_id"] = numbers(ids, "int32")
        first, *others = steps
        batch = collator.collate(samples, first, taken={"video", *own}, further=own)
        if others:
            parts = [batch["video"], *(collator.run(step, {})["video"] for step in others)]
            batch["video"] = _joined(parts, list(steps.values()), self.dataset.transform)
        if self.dataset.transform.dtype == "bfloat16":  # which DALI lacks
            batch["video"] = batch["video"].bfloat16()
        return {"video": batch["video"], "video_lens": batch["video_lens"], **batch}

    def _steps(self, job: Job) -> dict[GraphStep, list[int]]:
        """Each with the places of its samples in the batch."""
        transform = self.dataset.transform
        if job.samples and job.samples[0].notes.decoder == "dali_reader":
            self._reader = self._reader or Reader(transform, self._batch_size)
            if listed := self._reader.step(job):
                return {listed: list(range(len(job.samples)))}
            _decode_on_host(job, "a substitute, which the reader's list lacks")
        routes = defaultdict(list)
        for place, video in enumerate(sample.notes for sample in job.samples):
            routes[video.decoder, None if video.has_pixels else video.codec].append(place)
        steps: dict[GraphStep, list[int]] = {}
        for (_, codec), places in routes.items():
            samples = [job.samples[place] for place in places]
            keep = all(sample.notes.cache_key for sample in samples) and not self._unproven
            cache = self.dataset if keep else None
            step = (
                DecoderStep(transform, samples, cache) if codec else FramesStep(transform, samples)
            )
            steps[step] = places
        return steps

    def _give_way(self, job: Job, error: RuntimeError) -> None:
        """After DALI has failed on a batch, have PyAV decode what DALI was to."""
        if self._decoder == "dali_reader":
            paths = (job.collator.origin(sample.draw.row)[0] for sample in job.samples)
            files = ", ".join(dict.fromkeys(paths))
            raise RuntimeError(redact(f"DALI's video reader failed on {files}: {error}")) from error
        if not _for_dali(job.samples):
            raise error
        if not self._has_failed:
            text = f"{_FAILED} (...{summary(error)[-400:]}); decoding with PyAV"
            job.pool.warn(text, UserWarning)
        self._has_failed = True
        if self._unproven:
            self._abandoned = _FAILED
        _decode_on_host(job, _FAILED)

    def _agrees(self, job: Job, video: torch.Tensor) -> bool:
        """Compare DALI's frames with PyAV's. Where they differ, PyAV's take their place."""
        samples, transform = _for_dali(job.samples), self.dataset.transform
        outcomes = job.load([sample.draw for sample in samples], lambda _: Route("pyav"))
        twins = [outcome for outcome in outcomes if isinstance(outcome, Sample)]
        if len(twins) < len(samples):
            _decode_on_host(job, "in a batch with a damaged clip")
            return False
        reference = job.collator.run(FramesStep(transform, twins), {})["video"]
        ours = [video[job.samples.index(sample)] for sample in samples]
        worst = max(_difference(a, b, transform) for a, b in zip(ours, reference, strict=True))
        self._unproven = False
        if worst > TOLERANCE:
            self._abandoned = _DIFFERS
            detail = f"by {worst:.1f} of 255 in a frame, where {TOLERANCE:g} is allowed"
            job.pool.warn(
                f"{self._abandoned} {detail}; decoding with PyAV from now on", UserWarning
            )
            _decode_on_host(job, self._abandoned)
        return worst <= TOLERANCE


def _for_dali(samples: list[Sample]) -> list[Sample]:
    """Those that are still encoded."""
    return [sample for sample in samples if not sample.notes.has_pixels]


def _decode_on_host(job: Job, reason: str) -> None:
    job.reload(_for_dali(job.samples), lambda _: Route("pyav", reason=reason))


def _difference(ours: torch.Tensor, theirs: torch.Tensor, transform: FrameTransform) -> float:
    """The mean absolute difference of the worst frame, of 255."""
    ours, theirs = (clip.movedim((0, 1, 2, 3), transform.axes) for clip in (ours, theirs))
    scale = ours.new_tensor(
        [255 * std for std in transform.normalization.std] if transform.normalization else 1,
        dtype=torch.float32,
    )
    # Frame by frame, as a whole HD clip in float32 takes gigabytes.
    means = [
        ((a.float() - b.float()).abs() * scale).mean() for a, b in zip(ours, theirs, strict=False)
    ]
    return float(torch.stack(means).max())


def _joined(
    parts: list[torch.Tensor], places: list[list[int]], transform: FrameTransform
) -> torch.Tensor:
    time = 1 + transform.axis("T")
    shape = list(parts[0].shape)
    shape[0], shape[time] = sum(map(len, places)), max(part.shape[time] for part in parts)
    video = parts[0].new_zeros(shape)
    for part, indices in zip(parts, places, strict=True):
        for clip, index in zip(part, indices, strict=True):
            video.narrow(time, 0, part.shape[time])[index] = clip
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
