"""From a file and a row to the clips that hold the frames wanted of it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from python_ops.media.video.clip import Clip, StreamInfo
from python_ops.media.video.container import open_video
from python_ops.media.video.demux import open_index
from python_ops.media.video.frame_index import FrameIndex
from python_ops.media.video.gops import cut_clips
from python_ops.media.video.timing import (
    OVERHANG_SECONDS,
    REACH,
    Segment,
    TimeSpan,
    frames_of,
    on_screen,
    row_seconds,
    select_frames,
)
from python_ops.storage.extents import Extent

LONG_SECONDS = 60.0
"""A sampled row that is longer is read in pieces of at most this length, with a seek for each."""
_SEEK_SECONDS = 10.0  # Reading on through a shorter gap is cheaper.
_PROBED = 6

Extend = Callable[[FrameIndex], FrameIndex]
"""Gives an index a later end, where the video lasts longer than its frames do."""


class Sampling(Protocol):
    """Which of a row's frames are wanted. Any `rng` here is only handed on to it."""

    @property
    def fps(self) -> float | None: ...

    def instants(self, offset: float, seconds: float, rng: Any) -> np.ndarray: ...


class Selection(NamedTuple):
    info: StreamInfo
    count: int  # type: ignore[assignment]
    span: TimeSpan
    clips: Callable[[], Iterator[Clip]]
    """Each clip's file is open until the next clip is taken."""
    row: "Row | None" = None
    """All the frames that it was chosen from, unless the row is read in pieces."""


def sample_row(
    times: list[float],
    whole: TimeSpan,
    segment: Segment,
    sampling: Sampling,
    rng: Any,
) -> tuple[list[int], TimeSpan]:
    """Indices into `times`, the starts of all of a row's frames, and the time that those span."""
    seconds = row_seconds(segment, times[-1], whole.start + whole.seconds)
    instants = sampling.instants(segment.offset, seconds, rng)
    picked = on_screen(times, instants, segment)
    return picked, _spanned(whole, sampling, times[picked[0]], instants)


def probed(count: int) -> list[int]:
    """Which of a sample's frames DALI's are checked by: a few, from the first to the last."""
    return sorted({round(n * (count - 1) / (_PROBED - 1)) for n in range(_PROBED)})


def _moved(index: FrameIndex, chosen: list[int], by: int | None) -> list[int]:
    return [min(max(n + by, 0), len(index.times) - 1) for n in chosen] if by else chosen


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
    def select(self, sampling: Sampling | None, rng: Any) -> Iterator[Selection]:
        if sampling and (end := self.long_end()):
            yield self._in_pieces(end, sampling, rng)
            return
        with self.frame_index(self.segment) as index:
            yield Row(index, self.segment, self.probe).select(sampling, rng)

    def long_end(self) -> float | None:
        """About where the row ends, if it is long and its file allows seeking."""
        offset, duration = self.segment.offset, self.segment.duration
        if duration is not None and duration <= LONG_SECONDS:
            return None
        with open_video(self.extent) as stream:
            end = offset + duration if duration else stream.declared_seconds or 0
            indexed = stream.has_one_index()
            # A program stream or a raw one may have to be read from its start for each piece.
            stamped = stream.header.format != "mpeg" and stream.header.start_time is not None
        is_long = end - offset > LONG_SECONDS and stamped
        return end if is_long and (indexed or self.seekable(self.extent)) else None

    def _in_pieces(self, end: float, sampling: Sampling, rng: Any) -> Selection:
        """Memory and time then follow the frames that are wanted, and not the row's length."""
        segment = self.segment
        tail = Segment(end - 1, None if segment.duration is None else 1 + 2 * REACH, True)
        with self.frame_index(tail) as index:
            last = select_frames(index.times, index.end if index.complete else None, segment)[-1]
            last_start, last_end = index.times[last], index.end_of(last)
        seconds = row_seconds(segment, last_start, last_end)
        instants = sampling.instants(segment.offset, seconds, rng)
        opening = Segment(float(instants[0]) if sampling.fps else segment.offset, 0)
        with self.frame_index(opening) as index:
            start = min(index.times[frames_of(index.times, opening).start], last_start)
            whole = TimeSpan(start, last_end - start, index.origin_seconds)

        span = _spanned(whole, sampling, start, instants)
        if self.probe is not None:
            instants = instants[probed(len(instants))]

        def clips() -> Iterator[Clip]:
            for piece in _pieces(instants):
                stretch = Segment(min(piece[0], last_start), piece[-1] - piece[0] + 3 * REACH)
                with self.frame_index(stretch) as index:
                    chosen = on_screen(index.times, piece, segment)
                    yield from cut_clips(index, _moved(index, chosen, self.probe))

        return Selection(index.info, len(instants), span, clips)

    @contextmanager
    def frame_index(self, stretch: Segment) -> Iterator[FrameIndex]:
        with open_index(
            self.extent, stretch, self.max_bytes, self.seekable, self.reorder_by_decoding
        ) as index:
            may_last = self.segment.end > index.end + REACH
            yield self.extend(index) if self.extend and may_last else index


class Row:
    """All of a row's frames, in a file that is open."""

    def __init__(self, index: FrameIndex, segment: Segment, probe: int | None = None) -> None:
        self.index, self._segment, self._probe = index, segment, probe
        self.frames = select_frames(index.times, index.end if index.complete else None, segment)
        self.times = index.times[self.frames.start : self.frames.stop]
        seconds = index.end_of(self.frames[-1]) - self.times[0]
        self.span = TimeSpan(self.times[0], seconds, index.origin_seconds)

    def select(self, sampling: Sampling | None, rng: Any) -> Selection:
        index, span = self.index, self.span
        chosen: Sequence[int] = self.frames
        if sampling:
            picked, span = sample_row(self.times, span, self._segment, sampling, rng)
            chosen = [self.frames[number] for number in picked]
        if self._probe is not None:
            chosen = _moved(index, [chosen[n] for n in probed(len(chosen))], self._probe)
        clips = cut_clips(index, chosen)
        return Selection(index.info, len(chosen), span, clips.__iter__, self)


def _pieces(instants: np.ndarray) -> Iterator[np.ndarray]:
    apart = np.diff(instants) > _SEEK_SECONDS
    apart |= np.diff((instants - instants[0]) // LONG_SECONDS) > 0
    cuts = [0, *(np.flatnonzero(apart) + 1).tolist(), len(instants)]
    return (instants[start:stop] for start, stop in itertools.pairwise(cuts))
