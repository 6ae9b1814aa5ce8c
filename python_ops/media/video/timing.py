"""Which frames a row gets. Seconds become frames here and nowhere else."""

import bisect
import math
from collections.abc import Sequence

import msgspec
import numpy as np

from python_ops.errors import BadData

SLACK_SECONDS = 0.001
"""Manifests round their times, so a frame this close to a boundary counts as on it."""
OVERRUN_SECONDS = 0.5
"""How far a row may go past the end of its video."""
OVERHANG_SECONDS = 0.1 + SLACK_SECONDS
"""How far a frame, and with it the sound, may reach out of its row: one frame at 10 fps."""
_ROUNDING = 1e-9
REACH = SLACK_SECONDS + _ROUNDING


class Segment(msgspec.Struct, frozen=True):
    """[offset, offset + duration) in seconds from the first frame shown; None runs to the end."""

    offset: float = 0.0
    duration: float | None = None
    include_end: bool = False

    @property
    def end(self) -> float:
        return math.inf if self.duration is None else self.offset + self.duration

    @property
    def first_by(self) -> float:
        """The first frame is the last one that starts at or before this."""
        return self.offset + REACH

    @property
    def last_before(self) -> float:
        """The last frame is the last one that starts before this."""
        return max(self.end + (REACH if self.include_end else -REACH), self.first_by)


class TimeSpan(msgspec.Struct, frozen=True, array_like=True):
    """The time that a sample's frames stand for."""

    start: float
    """In seconds from the video's first frame shown."""
    seconds: float
    origin: float
    """The `FrameIndex.origin` of the video, in seconds."""

    def within(self, start: float, end: float) -> "TimeSpan":
        """Cut to these times, where it overhangs them by more than `OVERHANG_SECONDS`.

        Less is left, so that at usual rates the sound stays a whole number of frames long.
        """
        first, stop = self.start, self.start + self.seconds
        if first >= start - OVERHANG_SECONDS and stop <= end + OVERHANG_SECONDS:
            return self
        first = first if first >= start - OVERHANG_SECONDS else start
        stop = stop if stop <= end + OVERHANG_SECONDS else end
        return TimeSpan(first, stop - first, self.origin)


def select_frames(times: Sequence[float], stream_end: float | None, segment: Segment) -> range:
    """Indices into `times`, the rising start times of consecutive frames.

    At 25 fps, (0, 1) is frames 0-24 and (1.02, 1) is 25-50. `stream_end` is None where `times`
    stops short of the end of the stream, beyond the segment.
    """
    if stream_end is not None:
        if segment.offset >= stream_end - _ROUNDING:
            raise BadData(
                f"the offset is {segment.offset:g} s, but the video ends at {stream_end:g} s"
            )
        end = segment.offset + (segment.duration or 0)
        if end > stream_end + OVERRUN_SECONDS + _ROUNDING:
            raise BadData(
                f"the row ends at {end:g} s, but the video ends at {stream_end:g} s: "
                "the file is cut off or the duration is wrong"
            )
    return frames_of(times, segment)


def frames_of(times: Sequence[float], segment: Segment) -> range:
    """The same, without asking whether the stream is long enough."""
    first = max(0, bisect.bisect_right(times, segment.first_by) - 1)
    return range(first, max(first + 1, bisect.bisect_left(times, segment.last_before)))


def row_seconds(segment: Segment, last_start: float, last_end: float) -> float:
    """How long a row lasts, given when its last frame is shown. That is its duration, unless the
    video ends first, or `include_end` has added a frame."""
    end = segment.end
    is_added = segment.include_end and last_start >= end - REACH
    return (last_end if is_added or last_end < end - REACH else end) - segment.offset


def on_screen(times: Sequence[float], instants: np.ndarray, segment: Segment) -> list[int]:
    """For each instant, the index into `times` of the row's frame that is shown then."""
    row = frames_of(times, segment)
    found = np.searchsorted(times, instants + REACH, "right") - 1
    return found.clip(row.start, row.stop - 1).tolist()
