"""Decoded audio as one float32 channel, at a given rate and of an exact length."""

import math
import struct

import av
import numpy as np
import soxr

from python_ops.errors import BadData

TOLERANCE_SECONDS = 0.5
"""Audio may be this much shorter or longer than it should be. It is then padded or cut."""
_HALF_POWER = math.sqrt(0.5)
_FRONT = "FL", "FR", "FLC", "FRC", "TFL", "TFR"
_SURROUND = "BL", "BR", "BC", "SL", "SR"
_DOWNMIX_INFO = struct.Struct("i5d")
"""FFmpeg's downmix info: the kind that is preferred; the centre's level and the surround's, each
for plain stereo and for Dolby Surround; and the level of the low-frequency effects."""
_DOLBY_SURROUND = 2


def channel_weights(layout: av.AudioLayout, frame: av.AudioFrame | None = None) -> np.ndarray:
    """Each channel's share of a mono mix, as in `ffmpeg -ac 1`. They add up to 1, so nothing clips.

    Speech lies in the centre, which a plain mean of six channels would drown in effects and rumble.
    A `frame` of AC-3 or DTS may set its own levels.
    """
    centre, surround, effects = _HALF_POWER, _HALF_POWER, 0.0
    if frame and (info := frame.side_data.get("DOWNMIX_INFO")):
        kind, *levels, effects = _DOWNMIX_INFO.unpack_from(bytes(info))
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
    """The channels' names. A file that names none gets the usual layout for their number."""
    names = [channel.name for channel in layout.channels]
    if set(names) == {"NONE"} and len(names) <= 8:
        return [channel.name for channel in av.AudioLayout(f"{len(names)}c").channels]
    return names


def one_channel(samples: np.ndarray, channel: int | None) -> np.ndarray:
    """Of (time, channels) samples, as (time, 1). With None they stay as they are."""
    if channel is not None and channel >= samples.shape[1]:
        raise BadData(f"has {samples.shape[1]} channels, but channel={channel} is wanted")
    return samples if channel is None else samples[:, channel : channel + 1]


def to_float(samples: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """The mean of the channels: (time, channels) int16 or float32 to (time,) float32."""
    scale = np.float32((1 / 32768 if samples.dtype == np.int16 else 1) / samples.shape[1])
    out = np.empty(len(samples), np.float32) if out is None else out
    if samples.shape[1] == 1:
        out[:] = samples[:, 0]  # Quicker than a multiplication that also converts.
    else:
        np.add(samples[:, 0], samples[:, 1], out=out, dtype=np.float32)
        for column in samples.T[2:]:
            out += column
    if scale != 1:
        out *= scale
    if samples.dtype != np.int16 and not np.isfinite(out).all():
        raise BadData("holds samples that are NaN or infinite")
    return out


def resample(audio: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """With soxr, because DALI's resampler aliases when it lowers the rate."""
    return audio if rate == new_rate else soxr.resample(audio, rate, new_rate)


def fit(audio: np.ndarray, out: np.ndarray) -> None:
    """Copy, cutting or padding with silence."""
    count = min(len(audio), len(out))
    out[:count], out[count:] = audio[:count], 0


def check_length(count: int, rate: int, out_count: int, out_rate: int) -> None:
    """Refuse `count` samples at `rate` if they fall well short of `out_count` at `out_rate`."""
    if count / rate < out_count / out_rate - TOLERANCE_SECONDS - 1 / rate or (
        out_count > out_rate / rate and not count
    ):
        raise BadData(
            f"holds {count / rate:g} s of the {out_count / out_rate:g} s declared: "
            "it is cut off, or the duration is wrong"
        )


def render(samples: np.ndarray, rate: int, out: np.ndarray, out_rate: int) -> None:
    """Mix and resample (time, channels) samples into `out`, cutting or padding them to fit."""
    if rate == out_rate:
        count = min(len(samples), len(out))
        to_float(samples[:count], out[:count])
        out[count:] = 0
    else:
        fit(resample(to_float(samples), rate, out_rate), out)
