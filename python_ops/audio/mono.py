"""Decoded audio as one float32 channel of an exact length."""

import av
import numpy as np
import soxr

from python_ops.errors import BadData

TOLERANCE_SECONDS = 0.5


def planar(frame: av.AudioFrame) -> np.ndarray:
    """(channels, time) float32. PyAV's resampler would start threads that a fork cannot survive."""
    if frame.format.name.startswith("s64"):
        raise BadData("has 64-bit integer samples")
    samples = frame.to_ndarray()
    if not frame.format.is_planar:
        samples = samples.reshape(frame.samples, -1).T
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    scaled = samples.astype(np.float32) / np.float32(2 ** (frame.format.bits - 1))
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def to_float(samples: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """The mean of the channels of (time, channels) samples."""
    scale = np.float32((1 / 32768 if samples.dtype == np.int16 else 1) / samples.shape[1])
    out = np.empty(len(samples), np.float32) if out is None else out
    if samples.shape[1] == 1:
        np.multiply(samples[:, 0], scale, out=out, dtype=np.float32)
    else:
        np.add(samples[:, 0], samples[:, 1], out=out, dtype=np.float32)
        for column in samples.T[2:]:
            out += column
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


def render(samples: np.ndarray, rate: int, out: np.ndarray, out_rate: int) -> None:
    """(time, channels) samples into `out`, which may be a little longer or shorter."""
    if len(samples) / rate < len(out) / out_rate - TOLERANCE_SECONDS - 1 / rate or (
        len(out) > out_rate / rate and not len(samples)
    ):
        raise BadData(
            f"holds {len(samples) / rate:g} s of the {len(out) / out_rate:g} s declared: "
            "it is cut off, or the duration is wrong"
        )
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
