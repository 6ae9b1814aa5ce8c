"""What is asked of an audio file, and what comes back."""

from typing import NamedTuple

import numpy as np

from python_ops.errors import BadData
from python_ops.media.audio.timing import sample_count

ENDLESS = 2**62
"""More samples than any file has."""


class Decoded(NamedTuple):
    samples: np.ndarray
    """(time, channels), int16 or float32."""
    rate: int
    file_seconds: float | None
    """None where finding it would take decoding the rest of the file."""


class Stretch(NamedTuple):
    offset: float
    seconds: float | None
    """None for all that follows."""
    max_bytes: int
    declared_seconds: float | None = None
    """The length of the whole file, according to the manifest."""

    def span(self, rate: int) -> tuple[int, int]:
        """The first sample, and the one after the last, however long the file is."""
        start = sample_count(self.offset, rate)
        return start, ENDLESS if self.seconds is None else start + sample_count(self.seconds, rate)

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


def check_size(samples: int, max_bytes: int) -> None:
    if 4 * samples > max_bytes:
        raise BadData(f"would decode to {4 * samples} bytes, but max_sample_bytes is {max_bytes}")
