"""Gated loudness after ITU-R BS.1770, in float32 and without a loop over blocks."""

import math
from functools import cache

import numpy as np
from scipy import signal

_ABSOLUTE_GATE = 10 ** ((-70 + 0.691) / 10)
_DITHER = np.float32(1e-9)  # Silence would decay into denormal numbers, which are very slow.


def gated_power(audio: np.ndarray, rate: int) -> float | None:
    """The loudness as a power (LKFS = 10 log10 of it - 0.691); None if too short or silent."""
    step = round(rate / 10)
    steps = len(audio) // step
    if steps < 4 or rate < 4000:
        return None
    dithered = audio[: steps * step].copy()
    dithered[::16] += _DITHER
    weighted = signal.sosfilt(_k_weighting(rate), dithered).reshape(steps, step)
    tenths = np.einsum("ij,ij->i", weighted, weighted).astype(np.float64) / step
    blocks = np.convolve(tenths, np.full(4, 0.25), "valid")
    blocks = blocks[blocks > _ABSOLUTE_GATE]
    return float(blocks[blocks > blocks.mean() / 10].mean()) if len(blocks) else None


@cache
def _k_weighting(rate: int) -> np.ndarray:
    """The standard's high shelf and high pass, whose tables are for 48 kHz, at any rate."""

    def poles(hertz: float, q: float) -> tuple[float, np.ndarray]:
        k = math.tan(math.pi * hertz / rate)
        return k, np.array([1 + k / q + k * k, 2 * (k * k - 1), 1 - k / q + k * k])

    gain, q = 10 ** (3.99984385 / 20), 0.70717524
    k, below = poles(1681.97445, q)
    middle = gain**0.49966677 * k / q
    shelf = [gain + middle + k * k, 2 * (k * k - gain), gain - middle + k * k, *below]
    _, low = poles(38.13547088, 0.50032704)
    return np.array([np.divide(shelf, below[0]), [1, -2, 1, *(low / low[0])]], np.float32)
