"""Samples of one decoder as a step of their batch's graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dali_pipelines.engine.columns import as_tensor
from dali_pipelines.engine.graph_steps import GraphStep, Tensors
from dali_pipelines.engine.pipeline import Feeds
from dali_pipelines.video.graphs import DecoderGraph, FramesGraph
from python_ops.samples.sample import BFLOAT16, Empty, Sample
from python_ops.video import frame_cache
from python_ops.video.dataset import VideoDataset
from python_ops.video.decoders import Video
from python_ops.video.framing import framing_to_keep
from python_ops.video.normalization import normalize
from python_ops.video.transform import FrameTransform
from python_ops.workers.arena import block_of


def mask_feeds(videos: Sequence[Video]) -> Feeds:
    return {name: [video.masks[name] for video in videos] for name in videos[0].masks}


def framing_feeds(transform: FrameTransform, videos: Sequence[Video]) -> Feeds:
    """What the graph needs to scale and crop each sample."""
    feeds: dict[str, Any] = {}
    framings = [video.framing for video in videos]
    if transform.scales:
        feeds["scaled"] = np.array([framing.scaled for framing in framings], np.float32)
        regions = np.array([framing.region[:4] for framing in framings], np.float32)
        feeds["roi_start"], feeds["roi_end"] = (
            regions[:, :2].copy(),
            regions[:, :2] + regions[:, 2:],
        )
    if transform.crop:
        feeds["corner"] = np.array([framing.crop[:2] for framing in framings], np.int32)
    if transform.flip:
        feeds["flip"] = np.array([framing.crop.flip for framing in framings], np.int32)
    return feeds


class FramesStep(GraphStep):
    """Frames from the host decoder or the decoded cache."""

    def __init__(self, transform: FrameTransform, samples: Sequence[Sample]) -> None:
        self._transform, self._samples, self.size = transform, samples, len(samples)
        self.graph = FramesGraph(transform)

    def feeds(self) -> Feeds:
        frames = [sample.fields["video"] for sample in self._samples]
        return {"frames": frames, **mask_feeds([sample.notes for sample in self._samples])}

    def on_cpu(self, empty: Empty) -> Tensors | None:
        transform, clips = self._transform, [sample.fields["video"] for sample in self._samples]
        # Frames that DALI decoded are to round the same way when they come from the cache.
        if (
            transform.time_masks
            or transform.space_masks
            or self._samples[0].notes.decoder != "pyav"
        ):
            return None
        is_plain = transform.layout == "BTHWC" and not transform.normalization
        if is_plain and len(clips) == 1 and (block := block_of(clips[0])) and not block.is_shared:
            return {"video": as_tensor(clips[0][None])}  # A long clip is then not held twice.
        shape = (max(map(len, clips)), *clips[0].shape[1:])
        dtype = BFLOAT16 if transform.dtype == "bfloat16" else transform.dtype
        batch = empty((len(clips), *(shape[axis] for axis in transform.axes)), dtype)
        for clip, place in zip(clips, batch, strict=True):
            row = place.transpose(np.argsort(transform.axes))
            normalize(clip, transform.normalization, row[: len(clip)])
            row[len(clip) :] = np.zeros((), dtype)
        return {"video": as_tensor(batch)}


class DecoderStep(GraphStep):
    """Fragments of one codec for `fn.decoders.video`. With `cache`, it keeps their frames."""

    def __init__(
        self, transform: FrameTransform, samples: Sequence[Sample], cache: VideoDataset | None
    ) -> None:
        self._transform, self._samples, self._cache = transform, samples, cache
        self._videos: list[Video] = [sample.notes for sample in samples]
        self.size = len(samples)
        self.graph = DecoderGraph(transform, self._videos[0].codec, cache is not None)

    def feeds(self) -> Feeds:
        first = np.array([video.first_frame for video in self._videos], np.int32)
        return {
            "fragment": [sample.fields["video"] for sample in self._samples],
            "start_frame": first,
            "end_frame": first + np.array([video.frames for video in self._videos], np.int32),
            **framing_feeds(self._transform, self._videos),
            **mask_feeds(self._videos),
        }

    def finish(self, outputs: Tensors) -> Tensors:
        shapes = outputs["shape"].tolist()
        if shapes != [[video.frames, *video.size, 3] for video in self._videos]:
            raise RuntimeError(f"it gave frames of shapes {shapes}")
        if self._cache:
            for video, frames in zip(self._videos, outputs["scaled"].cpu().numpy(), strict=True):
                crop = framing_to_keep(video.framing, self._transform, self._cache.train).crop
                kept = crop.of(frames[: video.frames])
                frame_cache.store(self._cache.storage.cache, video.cache_key, kept, video.facts())
        return {"video": outputs["video"]}
