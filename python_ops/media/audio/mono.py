"""Decoded audio as one float32 channel of an exact length."""

from typing import Any

import av
import numpy as np
import soxr
from av.audio.plane import AudioPlane

from python_ops.errors import BadData

TOLERANCE_SECONDS = 0.5
_MOST_UNCONVERTED = 2**16
_SAMPLE_TYPES = {
    name: np.dtype(code)
    for name, code in zip(("u8", "s16", "s32", "s64", "flt", "dbl"), "Bhiqfd", strict=True)
}


def planar(frame: av.AudioFrame) -> np.ndarray:
    """(channels, time) float32. PyAV's resampler would start threads that a fork cannot survive."""
    name, count, channels = frame.format.name, frame.samples, frame.layout.nb_channels
    dtype = _SAMPLE_TYPES[name.removesuffix("p")]
    plane: Any = AudioPlane  # Its stubs do not say that it is a buffer.
    if channels == 1 or not name.endswith("p"):
        samples = np.frombuffer(plane(frame, 0), dtype, count * channels)
        samples = samples.reshape(count, channels).T
    else:
        samples = np.empty((channels, count), dtype)
        for channel in range(channels):
            samples[channel] = np.frombuffer(plane(frame, channel), dtype, count)
    if dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    scaled = samples.astype(np.float32) / np.float32(2 ** (8 * dtype.itemsize - 1))
    return scaled - 1 if dtype.kind == "u" else scaled


class Gatherer:
    """Joins frames into (channels, time) float32. Converting each would cost more than decoding."""

    def __init__(self) -> None:
        self._fifo, self._parts = av.AudioFifo(), list[np.ndarray]()

    def add(self, frames: list[av.AudioFrame]) -> None:
        for frame in frames:
            frame.pts = None
            try:
                self._fifo.write(frame)
            except ValueError:  # Its sample format is another, as where 24 bits follow 16.
                self._convert()
                self._fifo = av.AudioFifo()
                self._fifo.write(frame)
        if self._fifo.samples > _MOST_UNCONVERTED:
            self._convert()

    def take(self, channels: int) -> np.ndarray:
        self._convert()
        parts, self._parts = self._parts or [np.empty((channels, 0), np.float32)], []
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _convert(self) -> None:
        if frame := self._fifo.read():
            self._parts.append(planar(frame))


def to_float(samples: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """The mean of the channels of (time, channels) samples."""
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
    """Refuse `count` samples that are too few to stand for `out_count`."""
    if count / rate < out_count / out_rate - TOLERANCE_SECONDS - 1 / rate or (
        out_count > out_rate / rate and not count
    ):
        raise BadData(
            f"holds {count / rate:g} s of the {out_count / out_rate:g} s declared: "
            "it is cut off, or the duration is wrong"
        )


def render(samples: np.ndarray, rate: int, out: np.ndarray, out_rate: int) -> None:
    """(time, channels) samples into `out`, which may be a little longer or shorter."""
    if rate == out_rate:
        count = min(len(samples), len(out))
        to_float(samples[:count], out[:count])
        out[count:] = 0
    else:
        fit(resample(to_float(samples), rate, out_rate), out)


def limit(audio: np.ndarray) -> None:
    """Scale into [-1, 1]. Clipping would distort, and change the signal-to-noise ratio."""
    peak = max(audio.max(initial=0), -audio.min(initial=0))
    if peak > 1:
        audio /= peak


def power(audio: np.ndarray) -> float:
    # Not np.dot: BLAS splits long sums over threads, and the result depends on how many.
    return float(np.einsum("i,i->", audio, audio)) / max(1, len(audio))
