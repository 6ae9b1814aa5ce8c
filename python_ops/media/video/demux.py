"""From a file and a segment to the packets that it needs, at the cost of one seek."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import av

from python_ops.errors import BadData
from python_ops.media.video import layout
from python_ops.media.video.container import VideoStream, open_video
from python_ops.media.video.core import core
from python_ops.media.video.frame_index import (
    NEAR_SECONDS,
    REORDER,
    Approach,
    FrameIndex,
    IndexReader,
)
from python_ops.media.video.packets import Packets
from python_ops.media.video.timing import Segment
from python_ops.storage.extents import Extent, RemoteExtent
from python_ops.storage.files import Storage
from python_ops.storage.tar.reading import FileRef

_SPARE_SECONDS = 1.0  # Sound lies a little apart from its frames, and frames lie out of order.
_SPARE_BYTES = 128 * 1024


def _first_incomplete(index: FrameIndex) -> int | None:
    marked = index.table.having(core.CORRUPT).nonzero()[0].tolist()
    return next((i for i in marked if not _is_join(index.stream, index.packets[i : i + 3])), None)


def _is_join(stream: VideoStream, packets: list[core.Packet]) -> bool:
    """Where transport streams were joined, FFmpeg takes the jump in their packet counter for a
    loss, and marks one of the two frames before. A join has one jump, right at a keyframe."""
    start, stop = packets[0].pos, packets[-1].pos
    if stream.header.format != "mpegts" or start is None or stop is None:
        return False
    jumps = layout.counter_jumps(stream.extent, stream.header.id, start, stop)
    return any(jumps == [packet.pos] for packet in packets[1:] if packet.is_keyframe)


def check_size(frames: int, height: int, width: int, max_bytes: int, depth: int = 3) -> None:
    if frames * height * width * depth > max_bytes:
        raise BadData(
            f"{frames} frames of {height}x{width} would take {frames * height * width * depth} "
            f"bytes, but max_sample_bytes is {max_bytes}"
        )


@contextmanager
def open_index(
    extent: Extent,
    segment: Segment,
    max_bytes: int,
    seekable: Callable[[Extent], bool] = lambda _: False,
    reorder_by_decoding: bool = False,
) -> Iterator[FrameIndex]:
    """The frames around a segment, from a keyframe before it.

    `seekable` is asked about a file that has no index to be trusted. With `reorder_by_decoding`
    the order of the frames is found by decoding them.
    """
    for approach in Approach:
        with open_video(extent) as stream:
            check_size(1, stream.header.height, stream.header.width, max_bytes)
            indexed = stream.has_one_index()
            seeks = approach is Approach.SEEK and segment.offset > NEAR_SECONDS
            if seeks and not (indexed or seekable(extent)):
                continue
            if index := IndexReader(stream, approach, indexed, reorder_by_decoding).read(segment):
                yield index._replace(incomplete=_first_incomplete(index))
                return
    raise BadData("has no frame that can be decoded")


def is_seekable(storage: Storage, file: FileRef, extent: Extent) -> bool:
    """Whether a file keeps one clock, palette and codec header. Only reading all its packets can
    tell, so the answer is kept in the cache."""

    def is_steady() -> bool:
        with open_video(extent) as stream:
            packets = Packets(stream, indexed=False)
            try:
                while packets.read(1) and not stream.changed:
                    pass
            except av.InvalidDataError:  # Rows that end before the damage can still be read.
                return False
            return not stream.changed

    return storage.cache.load_value("seekable", file.identity(storage), bool, is_steady)


def segment_ranges(segment: Segment, extent: RemoteExtent) -> Iterator[tuple[int, int]]:
    """About where a segment's packets lie, by a seek to each end. Nothing if there is no index."""
    extent.block_bytes = _SPARE_BYTES  # The index of a long video takes megabytes.
    with open_video(extent) as stream:
        tick, origin = float(stream.timebase.tick), stream.header.start_time or 0
        # A worker reads the first packets too, for the time of the first frame.
        if not (stream.read(REORDER) and stream.declared_seconds and stream.has_one_index()):
            return
        rate, keyframes = extent.size / stream.declared_seconds, []
        for seconds in segment.offset, segment.end:
            stream.seek(origin + int(seconds / tick))
            keyframes += stream.read(1)[:1]
    if len(keyframes) == 2 and None not in (places := [packet.pos for packet in keyframes]):
        first, last = cast(list[int], places)
        beyond = segment.end - ((keyframes[1].pts or 0) - origin) * tick + _SPARE_SECONDS
        yield first - int(rate * _SPARE_SECONDS), last + int(1.25 * rate * beyond) + _SPARE_BYTES
