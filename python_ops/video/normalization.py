"""From a frame's bytes to the batch's values."""

from functools import lru_cache

import msgspec
import numpy as np


class Normalization(msgspec.Struct, frozen=True):
    """Floating-point output: (value / 255 - mean) / std, for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


class Curve:
    """`stretch` first takes video luma, which runs from 16 to 235, to the full scale."""

    def __init__(self, normalization: Normalization | None, stretch: bool, dtype: str) -> None:
        values = np.arange(256.0)[None]
        if stretch:
            values = np.rint(np.clip((values - 16) * 255 / 219, 0, 255))
        self._line = None
        if normalization is not None:
            mean, std = np.broadcast_arrays(
                np.array(normalization.mean), np.array(normalization.std)
            )
            slope, offset = np.array([1 / 255 / std, -mean / std], np.float32)[..., None]
            values = values.astype(np.float32) * slope + offset
            if not stretch and np.dtype(dtype) == np.float32 and (values == values[0]).all():
                self._line = slope[0, 0], offset[0, 0]
        self._table = (values[:1] if (values == values[0]).all() else values).astype(dtype)

    def apply(self, frames: np.ndarray, out: np.ndarray) -> None:
        if self._line:  # The same bits as the table holds, in half the time.
            out[:] = frames
            out *= self._line[0]
            out += self._line[1]
        elif len(self._table) == 1:
            np.take(self._table[0], frames, out=out, mode="wrap")
        else:
            for channel, row in enumerate(self._table):
                np.take(row, frames[..., channel], out=out[..., channel], mode="wrap")


@lru_cache(16)
def curve_for(normalization: Normalization | None, stretch: bool, dtype: str) -> Curve | None:
    """None where bytes pass unchanged."""
    return Curve(normalization, stretch, dtype) if normalization is not None or stretch else None
