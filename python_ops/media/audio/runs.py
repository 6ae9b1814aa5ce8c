"""Audio with timestamps, as runs: samples that follow each other with no gap.

Timestamps are often rounded, so they only say where a run begins. Within it, samples are counted.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from python_ops.media.audio.mono import resample
from python_ops.media.audio.timing import check_size, sample_count

MARGIN_SECONDS = 0.05
"""The resampler looks this far to either side of a sample, at the allowed."""
SLIP_SECONDS = 0.7
"""MPEG streams have a timestamp at least this often, so a wrong one is corrected by then."""
_DRIFT_SECONDS = 0.001
"""How far timestamps may wander from the count of samples within a run, beyond their rounding."""


class Run(NamedTuple):
    start: float
    """In seconds."""
    rate: int
    samples: np.ndarray
    """(time,) float32."""

    @property
    def end(self) -> float:
        return self.start + len(self.samples) / self.rate

    def within(self, begin: float, end: float) -> "Run":
        """The samples from `begin` to `end`, which may be infinite."""
        first, stop = (
            sample_count(min(max(time, self.start), self.end) - self.start, self.rate)
            for time in (begin, end)
        )
        return Run(self.start + first / self.rate, self.rate, self.samples[first:stop])


class Excerpt(NamedTuple):
    """What was read of a track or a file, and that audio's own bounds in seconds."""

    runs: list[Run]
    begin: float
    end: float | None
    """None if the audio goes on past the range that was asked for."""


class TimestampPrecision(NamedTuple):
    """How exact a track's timestamps are."""

    tick: float
    """The seconds that they are rounded to."""
    first_frame_end: float
    """In seconds. Later frames start whole blocks after it."""
    block: int
    """All frames are a multiple of this many samples long. 0 if the codec does not say."""


def join_frames(frames: Sequence[Run], precision: TimestampPrecision) -> list[Run]:
    """Decoded frames, each at its timestamp, as runs. A gap or a change of rate ends a run."""
    runs = []
    for rate, group in itertools.groupby(frames, lambda frame: frame.rate):
        alike = list(group)
        lengths = np.array([len(frame.samples) for frame in alike])
        before = (lengths.cumsum() - lengths) / rate
        # Each frame's timestamp implies a start for the first frame. These agree, until a gap.
        starts = np.array([frame.start for frame in alike]) - before
        _remove_slips(starts, before, precision.tick)
        for first, stop in itertools.pairwise(_jumps(starts, precision.tick)):
            start = (starts[first:stop].min() + starts[first:stop].max()) / 2 + before[first]
            start = _unrounded(float(start), lengths[first:stop].tolist(), rate, precision)
            runs.append(Run(start, rate, np.concatenate([f.samples for f in alike[first:stop]])))
    return runs


def _remove_slips(starts: np.ndarray, times: np.ndarray, tick: float) -> None:
    """Remove each jump in `starts` that is soon reversed. MPEG timestamps belong to blocks of
    bytes, so all the frames of a block may be timed one frame off."""
    jumps = _jumps(starts, tick)[1:-1]
    for first, stop in itertools.pairwise(jumps):
        is_back = abs(starts[stop] - starts[first - 1]) <= _DRIFT_SECONDS
        if is_back and times[stop] - times[first] <= SLIP_SECONDS:
            starts[first:stop] = starts[stop]


def _jumps(starts: np.ndarray, tick: float) -> list[int]:
    """The indices at which `starts` jumps, with 0 before them and its length after."""
    # A live recorder stamps each packet as it arrives, some milliseconds early or late.
    jitter = np.quantile(np.abs(np.diff(starts)), 0.75) if len(starts) > 8 else 0.0
    allowed = max(_DRIFT_SECONDS + tick, 4 * jitter if jitter > 1.01 * tick else 0.0)
    jumps, low, high = [0], math.inf, -math.inf
    for index, start in enumerate(starts.tolist()):
        low, high = min(low, start), max(high, start)
        if high - low > allowed:
            jumps.append(index)
            low = high = start
    return [*jumps, len(starts)]


def _unrounded(start: float, lengths: list[int], rate: int, precision: TimestampPrecision) -> float:
    """A run's start to the sample, as counting from the start of the track would give it.

    Unless there was a gap, whole frames lie between the track's first frame and this run's. So a
    timestamp of 2.020 s, with frames of 1024 samples at 44.1 kHz, stands for 87 frames: 2.02014 s.
    """
    # The first and last frames of a track may be trimmed.
    block = math.gcd(precision.block, *lengths[1:-1]) / rate
    if not block:
        return start
    error = math.remainder(start + lengths[0] / rate - precision.first_frame_end, block)
    return start - error if abs(error) <= 0.6 * precision.tick else start


def render_runs(
    runs: Sequence[Run], start: float, out: np.ndarray, rate: int, max_bytes: int
) -> None:
    """Fill `out` with the sound from `start` on, at `rate`. Where no run is, there is silence.

    If the runs reach MARGIN_SECONDS further on both sides, the result equals that slice of the
    whole audio, resampled.
    """
    first = sample_count(start, rate)
    out[:] = 0
    for own_rate in sorted({run.rate for run in runs}):
        # Start the resampler at a moment when both rates have a sample, so that nothing shifts.
        moments = math.gcd(own_rate, rate)  # such moments in a second
        low = math.floor((first / rate - MARGIN_SECONDS) * moments)
        high = math.ceil(((first + len(out)) / rate + MARGIN_SECONDS) * moments)
        own_first, own_count = (n * own_rate // moments for n in (low, high - low))
        check_size(own_count, max_bytes)
        source = np.zeros(own_count, np.float32)
        for run in runs:
            if run.rate == own_rate:
                offset = sample_count(run.start, own_rate) - own_first
                samples = run.samples[max(0, -offset) : max(0, own_count - offset)]
                source[max(0, offset) :][: len(samples)] = samples
        out += resample(source, own_rate, rate)[first - low * rate // moments :][: len(out)]
