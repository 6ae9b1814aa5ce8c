"""Whether `pack video` would make a video loader faster, and with which numbers."""

import math
import os
import shlex
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from dali_pipelines.cli.common.user_data import is_config
from dali_pipelines.engine.base import BaseLoader
from python_ops.errors import BadData, DataError, redact
from python_ops.media.video.container import open_video
from python_ops.plan.steps import first_draw
from python_ops.rows.manifest import LIST_NAME
from python_ops.video.dataset import VideoDataset
from python_ops.video.decoders.route import Video
from python_ops.video.framing import framing_to_keep

_SAMPLES = 8
_SHORT_GOP, _LONG_GOP = 16, 64
_WORTHWHILE = 1.8
"""How many times fewer pixels, or frames, packing must leave to be decoded."""


def pack_advice(loader: BaseLoader, data: str) -> str | None:
    """A `pack video` command to try, or None if it would not pay. `data` is the user's DATA."""
    dataset = loader._kind.dataset
    assert isinstance(dataset, VideoDataset)
    if not (tried := list(_some_videos(loader, dataset))):
        return None
    videos = [video for video, _ in tried]
    side = max(_side_needed(video, dataset) for video in videos)
    pixels = np.array([math.prod(video.size) * video.decoded for video in videos])
    shrinking = np.array([min(1, side / min(video.size)) ** 2 for video in videos])
    too_large = pixels.sum() >= _WORTHWHILE * (pixels * shrinking).sum()
    decoded, kept = sum(video.decoded for video in videos), sum(video.frames for video in videos)
    too_many = decoded >= _WORTHWHILE * sum(_decoded_once_packed(*each) for each in tried)
    reasons = []
    if too_large:
        size = max((video.size for video in videos), key=math.prod)
        reasons.append("frames of {}x{} are decoded only to be shrunk".format(*size))
    if too_many:
        reasons.append(f"the decoder is fed {decoded / kept:.0f} frames for each that is kept")
    if not reasons:
        return None
    # Where nearly every frame is kept, more keyframes would only be more bytes to decode.
    gop = _SHORT_GOP if decoded > 1.5 * kept else _LONG_GOP
    options = (f"--short-side {side} " if too_large else "") + f"--gop {gop}"
    why = ", and ".join(reasons).capitalize()
    if source := _source(dataset, data):
        command = f"dali-pipelines pack video {shlex.quote(source)} packed_videos {options}"
        return f"{why}. Try: {command}"
    return f"{why}. Give the loose videos, or shards, to `dali-pipelines pack video {options}`."


def _some_videos(loader: BaseLoader, dataset: VideoDataset) -> Iterator[tuple[Video, float]]:
    """Rows from all over the data, as PyAV decodes them, each with its frames a second."""
    for row in np.unique(np.linspace(0, loader._planner.rows - 1, _SAMPLES).astype(int)).tolist():
        with suppress(DataError, BadData):
            video = dataset.load(first_draw(loader._planner.options, row, 0), None, np.empty).notes
            rows, index = dataset.catalog.locate(row)
            ref = rows.entry(index).media
            with ref.open(dataset.storage) as extent, open_video(extent) as stream:
                yield video, float(stream.timebase.frame_rate)


def _decoded_once_packed(video: Video, fps: float) -> float:
    """The frames to decode after packing with `_SHORT_GOP`. On average, half a GOP leads up to each
    frame that stands alone, or to the first of frames that are close together."""
    lead = _SHORT_GOP / 2
    return min(video.frames * (lead + 1), lead + video.seconds * fps)


def _side_needed(video: Video, dataset: VideoDataset) -> int:
    """The shortest side at which the transform never has to enlarge. A crop that follows no scaling
    counts pixels, and would show something else of a smaller frame."""
    kept = framing_to_keep(video.framing, dataset.transform, dataset.train)
    if not kept.scaled:
        return min(video.size)
    scale = max(new / old for new, old in zip(kept.scaled, kept.region.size, strict=True))
    return 2 * math.ceil(round(scale * min(video.size), 6) / 2)


def _source(dataset: VideoDataset, data: str) -> str | None:
    """What to give `pack video`, which takes no folder, config, or manifest of shards."""
    rows, *others = dataset.catalog.sources
    if others or (rows.tars and rows.manifests):
        return None
    if not (os.path.isdir(data) or is_config(data)):
        return redact(data)
    return None if LIST_NAME in rows.manifests else redact(",".join(rows.manifests or rows.tars))
