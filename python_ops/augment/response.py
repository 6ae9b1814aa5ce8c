"""The impulse response of a room or a microphone."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import fft

from python_ops.augment.bank import Bank
from python_ops.augment.loudness import gated_power
from python_ops.errors import BadData, blame
from python_ops.media.audio.mono import power
from python_ops.plan.randomness import KeyedRandom

_MOST_RMS_GAIN = 10.0


@dataclass(frozen=True)
class Response:
    name: str
    files: list[str]
    probability: float
    match_loudness: bool

    def apply(self, audio: np.ndarray, rate: int, rng: KeyedRandom, bank: Bank) -> None:
        path = rng.pick(f"{self.name} file", self.files)
        # The mean of an array's microphones would be a comb filter that none of them has.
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
        gain = min(_MOST_RMS_GAIN, math.sqrt(power(audio) / (power(wet) or 1)))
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
            piece = audio[start : start + step]
            block[: len(piece)] = piece
        product = fft.rfft(blocks, overwrite_x=True)
        product *= spectrum
        for block, start in zip(fft.irfft(product, size, overwrite_x=True), starts, strict=True):
            out[start : start + size] += block
    return out
