"""From a file and a row to the clips that hold the frames wanted of it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from python_ops.media.video.clip import Clip, StreamInfo
from python_ops.media.video.container import declared_seconds, has_one_index, open_video
from python_ops.media.video.demux import open_index
from python_ops.media.video.frame_index import FrameIndex
from python_ops.media.video.gops import cut_clips
from python_ops.media.video.timing import (
    OVERHANG_SECONDS,
    REACH,
    Segment,
    TimeSpan,
    frames_of,
    select_frames,
)
from python_ops.plan.randomness import KeyedRandom
from python_ops.storage.extents import Extent
from python_ops.video.sampling import Sampling, on_screen, row_seconds

LONG_SECONDS = 60.0
"""A sampled row that is longer is read in pieces of at most this length, with a seek for each."""
_SEEK_SECONDS = 10.0  # Reading on through a shorter gap is cheaper.
_PROBED = 6

Extend = Callable[[Extent, FrameIndex], FrameIndex]
"""Gives an index a later end, where the video lasts longer than its frames do."""


class Selection(NamedTuple):
    info: StreamInfo
    count: int  # type: ignore[assignment]
    span: TimeSpan
    clips: Callable[[], Iterator[Clip]]
    """Each clip's file is open until the next clip is taken."""


def sample_row(
    times: list[float],
    whole: TimeSpan,
    segment: Segment,
    sampling: Sampling,
    rng: KeyedRandom | None,
) -> tuple[list[int], TimeSpan]:
    """Indices into `times`, the starts of all of a row's frames, and the time that those span."""
    seconds = row_seconds(segment, times[-1], whole.start + whole.seconds)
    instants = sampling.instants(segment.offset, seconds, rng)
    picked = on_screen(times, instants, segment)
    return picked, _spanned(whole, sampling, times[picked[0]], instants)


def probed(count: int) -> list[int]:
    """Which of a sample's frames DALI's are checked by: a few, from the first to the last."""
    return sorted({round(n * (count - 1) / (_PROBED - 1)) for n in range(_PROBED)})


def _moved(line: FrameIndex, chosen: list[int], by: int | None) -> list[int]:
    return [min(max(n + by, 0), len(line.times) - 1) for n in chosen] if by else chosen


def _spanned(whole: TimeSpan, sampling: Sampling, first: float, instants: np.ndarray) -> TimeSpan:
    """With `fps` each frame stands for 1 / fps seconds, and else for its share of the row. `first`
    is when the first frame came on screen, which may be long before it was sampled."""
    if not sampling.fps:
        return whole
    start = first if first >= instants[0] - OVERHANG_SECONDS else float(instants[0])
    span = TimeSpan(start, len(instants) / sampling.fps, whole.origin)
    return span.within(start, whole.start + whole.seconds)


@dataclass
class Selector:
    extent: Extent
    segment: Segment
    max_bytes: int
    seekable: Callable[[Extent], bool]
    reorder_by_decoding: bool
    """This and the one before are `open_index`'s."""
    probe: int | None = None
    """As in `Route`."""
    extend: Extend | None = None

    @contextmanager
    def all_frames(self) -> Iterator["Row"]:
        with self.timeline(self.segment) as line:
            yield Row(line, self.segment, self.probe)

    def long_end(self) -> float | None:
        """About where the row ends, if it is long and its file allows seeking."""
        offset, duration = self.segment.offset, self.segment.duration
        if duration is not None and duration <= LONG_SECONDS:
            return None
        with open_video(self.extent) as (container, stream):
            end = offset + duration if duration else declared_seconds(container, stream) or 0
            indexed = has_one_index(self.extent, container, stream)
            # A program stream or a raw one may have to be read from its start for each piece.
            stamped = container.format.name != "mpeg" and stream.start_time is not None
        is_long = end - offset > LONG_SECONDS and stamped
        return end if is_long and (indexed or self.seekable(self.extent)) else None

    def in_pieces(self, end: float, sampling: Sampling, rng: KeyedRandom | None) -> Selection:
        """Memory and time then follow the frames that are wanted, and not the row's length."""
        segment = self.segment
        tail = Segment(end - 1, None if segment.duration is None else 1 + 2 * REACH, True)
        with self.timeline(tail) as line:
            last = select_frames(line.times, line.end if line.complete else None, segment)[-1]
            last_start, last_end = line.times[last], line.end_of(last)
        seconds = row_seconds(segment, last_start, last_end)
        instants = sampling.instants(segment.offset, seconds, rng)
        opening = Segment(float(instants[0]) if sampling.fps else segment.offset, 0)
        with self.timeline(opening) as line:
            start = min(line.times[frames_of(line.times, opening).start], last_start)
            whole = TimeSpan(start, last_end - start, line.origin_seconds)

        span = _spanned(whole, sampling, start, instants)
        if self.probe is not None:
            instants = instants[probed(len(instants))]

        def clips() -> Iterator[Clip]:
            for piece in _pieces(instants):
                stretch = Segment(min(piece[0], last_start), piece[-1] - piece[0] + 3 * REACH)
                with self.timeline(stretch) as line:
                    chosen = on_screen(line.times, piece, segment)
                    yield from cut_clips(line, _moved(line, chosen, self.probe))

        return Selection(line.info, len(instants), span, clips)

    @contextmanager
    def timeline(self, stretch: Segment) -> Iterator[FrameIndex]:
        with open_index(
            self.extent, stretch, self.max_bytes, self.seekable, self.reorder_by_decoding
        ) as line:
            may_last = self.segment.end > line.end + REACH
            yield self.extend(self.extent, line) if self.extend and may_last else line


class Row:
    """All of a row's frames, in a file that is open."""

    def __init__(self, line: FrameIndex, segment: Segment, probe: int | None = None) -> None:
        self.line, self._segment, self._probe = line, segment, probe
        self.frames = select_frames(line.times, line.end if line.complete else None, segment)
        self.times = line.times[self.frames.start : self.frames.stop]
        seconds = line.end_of(self.frames[-1]) - self.times[0]
        self.span = TimeSpan(self.times[0], seconds, line.origin_seconds)

    def select(self, sampling: Sampling | None, rng: KeyedRandom | None) -> Selection:
        line, chosen, span = self.line, list(self.frames), self.span
        if sampling:
            picked, span = sample_row(self.times, span, self._segment, sampling, rng)
            chosen = [self.frames[index] for index in picked]
        if self._probe is not None:
            chosen = _moved(line, [chosen[n] for n in probed(len(chosen))], self._probe)
        clips = cut_clips(line, chosen)
        return Selection(line.info, len(chosen), span, clips.__iter__)


def _pieces(instants: np.ndarray) -> Iterator[np.ndarray]:
    apart = np.diff(instants) > _SEEK_SECONDS
    apart |= np.diff((instants - instants[0]) // LONG_SECONDS) > 0
    cuts = [0, *(np.flatnonzero(apart) + 1).tolist(), len(instants)]
    return (instants[start:stop] for start, stop in itertools.pairwise(cuts))
