"""Seconds as samples and frames, rounded as Lhotse rounds them."""

import math
from fractions import Fraction
from functools import cache
from typing import NamedTuple


def sample_count(seconds: float, rate: int) -> int:
    """Half rounds up, once floating-point dust is gone."""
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
