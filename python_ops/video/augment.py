"""A clip's random crop, flip and masks, drawn once for whichever decoder runs."""

from typing import NamedTuple

import numpy as np

from python_ops.errors import BadData
from python_ops.plan.randomness import KeyedRandom

_MASK_SECONDS = 0.4
_BAND_PIXELS = 30


class Crop(NamedTuple):
    """A part of the upright frame, perhaps mirrored."""

    top: int
    left: int
    height: int
    width: int
    flip: bool = False

    def of(self, frames: np.ndarray) -> np.ndarray:
        """A view of (..., H, W, C) frames."""
        view = frames[..., self.top : self.top + self.height, self.left : self.left + self.width, :]
        return view[..., ::-1, :] if self.flip else view


def draw_crop(
    size: tuple[int, int], crop: tuple[int, int] | None, may_flip: bool, rng: KeyedRandom | None
) -> Crop:
    """Without `rng`, the centre and no flip."""
    height, width = crop or size
    if height > size[0] or width > size[1]:
        raise BadData(f"its frames are {size[0]}x{size[1]}, smaller than crop={height}x{width}")
    if rng is None:
        return Crop((size[0] - height) // 2, (size[1] - width) // 2, height, width)
    top, left = rng.up_to("top", size[0] - height), rng.up_to("left", size[1] - width)
    return Crop(top, left, height, width, may_flip and rng.coin("flip", 0.5))


def frames_kept(frames: int, seconds: float, rng: KeyedRandom) -> np.ndarray:
    """(T, 1, 1, 1) uint8, 0 under the time masks."""
    kept = np.ones((frames, 1, 1, 1), np.uint8)
    longest = min(frames - 1, int(_MASK_SECONDS * frames / max(seconds, 1e-6) + 1e-6))
    for mask in range(max(1, int(seconds + 1e-6))):
        kept[_band(frames, longest, rng, f"time mask {mask}")] = 0
    return kept


def pixels_kept(height: int, width: int, rng: KeyedRandom) -> np.ndarray:
    """(1, H, W, 1) uint8, 0 under one horizontal and one vertical band."""
    kept = np.ones((1, height, width, 1), np.uint8)
    kept[:, _band(height, min(height - 1, _BAND_PIXELS), rng, "rows")] = 0
    kept[:, :, _band(width, min(width - 1, _BAND_PIXELS), rng, "columns")] = 0
    return kept


def _band(extent: int, longest: int, rng: KeyedRandom, purpose: str) -> slice:
    length = rng.up_to(f"{purpose} length", longest)
    start = rng.up_to(f"{purpose} start", extent - length)
    return slice(start, start + length)
