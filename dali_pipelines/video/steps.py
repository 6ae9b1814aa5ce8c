"""Samples of one decoder as a step of their batch's graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dali_pipelines.engine.graph_steps import GraphStep, Tensors
from dali_pipelines.engine.pipeline import Feeds
from dali_pipelines.video.graphs import DecoderGraph, FramesGraph
from python_ops.samples.sample import Empty, Sample
from python_ops.storage.files import Storage
from python_ops.video.decoders import Video, store_frames
from python_ops.video.normalization import normalize
from python_ops.video.transform import FrameTransform


def transform_feeds(transform: FrameTransform, videos: Sequence[Video], shrunk: bool) -> Feeds:
    """What `apply_transform` takes for each sample."""
    feeds: dict[str, Any] = {name: [v.masks[name] for v in videos] for name in videos[0].masks}
    if transform.crop and not shrunk:
        feeds["corner"] = np.array([[v.crop.top, v.crop.left] for v in videos], np.int32)
    if transform.flip and not shrunk:
        feeds["flip"] = np.array([v.crop.flip for v in videos], np.int32)
    return feeds


class FramesStep(GraphStep):
    """Frames from the host decoder, or DALI's own from the decoded cache."""

    def __init__(self, transform: FrameTransform, samples: Sequence[Sample]) -> None:
        self._transform, self._samples, self.size = transform, samples, len(samples)
        self._shrunk = samples[0].notes.decoder == "pyav"
        self.graph = FramesGraph(transform, self._shrunk)

    def feeds(self) -> Feeds:
        videos, frames = (
            [s.notes for s in self._samples],
            [s.fields["video"] for s in self._samples],
        )
        return {"frames": frames, **transform_feeds(self._transform, videos, self._shrunk)}

    def on_cpu(self, empty: Empty) -> Tensors | None:
        transform, clips = self._transform, [sample.fields["video"] for sample in self._samples]
        if transform.time_masks or transform.space_masks or not self._shrunk:
            return None
        volume, channels = (max(map(len, clips)), *clips[0].shape[1:3]), transform.channels
        shape = (channels, *volume) if transform.channels_first else (*volume, channels)
        batch = empty((len(clips), *shape), transform.dtype)
        rows = np.moveaxis(batch, 1, -1) if transform.channels_first else batch
        for clip, row in zip(clips, rows, strict=True):
            normalize(clip, transform.normalization, row[: len(clip)])
            row[len(clip) :] = 0
        return {"video": torch.from_numpy(batch)}


class DecoderStep(GraphStep):
    """Fragments of one codec for `fn.decoders.video`. With `cache`, it keeps the decoded frames."""

    def __init__(
        self, transform: FrameTransform, samples: Sequence[Sample], cache: Storage | None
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
            **transform_feeds(self._transform, self._videos, shrunk=False),
        }

    def finish(self, outputs: Tensors) -> Tensors:
        shapes = outputs["shape"].tolist()
        if shapes != [[video.frames, *video.size, 3] for video in self._videos]:
            raise RuntimeError(f"it gave frames of shapes {shapes}")
        if self._cache:
            for video, frames in zip(self._videos, outputs["decoded"].cpu().numpy(), strict=True):
                height, width = video.size
                store_frames(self._cache, video, frames[: video.frames, :height, :width])
        return {"video": outputs["video"]}
