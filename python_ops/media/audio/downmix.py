"""Surround sound as one channel, in the proportions of `ffmpeg -ac 1`.

Speech lies in the centre, which a plain mean of six channels would drown in effects and rumble.
PyAV's resampler could do this, but it starts threads that a fork cannot survive.
"""

import math
import struct

import av
import numpy as np

_HALF_POWER = math.sqrt(0.5)
_FRONT = "FL", "FR", "FLC", "FRC", "TFL", "TFR"
_SURROUND = "BL", "BR", "BC", "SL", "SR"
_LEVELS = struct.Struct("i5d")
"""FFmpeg's downmix info: the kind that is preferred; the centre's level and the surround's, each
for plain stereo and for Dolby Surround; and the level of the low-frequency effects."""
_DOLBY_SURROUND = 2


def channel_weights(layout: av.AudioLayout, frame: av.AudioFrame | None = None) -> np.ndarray:
    """They add up to 1, so nothing clips. A `frame` of AC-3 or DTS may set its own levels."""
    centre, surround, effects = _HALF_POWER, _HALF_POWER, 0.0
    if frame and (info := frame.side_data.get("DOWNMIX_INFO")):
        kind, *levels, effects = _LEVELS.unpack_from(bytes(info))
        centre, surround = levels[kind == _DOLBY_SURROUND :: 2]
    known = dict.fromkeys(_FRONT, _HALF_POWER) | dict.fromkeys(_SURROUND, surround * _HALF_POWER)
    known |= {"FC": centre / _HALF_POWER, "LFE": effects}
    weights = np.array([known.get(name, 0) for name in _speakers(layout)], np.float32)
    if not weights.any():  # such as ambisonics
        weights[:] = 1
    return weights / weights.sum()


def mix(samples: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """From (time, channels) samples to (time, 1) float32."""
    scale = np.float32(1 / 32768 if samples.dtype == np.int16 else 1)
    return np.einsum("tc,c->t", samples, weights * scale)[:, None]


def _speakers(layout: av.AudioLayout) -> list[str]:
    """Where a file only counts its channels, they are taken to be the usual ones."""
    names = [channel.name for channel in layout.channels]
    if set(names) == {"NONE"} and len(names) <= 8:
        return [channel.name for channel in av.AudioLayout(f"{len(names)}c").channels]
    return names
