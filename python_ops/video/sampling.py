"""Which of a row's frames a sample gets: by time, by count, or as the user's `pick` says."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from python_ops.media.video.selection import RowFrames
from python_ops.media.video.timing import REACH
from python_ops.plan.randomness import KeyedRandom, key_of, random_fractions


@dataclass(frozen=True)
class RowClip:
    """What `pick` is told of a row."""

    times: np.ndarray
    """When each of its frames starts, in seconds from the video's first frame."""
    fps: float
    size: tuple[int, int]
    """(height, width), upright and before any transform."""
    fields: dict[str, Any]


Pick = Callable[[RowClip, np.random.Generator], Any]


def picked(pick: Pick, fields: dict[str, Any], rng: KeyedRandom, row: RowFrames) -> np.ndarray:
    """The user's choice of frame numbers, checked."""
    clip = RowClip(np.array(row.times), row.rate, row.size, fields)
    chosen = pick(clip, np.random.default_rng(key_of(rng.key, "pick")))
    numbers = np.asarray(list(chosen) if hasattr(chosen, "__next__") else chosen)
    is_list = numbers.ndim == 1 and numbers.size and numbers.dtype.kind in "iuf"
    if not (is_list and np.isin(numbers, np.arange(len(row.times))).all()):
        raise ValueError(
            f"pick must return a list of whole numbers from 0 to {len(row.times) - 1}, the row's "
            f"last frame, but gave {chosen!r:.200}"
        )
    return numbers.astype(np.int64)


def spread(number: int, count: int) -> float:
    """The place of one of `count` views, from 0 for the first to 1. A lone one is at 0.5."""
    return number / (count - 1) if count > 1 else 0.5


class Sampling(msgspec.Struct, frozen=True):
    """Without an `rng`, nothing is random."""

    fps: float | None
    num_frames: int | None
    stride: int | None = None
    max_frames: int | None = None
    pick: Callable[[RowFrames], np.ndarray] | None = None
    view: tuple[int, int] = (0, 1)
    """Outside training: which window this is, and of how many."""

    @property
    def window(self) -> float | None:
        """The most seconds that the frames span, if that is not the whole row."""
        return self.num_frames / self.fps if self.fps and self.num_frames else None

    @property
    def counts_frames(self) -> bool:
        return bool(self.pick or self.stride or not (self.fps or self.num_frames))

    def rate(self, seconds: float) -> float | None:
        is_capped = self.fps and self._count(seconds, self.fps) > (self.max_frames or math.inf)
        return None if is_capped else self.fps

    def instants(self, offset: float, seconds: float, rng: KeyedRandom | None) -> np.ndarray:
        if not (fps := self.rate(seconds)):
            parts = np.arange(self.num_frames or self.max_frames or 1)
            within: Any = (self.view[0] + 0.5) / self.view[1]
            if rng and self.num_frames:
                within = random_fractions(key_of(rng.key, "frames"), parts)
            return offset + (parts + within) * (seconds / len(parts))
        count, spare = self._count(seconds, fps), max(0.0, seconds - (self.window or math.inf))
        start = offset + spare * (rng.uniform("window") if rng else spread(*self.view))
        return start + np.arange(min(count, self.num_frames or count)) / fps

    def numbers(self, row: RowFrames, rng: KeyedRandom | None) -> np.ndarray:
        total = len(row.times)
        if self.pick:
            return self.pick(row)
        if self.stride and self.num_frames:
            steps = np.arange(self.num_frames) * self.stride
            spare = max(0, total - 1 - int(steps[-1]))
            start = rng.up_to("window", spare) if rng else int(spare * spread(*self.view) + 1e-9)
            return np.minimum(start + steps, total - 1)
        count = min(total, self.max_frames or total)
        return (2 * np.arange(count) + 1) * total // (2 * count)  # the middles of equal parts

    @staticmethod
    def _count(seconds: float, fps: float) -> int:
        return max(1, math.ceil((seconds - REACH) * fps))
