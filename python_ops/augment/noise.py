"""Background noise at a drawn signal-to-noise ratio."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import signal

from python_ops.augment.bank import Bank
from python_ops.media.audio.mono import power
from python_ops.plan.randomness import KeyedRandom

_LOW_PASS_HZ = 1000


@dataclass(frozen=True)
class Noise:
    files: list[str]
    probability: float
    snr_db: tuple[float, float]
    measure_seconds: float
    """The ratio holds over this much of the start; 0 for all."""
    resample: bool
    low_pass_probability: float
    scale_probability: float
    scale_db: tuple[float, float]

    def apply(self, audio: np.ndarray, rate: int, rng: KeyedRandom, bank: Bank) -> None:
        if rng.coin("scale speech", self.scale_probability):
            audio *= np.float32(10 ** (-rng.uniform("speech level", *self.scale_db) / 20))
        paths = [rng.pick(f"noise {n}", self.files) for n in range(1 + rng.up_to("noises", 2))]
        sounds = [bank.get(path, rate if self.resample else None) for path in paths]
        noise = _cover(sounds, len(audio), rng)
        if rng.coin("low pass", self.low_pass_probability) and rate > 2 * _LOW_PASS_HZ:
            noise = signal.sosfilt(_low_pass(rate), noise).astype(np.float32)
        stop = round(self.measure_seconds * rate) or len(audio)
        # A silent opening says nothing of the level, so the whole is measured in its place.
        speech, background = (power(x[:stop]) or power(x) for x in (audio, noise))
        if background:
            ratio = 10 ** (rng.uniform("snr", *self.snr_db) / 10)
            noise *= np.float32(math.sqrt(speech / background / ratio))
            audio += noise


def _cover(sounds: list[np.ndarray], length: int, rng: KeyedRandom) -> np.ndarray:
    """The sounds end to end, cropped at a random place or repeated."""
    total, out = sum(map(len, sounds)), np.empty(length, np.float32)
    skip, done = rng.up_to("noise start", max(0, total - length)), 0
    for sound in sounds:
        piece = sound[skip:][: length - done]
        out[done : done + len(piece)] = piece
        skip, done = max(0, skip - len(sound)), done + len(piece)
    while done < length:
        count = min(done, length - done)
        out[done : done + count] = out[:count]
        done += count
    return out


@cache
def _low_pass(rate: int) -> np.ndarray:
    return signal.butter(5, _LOW_PASS_HZ, fs=rate, output="sos")
