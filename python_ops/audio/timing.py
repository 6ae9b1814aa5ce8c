"""Seconds as samples and frames, rounded as Lhotse rounds them."""

import math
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
