"""Every frame of a video with the time that the loader gives it, in bounded memory."""

import bisect
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from python_ops.media.video.clip import StreamInfo
from python_ops.media.video.core import core
from python_ops.media.video.decode import wanted_frames
from python_ops.media.video.demux import open_index
from python_ops.media.video.frame_index import FrameIndex
from python_ops.media.video.gops import straight_clip
from python_ops.media.video.timing import Segment
from python_ops.storage.extents import Extent

WINDOW_BYTES = 64 * 2**20
"""About this much of a file is held at a time, still compressed."""
_FIRST_WINDOW_SECONDS = 4.0
_MOST_FRAME_BYTES = 2**30
_ROUNDING = 1e-7

Seekable = Callable[[Extent], bool]
"""Asked about a file that has no index to be trusted."""


class Shown(NamedTuple):
    """A frame, on screen from `start` until `stop`, in seconds from the video's first frame."""

    frame: core.Frame
    start: float
    stop: float
    following: int | None
    """How many frames come after it. None while the end of the video is far off."""
    info: StreamInfo
    origin: float
    """The timestamp of the video's first frame, in seconds."""


def shown_frames(
    extent: Extent, seekable: Seekable, reorder_by_decoding: bool
) -> Generator[Shown, None, None]:
    """The frames in display order.

    Raises:
        Misordered: Start again with `reorder_by_decoding`, which finds the order by decoding twice.
    """
    for index, numbers in _windows(extent, seekable, reorder_by_decoding):
        for number, frame in decode_straight(index, numbers):
            following = len(index.times) - 1 - number if index.complete else None
            times = index.times[number], index.end_of(number)
            yield Shown(frame, *times, following, index.info, index.origin_seconds)


def _windows(
    extent: Extent, seekable: Seekable, reorder_by_decoding: bool
) -> Iterator[tuple[FrameIndex, range]]:
    """Indexes that overlap, each with the numbers in its `times` that the one before left."""
    start = 0.0
    seconds = None if extent.size <= WINDOW_BYTES else _FIRST_WINDOW_SECONDS
    while True:
        segment = Segment(start, seconds)
        with open_index(extent, segment, _MOST_FRAME_BYTES, seekable, reorder_by_decoding) as index:
            first = bisect.bisect_left(index.times, start - _ROUNDING)
            if index.complete:
                yield index, range(first, len(index.times))
                return
            stop = bisect.bisect_left(index.times, segment.last_before)
            stop = min(stop, len(index.times) - 1)
            yield index, range(first, stop)
            # The next window is sized by this one's bit rate, and grows with care.
            rate = int(index.table.size.sum()) / (index.end - index.times[0])
            start, seconds = index.times[stop], min(WINDOW_BYTES / rate, 8 * (seconds or 0))


def decode_straight(index: FrameIndex, numbers: range) -> Iterator[tuple[int, core.Frame]]:
    """The frames at `numbers` in `index.times`, from decoding every packet from the first on."""
    if numbers:
        clip = straight_clip(index, numbers)
        yield from zip(numbers, wanted_frames([clip], clip.wanted[0]), strict=True)
