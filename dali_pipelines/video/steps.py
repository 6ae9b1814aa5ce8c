"""Decoded frames as a step of their batch's graph."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from dali_pipelines.engine.columns import as_tensor
from dali_pipelines.engine.graph_steps import GraphStep, Pad, Tensors
from dali_pipelines.engine.pipeline import Feeds
from dali_pipelines.video.graphs import FramesGraph
from python_ops.samples.sample import BFLOAT16, Empty, Sample
from python_ops.video.normalization import normalize
from python_ops.video.transform import FrameTransform
from python_ops.workers.arena import block_of


class FramesStep(GraphStep):
    """The samples' own frames, or those that DALI has `decoded` for them onto the device."""

    def __init__(
        self,
        transform: FrameTransform,
        samples: Sequence[Sample],
        decoded: torch.Tensor | None = None,
    ) -> None:
        self._transform, self._samples, self.size = transform, samples, len(samples)
        if decoded is None:
            self._clips = [sample.fields["video"] for sample in samples]
        else:
            rows = zip(decoded, samples, strict=True)
            self._clips = [row[: sample.notes.frames] for row, sample in rows]
        longest = max(self._clips, key=len).shape
        self._shape = tuple(longest[axis] for axis in transform.axes)
        """Of a padded clip."""
        self._graph_dtype = getattr(torch, transform.dtype.replace("bfloat16", "float32"))
        time = transform.axis("T")
        step_bytes = math.prod(self._shape[time + 1 :]) * self._graph_dtype.itemsize
        pad = Pad.of(step_bytes, planes=math.prod(self._shape[:time]))
        self.graph = FramesGraph(transform, pad, resident=decoded is not None)

    def feeds(self) -> Feeds:
        videos = [sample.notes for sample in self._samples]
        masks = {name: [video.masks[name] for video in videos] for name in videos[0].masks}
        return {"frames": self._clips, **masks}

    def finish(self, outputs: Tensors) -> Tensors:
        words = outputs["video"].view(-1)
        return {"video": words.view(self._graph_dtype).view(self.size, *self._shape)}

    def on_cpu(self, empty: Empty) -> Tensors | None:
        transform, clips = self._transform, self._clips
        # Frames that DALI decoded are to round the same way when they come from the cache.
        is_dalis = self._samples[0].notes.decoder != "pyav"
        if transform.time_masks or transform.space_masks or is_dalis:
            return None
        block = block_of(clips[0]) if transform.is_plain and len(clips) == 1 else None
        if block and not block.is_shared:
            return {"video": as_tensor(clips[0][None])}  # A long clip is then not held twice.
        dtype = BFLOAT16 if transform.dtype == "bfloat16" else transform.dtype
        batch = empty((self.size, *self._shape), dtype)
        for clip, place in zip(clips, batch, strict=True):
            row = place.transpose(np.argsort(transform.axes))
            normalize(clip, transform.normalization, row[: len(clip)])
            row[len(clip) :] = np.zeros((), dtype)
        return {"video": as_tensor(batch)}
