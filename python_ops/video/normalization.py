"""From a frame's bytes to floating-point values on the CPU, as the DALI graph does on a GPU."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from python_ops.samples.sample import BFLOAT16

_CHUNK_VALUES = 1024 * 1024  # They stay in the last cache, and yet each call is worth its GIL.


class Normalization(NamedTuple):
    """(value / 255 - mean) / std, for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


def normalize(frames: np.ndarray, how: Normalization | None, out: np.ndarray) -> None:
    """(T, H, W, C) uint8 into `out`, of that shape and any layout. Without `how`, a plain copy."""
    if how is None:
        out[:] = frames
        return
    slope, offset, table = _coefficients(how, out.dtype)
    out = out.view(table.dtype)
    step = max(1, _CHUNK_VALUES * len(frames) // max(1, frames.size))
    for start in range(0, len(frames), step):
        source, target = frames[start : start + step], out[start : start + step]
        if len(table) == 1 and out.dtype == np.float32:  # the table's values, in half the time
            target[:] = source
            target *= slope[0]
            target += offset[0]
        elif len(table) == 1:
            np.take(table[0], source, out=target, mode="wrap")
        else:
            for channel, row in enumerate(table):
                np.take(row, source[..., channel], out=target[..., channel], mode="wrap")


@lru_cache(16)
def _coefficients(how: Normalization, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Slopes, offsets, and the value of each byte: for each channel, or once if all are alike."""
    mean, std = np.array(how.mean), np.array(how.std)
    slope, offset = np.array([1 / 255 / std, -mean / std], np.float32)
    table = np.arange(256, dtype=np.float32) * slope[:, None] + offset[:, None]
    table = table[:1] if (table == table[0]).all() else table
    if dtype != BFLOAT16:
        return slope, offset, table.astype(dtype)
    bits = table.view(np.uint32)  # Its upper half, rounded to even.
    return slope, offset, ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
