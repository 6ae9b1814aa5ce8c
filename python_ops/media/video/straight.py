"""Every frame of a video with the time that the loader gives it, in bounded memory."""

import bisect
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import av

from python_ops.errors import BadData
from python_ops.media.ffmpeg import ffmpeg_errors
from python_ops.media.video.clip import StreamInfo, numbered_copy, open_decoder
from python_ops.media.video.decode import Misordered
from python_ops.media.video.demux import open_index
from python_ops.media.video.frame_index import FrameIndex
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

    frame: av.VideoFrame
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
    for line, places, origin in _windows(extent, seekable, reorder_by_decoding):
        stops = [*line.times[1:], line.end]
        with ffmpeg_errors("is damaged", line.info.codec):
            for place, frame in decode_straight(line, places):
                following = len(line.times) - 1 - place if line.complete else None
                yield Shown(frame, line.times[place], stops[place], following, line.info, origin)


def _windows(
    extent: Extent, seekable: Seekable, reorder_by_decoding: bool
) -> Iterator[tuple[FrameIndex, range, float]]:
    """Timelines that overlap, each with the places in its `times` that the one before left."""
    start = 0.0
    seconds = None if extent.size <= WINDOW_BYTES else _FIRST_WINDOW_SECONDS
    while True:
        segment = Segment(start, seconds)
        with open_index(extent, segment, _MOST_FRAME_BYTES, seekable, reorder_by_decoding) as line:
            origin = line.origin * float(line.packets[0].stream.time_base or 1)
            first = bisect.bisect_left(line.times, start - _ROUNDING)
            if line.complete:
                yield line, range(first, len(line.times)), origin
                return
            stop = bisect.bisect_left(line.times, segment.last_before)
            stop = min(stop, len(line.times) - 1)
            yield line, range(first, stop), origin
            # The next window is sized by this one's bit rate, and grows with care.
            rate = sum(packet.size for packet in line.packets) / (line.end - line.times[0])
            start, seconds = line.times[stop], min(WINDOW_BYTES / rate, 8 * (seconds or 0))


def decode_straight(line: FrameIndex, places: range) -> Iterator[tuple[int, av.VideoFrame]]:
    """The frames at `places` in `line.times`, from decoding every packet from the first on."""
    place_of = {index: place for place, index in enumerate(line.shown)}
    if line.incomplete is not None and line.incomplete <= max(line.shown[: places.stop]):
        raise BadData("is cut off or damaged: a frame is incomplete")
    decoder, wanted, late = open_decoder(line.info), places.start, False
    packets = itertools.chain(map(numbered_copy, line.packets, itertools.count()), [None])
    for frame in itertools.chain.from_iterable(map(decoder.decode, packets)):
        place = place_of.get(frame.pts, -1)  # type: ignore[arg-type]
        if place > wanted:
            late = True
        if place != wanted:
            continue
        if late:
            raise Misordered(
                f"is damaged: its frames are out of order near {line.times[place]:g} s"
            )
        if frame.is_corrupt:
            raise BadData(f"is damaged near {line.times[place]:g} s")
        yield place, frame
        if (wanted := wanted + 1) == places.stop:
            return
    raise BadData(f"is damaged: the frame at {line.times[wanted]:g} s does not decode")
