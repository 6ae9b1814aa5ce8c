"""Seconds as counts of samples, rounded as Lhotse rounds them, and the range that a read covers."""

import math
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from python_ops.errors import BadData

_ENDLESS = 2**62
"""More samples than any file has."""


def sample_count(seconds: float, rate: int) -> int:
    """A half rounds up, also where floating-point error has left it just below."""
    return math.floor(round(seconds * rate, 8) + 0.5)


class Grid(NamedTuple):
    """The frames that token channels are laid out on."""

    frame_length: float
    rate: int

    @property
    def hop(self) -> int:
        return round(self.frame_length * self.rate)

    def frames(self, seconds: float) -> int:
        return (sample_count(seconds, self.rate) + self.hop // 2) // self.hop


@cache
def exact_frames(seconds: float, frame_length: float) -> Fraction:
    """By their decimal digits, so that 0.24 s are 3 frames of 0.08 s and not just under."""
    return Fraction(str(seconds)) / Fraction(str(frame_length))


class AudioRequest(NamedTuple):
    """The time range to read of an audio file."""

    offset: float
    seconds: float | None
    """None for all that follows."""
    max_bytes: int
    declared_seconds: float | None = None
    """The length of the whole file, according to its metadata."""

    def span(self, rate: int) -> tuple[int, int]:
        """The first sample, and the one after the last, even if the file ends sooner."""
        start = sample_count(self.offset, rate)
        seconds = self.seconds
        return start, _ENDLESS if seconds is None else start + sample_count(seconds, rate)

    def bounds(self, rate: int, channels: int, available: int) -> tuple[int, int]:
        """The first sample and the count, within the `available` samples of a file."""
        start, stop = self.span(rate)
        start, stop = min(start, available), min(stop, available)
        check_size((stop - start) * channels, self.max_bytes)
        return start, stop - start

    @property
    def reaches_declared_end(self) -> bool:
        declared = self.declared_seconds
        return declared is not None and self.offset + (self.seconds or 0) > declared - 0.01


class Decoded(NamedTuple):
    """What was read for an `AudioRequest`."""

    samples: np.ndarray
    """(time, channels), int16 or float32."""
    rate: int
    file_seconds: float | None
    """None where finding it would take decoding the rest of the file."""


def check_size(samples: int, max_bytes: int) -> None:
    if 4 * samples > max_bytes:
        raise BadData(f"would decode to {4 * samples} bytes, but max_sample_bytes is {max_bytes}")
