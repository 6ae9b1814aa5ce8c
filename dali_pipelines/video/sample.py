"""A video row between reading and its batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dali_pipelines.engine.graph import Feeds
from dali_pipelines.video.graphs import FrameTransform
from python_ops.errors import Mismatch
from python_ops.plan.steps import Draw
from python_ops.video.augment import frames_kept, pixels_kept
from python_ops.video.catalog import Entry
from python_ops.video.clip import Clip
from python_ops.video.decode import Crop
from python_ops.video.fragment import Fragment
from python_ops.video.timing import Segment


@dataclass(eq=False)
class Sample:
    draw: Draw
    entry: Entry
    segment: Segment
    tokens: list[int]
    unknown_characters: int

    frames: int = 0
    size: tuple[int, int] = (0, 0)
    """(height, width) as decoded and stood upright."""
    seconds: float = 0.0
    window: Crop = Crop(0, 0, 0, 0)  # noqa: RUF009
    """Of the frame after any resize."""

    decoder: str = "pyav"
    fallback_reason: str | None = None
    clip: Clip | None = None
    fragment: Fragment | None = None
    cached: bool = False
    cache_key: Any = None
    reader_chunk: Any = None

    def fall_back(self, reason: str) -> None:
        self.decoder, self.fallback_reason = "pyav", reason
        self.fragment = self.reader_chunk = self.cache_key = None
        self.cached = False


def check_one_size(samples: list[Sample]) -> None:
    first = samples[0]
    for other in samples:
        if (other.window.height, other.window.width) != (first.window.height, first.window.width):
            raise Mismatch(
                other.entry.video.path,
                other.entry.location,
                f"its frames are {other.size[0]}x{other.size[1]}, but those of "
                f"{first.entry.video.path} ({first.entry.location}) in the same batch are "
                f"{first.size[0]}x{first.size[1]}: give a VideoTransform with resize or crop",
            )


def treatment_feeds(treatment: FrameTransform, samples: list[Sample]) -> Feeds:
    """The per-sample inputs of `treatment.apply`."""
    feeds: dict[str, Any] = {}
    if treatment.crop:
        feeds["corner"] = np.array([[s.window.top, s.window.left] for s in samples], np.int32)
    if treatment.flip:
        feeds["flip"] = np.array([s.window.flip for s in samples], np.int32)
    if treatment.time_masks:
        feeds["frames_kept"] = [frames_kept(s.frames, s.seconds, s.draw.rng) for s in samples]
    if treatment.space_masks:
        feeds["pixels_kept"] = [
            pixels_kept(s.window.height, s.window.width, s.draw.rng) for s in samples
        ]
    return feeds
