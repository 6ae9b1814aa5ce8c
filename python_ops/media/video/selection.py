"""From a file and a row to the clips that hold the frames wanted of it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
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


class RowFrames(NamedTuple):
    """All of a row's frames, not yet decoded."""

    times: list[float]
    span: TimeSpan
    rate: float
    """Frames a second."""
    size: tuple[int, int]


class Sampling(Protocol):
    """Which of a row's frames are wanted. Any `rng` here is only handed on to it."""

    @property
    def counts_frames(self) -> bool:
        """Whether to ask it for `numbers`, and not for `instants`."""

    def numbers(self, row: RowFrames, rng: Any) -> np.ndarray:
        """Indices into `row.times`, in any order."""

    def instants(self, offset: float, seconds: float, rng: Any) -> np.ndarray:
        """The rising times to sample in a row that lasts `seconds`."""

    def rate(self, seconds: float) -> float | None:
        """How many of those come in a second. None if they are spread over the whole row."""


Wish = tuple[Sampling | None, Any]
"""One view's sampling, and its `rng`."""


class Choice(NamedTuple):
    """One view's frames."""

    frames: np.ndarray
    """Their numbers in the row; or in a row that is read in pieces, their times."""
    span: TimeSpan


class Selection(NamedTuple):
    info: StreamInfo
    count: int  # type: ignore[assignment]
    span: TimeSpan
    """This and `count` are the first view's."""
    clips: Callable[[], Iterator[Clip]]
    """Each clip's file is open until the next clip is taken."""
    row: "Row | None" = None
    """All the frames that it was chosen from, unless the row is read in pieces."""
    rate: float = 0.0
    choices: Sequence[Choice] = ()
    places: Sequence[np.ndarray] = ()
    """For each view, where its frames are among those of `clips`. Empty if there is one view, and
    it takes those as they come."""


def sample_row(row: RowFrames, segment: Segment, sampling: Sampling, rng: Any) -> Choice:
    times, end = row.times, row.span.start + row.span.seconds
    if sampling.counts_frames:
        numbers = sampling.numbers(row, rng)
        start, after = times[numbers.min()], int(numbers.max()) + 1
        stop = times[after] if after < len(times) else end
        return Choice(numbers, TimeSpan(start, stop - start, row.span.origin))
    seconds = row_seconds(segment, times[-1], end)
    instants = sampling.instants(segment.offset, seconds, rng)
    picked = on_screen(times, instants, segment)
    span = _spanned(row.span, sampling.rate(seconds), times[picked[0]], instants)
    return Choice(np.array(picked), span)


def probed(count: int) -> list[int]:
    """Which of a sample's frames DALI's are checked by: a few, from the first to the last."""
    return sorted({round(n * (count - 1) / (_PROBED - 1)) for n in range(_PROBED)})


def _moved(index: FrameIndex, chosen: list[int], by: int | None) -> list[int]:
    return [min(max(n + by, 0), len(index.times) - 1) for n in chosen] if by else chosen


def _spanned(whole: TimeSpan, fps: float | None, first: float, instants: np.ndarray) -> TimeSpan:
    """With `fps` each frame stands for 1 / fps seconds, and else for its share of the row. `first`
    is when the first frame came on screen, which may be long before it was sampled."""
    if not fps:
        return whole
    start = first if first >= instants[0] - OVERHANG_SECONDS else float(instants[0])
    span = TimeSpan(start, len(instants) / fps, whole.origin)
    return span.within(start, whole.start + whole.seconds)


def _merged(choices: Sequence[Choice]) -> tuple[np.ndarray, Sequence[np.ndarray]]:
    """The frames to decode, which never fall, and the `Selection.places`."""
    frames = choices[0].frames
    if len(choices) == 1 and (frames[:-1] <= frames[1:]).all():
        return frames, ()
    frames, places = np.unique(np.concatenate([c.frames for c in choices]), return_inverse=True)
    return frames, np.split(places, np.cumsum([len(c.frames) for c in choices[:-1]], dtype=int))


