"""The one tensor that all parts of a batch's encoded samples are decoded into."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dali_pipelines.engine.cuda import wait_for_gpu
from python_ops.samples.sample import Sample
from python_ops.video.dataset import VideoDataset
from python_ops.video.decoders import frame_cache
from python_ops.video.decoders.chunks import Chunk
from python_ops.video.decoders.route import Video
from python_ops.video.framing import Crop, framing_to_keep


class Piece(NamedTuple):
    """A part, and where its frames go."""

    row: int
    start: int
    video: Any
    """A `Video`."""
    part: Chunk


def pieces_of(samples: Sequence[Sample]) -> Iterator[Piece]:
    for row, sample in enumerate(samples):
        start = 0
        for part in sample.notes.parts:
            yield Piece(row, start, sample.notes, part)
            start += sum(part.repeats)


class Output:
    def __init__(self, samples: Sequence[Sample], dataset: VideoDataset, device: torch.device):
        self._videos: list[Video] = [sample.notes for sample in samples]
        self._dataset, channels = dataset, dataset.transform.channels
        longest, size = max(v.frames for v in self._videos), self._videos[0].framing.crop.size
        self.frames = torch.zeros(
            (len(samples), longest, *size, channels), dtype=torch.uint8, device=device
        )
        """(B, T, H, W, C), cropped and flipped."""
        self._kept = {
            row: np.empty((video.frames, *self._kept_crop(video).size, channels), np.uint8)
            for row, video in enumerate(self._videos)
            if video.cache_key
        }

    def put(self, pieces: Sequence[Piece], decoded: torch.Tensor) -> None:
        """Take the scaled frames of one pipeline run, and wait until their memory is free."""
        for (row, start, video, part), padded in zip(pieces, decoded, strict=True):
            frames, crop = padded[: len(part.frames)], video.framing.crop
            view = _cropped(frames, crop)
            _spread(view.flip(2) if crop.flip else view, part.repeats, self.frames[row, start:])
            if row in self._kept:
                kept = _cropped(frames, self._kept_crop(video)).cpu()
                _spread(kept, part.repeats, torch.from_numpy(self._kept[row][start:]))
        wait_for_gpu(self.frames.device)

    def offer_to_cache(self) -> None:
        for row, frames in self._kept.items():
            video = self._videos[row]
            frame_cache.store(self._dataset.storage.cache, video.cache_key, frames, video)

    def _kept_crop(self, video: Video) -> Crop:
        return framing_to_keep(video.framing, self._dataset.transform, self._dataset.train).crop


def _cropped(frames: torch.Tensor, crop: Crop) -> torch.Tensor:
    return frames[:, crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]


def _spread(frames: torch.Tensor, repeats: list[int], out: torch.Tensor) -> None:
    """DALI's decoder would start again from the keyframe for each frame that is repeated."""
    if sum(repeats) == len(repeats):
        out[: len(frames)] = frames
        return
    for frame, places in zip(frames, out[: sum(repeats)].split(repeats), strict=True):
        places[:] = frame
