"""Background noise, and a room's or a microphone's impulse response: the stages that use SciPy."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import fft, signal

from python_ops.augment.bank import Bank
from python_ops.errors import BadData, blame
from python_ops.plan.randomness import KeyedRandom

_LOW_PASS_HZ = 1000
_MAX_RMS_GAIN = 10.0
_ABSOLUTE_GATE = 10 ** ((-70 + 0.691) / 10)  # -70 LKFS, as a power


@dataclass(frozen=True)
class Noise:
    """Adds one to three of the files, at a random signal-to-noise ratio."""

    files: list[str]
    probability: float
    snr_db: tuple[float, float]
    measure_seconds: float
    """The ratio is measured over this much of the start; 0 for all of the audio."""
    resample: bool
    low_pass_probability: float
    scale_probability: float
    scale_db: tuple[float, float]

    def apply(self, audio: np.ndarray, rate: int, rng: KeyedRandom, bank: Bank) -> None:
        if rng.coin("scale speech", self.scale_probability):
            audio *= np.float32(10 ** (-rng.uniform("speech level", *self.scale_db) / 20))
        paths = [rng.pick(f"noise {n}", self.files) for n in range(1 + rng.up_to("noises", 2))]
        sounds = [bank.get(path, rate if self.resample else None) for path in paths]
        noise = _fill_with(sounds, len(audio), rng)
        if rng.coin("low pass", self.low_pass_probability) and rate > 2 * _LOW_PASS_HZ:
            noise = signal.sosfilt(_low_pass(rate), noise).astype(np.float32)
        stop = round(self.measure_seconds * rate) or len(audio)
        # A silent opening says nothing of the level, so the whole is measured in its place.
        speech, background = (_power(x[:stop]) or _power(x) for x in (audio, noise))
        if background:
            ratio = 10 ** (rng.uniform("snr", *self.snr_db) / 10)
            noise *= np.float32(math.sqrt(speech / background / ratio))
            audio += noise


def _fill_with(sounds: list[np.ndarray], length: int, rng: KeyedRandom) -> np.ndarray:
    """The sounds end to end, cropped at a random place or repeated."""
    total, out = sum(map(len, sounds)), np.empty(length, np.float32)
    skip, done = rng.up_to("noise start", max(0, total - length)), 0
    for sound in sounds:
        chunk = sound[skip:][: length - done]
        out[done : done + len(chunk)] = chunk
        skip, done = max(0, skip - len(sound)), done + len(chunk)
    while done < length:
        count = min(done, length - done)
        out[done : done + count] = out[:count]
        done += count
    return out


@cache
def _low_pass(rate: int) -> np.ndarray:
    return signal.butter(5, _LOW_PASS_HZ, fs=rate, output="sos")


@dataclass(frozen=True)
class ImpulseResponse:
    """Convolves with one of the files, keeping the timing and the level."""

    name: str
    files: list[str]
    probability: float
    match_loudness: bool

    def apply(self, audio: np.ndarray, rate: int, rng: KeyedRandom, bank: Bank) -> None:
        path = rng.pick(f"{self.name} file", self.files)
        # Averaging the channels of a microphone array would make a comb filter, so take one.
        response = bank.get(path, rate, first_channel=True)
        with blame(path):
            _reverberate(audio, response, rate, self.match_loudness)


def _reverberate(audio: np.ndarray, response: np.ndarray, rate: int, match_loudness: bool) -> None:
    delay = int(np.abs(response).argmax())
    if not response[delay]:
        raise BadData("is silent, so it cannot be an impulse response")
    wet = _convolve(audio, response / abs(response[delay]))[delay : delay + len(audio)]
    levels = [gated_power(x, rate) for x in (audio, wet)] if match_loudness else []
    if levels and levels[0] and levels[1]:
        gain = math.sqrt(levels[0] / levels[1])
    else:
        gain = min(_MAX_RMS_GAIN, math.sqrt(_power(audio) / (_power(wet) or 1)))
    np.multiply(wet, np.float32(gain), out=audio)


def _convolve(audio: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Overlap-add, a few blocks at a time: pocketfft vectorises across blocks, and they stay in
    cache. That is about twice as fast as `scipy.signal.oaconvolve`."""
    size = max(4096, 1 << (3 * len(response)).bit_length())
    step = size - len(response) + 1
    spectrum = fft.rfft(response, size)
    out = np.zeros(len(audio) + size + step, np.float32)
    for first in range(0, len(audio), 4 * step):
        starts = range(first, min(len(audio), first + 4 * step), step)
        blocks = np.zeros((len(starts), size), np.float32)
        for block, start in zip(blocks, starts, strict=True):
            chunk = audio[start : start + step]
            block[: len(chunk)] = chunk
        product = fft.rfft(blocks, overwrite_x=True)
        product *= spectrum
        for block, start in zip(fft.irfft(product, size, overwrite_x=True), starts, strict=True):
            out[start : start + size] += block
    return out


def _power(audio: np.ndarray) -> float:
    # Not np.dot: BLAS splits long sums over threads, and the result depends on how many.
    return float(np.einsum("i,i->", audio, audio)) / max(1, len(audio))


def gated_power(audio: np.ndarray, rate: int) -> float | None:
    """Gated loudness after ITU-R BS.1770, as a power: LKFS = 10 log10 of it - 0.691.

    None if the audio is too short or silent.
    """
    step = round(rate / 10)
    steps = len(audio) // step
    if steps < 4 or rate < 4000:
        return None
    # Weighting the spectrum of each 0.1 s is three times as fast as the standard's filter, and for
    # speech within 0.05 dB of it.
    spectra = fft.rfft(audio[: steps * step].reshape(steps, step)).view(np.float32)
    spectra *= spectra
    tenths = np.einsum("ij,j->i", spectra, _weights(rate, step)).astype(np.float64)
    blocks = np.convolve(tenths, np.full(4, 0.25), "valid")
    blocks = blocks[blocks > _ABSOLUTE_GATE]
    return float(blocks[blocks > blocks.mean() / 10].mean()) if len(blocks) else None


@cache
def _weights(rate: int, step: int) -> np.ndarray:
    """From the squares of a spectrum's real and imaginary parts to K-weighted power."""
    gains = np.abs(signal.sosfreqz(_k_weighting(rate), fft.rfftfreq(step, 1 / rate), fs=rate)[1])
    return np.repeat(2 * (gains / step) ** 2, 2).astype(np.float32)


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
    return np.array([np.divide(shelf, below[0]), [1, -2, 1, *(low / low[0])]])