def _frame_rate(index: FrameIndex, frames: range) -> float:
    """The rate that the file declares, if these frames bear it out. Else their own average."""
    seconds = index.times[frames[-1]] - index.times[frames[0]]
    declared = float(index.stream.timebase.average_rate or 0)
    if seconds <= 0:
        return declared or 1 / max(index.end_of(frames[-1]) - index.times[frames[0]], REACH)
    is_right = declared and abs((len(frames) - 1) / declared - seconds) < 2 * REACH + seconds / 1000
    return declared if is_right else (len(frames) - 1) / seconds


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
    def select(self, *wishes: Wish) -> Iterator[Selection]:
        """The frames of one or more views."""
        if wishes[0][0] and (end := self.long_end()):
            yield _LongRow(self, end).select_views(wishes)
            return
        with self.frame_index(self.segment) as index:
            yield Row(index, self.segment, self.probe).select_views(wishes)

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
        return self.select_views([(sampling, rng)])

    def select_views(self, wishes: Sequence[Wish]) -> Selection:
        index, rate = self.index, _frame_rate(self.index, self.frames)
        row = RowFrames(self.times, self.span, rate, index.info.upright_size)
        whole = Choice(np.arange(len(self.times)), self.span)
        choices = [sample_row(row, self._segment, s, rng) if s else whole for s, rng in wishes]
        numbers, places = _merged(choices)
        chosen: Any = numbers + self.frames.start
        if self._probe is not None:
            chosen = _moved(index, chosen[probed(len(chosen))].tolist(), self._probe)
        count = len(choices[0].frames if places else chosen)
        clips = cut_clips(index, chosen).__iter__
        return Selection(index.info, count, choices[0].span, clips, self, rate, choices, places)


class _LongRow:
    """A row that is read in pieces. Memory then follows the frames that are wanted, and not the
    row's length. So does time, unless the frames have to be counted."""

    def __init__(self, selector: Selector, end: float) -> None:
        self._selector, self._segment = selector, (segment := selector.segment)
        self._info: StreamInfo | None = None
        tail = Segment(end - 1, None if segment.duration is None else 1 + 2 * REACH, True)
        with selector.frame_index(tail) as index:
            frames = select_frames(index.times, index.end if index.complete else None, segment)
            self._last_start, self._last_end = index.times[frames[-1]], index.end_of(frames[-1])
            self._rate = _frame_rate(index, frames)

    def select_views(self, wishes: Sequence[Wish]) -> Selection:
        choices = [self._choose(sampling, rng) for sampling, rng in wishes if sampling]
        instants, places = _merged(choices)
        if self._selector.probe is not None:
            instants = instants[probed(len(instants))]
        assert self._info
        count, span = len(choices[0].frames if places else instants), choices[0].span
        clips = partial(self._clips, instants)
        return Selection(self._info, count, span, clips, None, self._rate, choices, places)

    def _choose(self, sampling: Sampling, rng: Any) -> Choice:
        segment = self._segment
        if sampling.counts_frames:
            numbers, span = sample_row(self._frames, segment, sampling, rng)
            return Choice(np.array(self._frames.times)[numbers], span)
        seconds = row_seconds(segment, self._last_start, self._last_end)
        instants, fps = sampling.instants(segment.offset, seconds, rng), sampling.rate(seconds)
        whole = self._span_from(float(instants[0]) if fps else segment.offset)
        return Choice(instants, _spanned(whole, fps, whole.start, instants))

    def _span_from(self, instant: float) -> TimeSpan:
        """From the frame that is then on screen to the row's end."""
        with self._selector.frame_index(opening := Segment(instant, 0)) as index:
            self._info = self._info or index.info
            start = min(index.times[frames_of(index.times, opening).start], self._last_start)
            return TimeSpan(start, self._last_end - start, index.origin_seconds)

    @cached_property
    def _frames(self) -> RowFrames:
        span, last = self._span_from(self._segment.offset), self._last_start
        times = [span.start]
        for start in np.arange(self._segment.offset, last + LONG_SECONDS, LONG_SECONDS).tolist():
            with self._selector.frame_index(
                piece := Segment(min(start, last), LONG_SECONDS)
            ) as index:
                own = frames_of(index.times, piece)
                latest = times[-1] + REACH
                times += [t for t in index.times[own.start : own.stop] if latest < t < last + REACH]
        assert self._info
        return RowFrames(times, span, self._rate, self._info.upright_size)

    def _clips(self, instants: np.ndarray) -> Iterator[Clip]:
        for piece in _pieces(instants):
            stretch = Segment(min(piece[0], self._last_start), piece[-1] - piece[0] + 3 * REACH)
            with self._selector.frame_index(stretch) as index:
                chosen = on_screen(index.times, piece, self._segment)
                yield from cut_clips(index, _moved(index, chosen, self._selector.probe))


def _pieces(instants: np.ndarray) -> Iterator[np.ndarray]:
    apart = np.diff(instants) > _SEEK_SECONDS
    apart |= np.diff((instants - instants[0]) // LONG_SECONDS) > 0
    cuts = [0, *(np.flatnonzero(apart) + 1).tolist(), len(instants)]
    return (instants[start:stop] for start, stop in itertools.pairwise(cuts))
