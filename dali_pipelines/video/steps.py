"""Decoded frames as a step of their batch's graph."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from dali_pipelines.engine.graph_steps import GraphStep, Pad, Tensors
from dali_pipelines.engine.pipeline import Feeds
from dali_pipelines.video.graphs import FramesGraph
from python_ops.samples.sample import BFLOAT16, Empty, Sample
from python_ops.samples.values import as_tensor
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
        self.graph: FramesGraph = FramesGraph(transform, pad, resident=decoded is not None)
        self.tolerance = _tolerance(transform)

    def feeds(self) -> Feeds:
        videos = [sample.notes for sample in self._samples]
        masks = {name: [video.masks[name] for video in videos] for name in videos[0].masks}
        return {"frames": self._clips, **masks}

    def finish(self, outputs: Tensors) -> Tensors:
        words = outputs["video"].view(-1)
        video = words.view(self._graph_dtype).view(self.size, *self._shape)
        return {"video": video.to(getattr(torch, self._transform.dtype))}  # DALI has no bfloat16.

    def on_cpu(self, empty: Empty) -> Tensors:
        transform = self._transform
        clips = [clip.cpu().numpy() if self.graph.resident else clip for clip in self._clips]
        block = block_of(clips[0]) if transform.is_plain and len(clips) == 1 else None
        if block and not block.is_shared:
            return {"video": as_tensor(clips[0][None])}  # A long clip is then not held twice.
        dtype = BFLOAT16 if transform.dtype == "bfloat16" else transform.dtype
        batch = empty((self.size, *self._shape), dtype)
        for clip, sample, place in zip(clips, self._samples, batch, strict=True):
            row = place.transpose(np.argsort(transform.axes))
            normalize(clip, transform.normalization, row[: len(clip)])
            if sample.notes.masks:
                _mask(clip, sample.notes.masks, transform, row[: len(clip)])
            row[len(clip) :] = np.zeros((), dtype)
        return {"video": as_tensor(batch)}


def _mask(
    clip: np.ndarray, masks: dict[str, np.ndarray], transform: FrameTransform, out: np.ndarray
) -> None:
    """What is masked becomes the clip's mean, normalised as any other level."""
    level = clip.sum(dtype=np.uint64) / clip.size
    if how := transform.normalization:
        values = torch.tensor((level / 255 - np.array(how.mean)) / np.array(how.std))
        fill = values.to(getattr(torch, transform.dtype)).view(torch.uint8).numpy().view(out.dtype)
    else:
        fill = np.array(level + 0.5).astype(np.uint8)
    if (frames := masks.get("frames_kept")) is not None:
        out[frames.ravel() == 0] = fill
    if (pixels := masks.get("pixels_kept")) is not None:
        out[:, pixels[0, ..., 0] == 0] = fill


def _tolerance(transform: FrameTransform) -> float:
    """DALI adds a clip up in float32, so the mean under a mask may round the other way."""
    if transform.normalization:
        return 0.05 / 255 / min(map(abs, transform.normalization.std))
    return float(transform.time_masks or transform.space_masks)
