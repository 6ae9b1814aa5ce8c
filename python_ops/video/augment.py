"""A clip's random masks, drawn once for whichever decoder runs."""

import numpy as np

from python_ops.plan.randomness import KeyedRandom

_MASK_SECONDS = 0.4
_BAND_PIXELS = 30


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
