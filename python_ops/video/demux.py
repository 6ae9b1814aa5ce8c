"""From a file and a segment to the packets that it needs, at the cost of one seek."""

from collections.abc import Iterator
from contextlib import contextmanager

from python_ops.errors import BadData
from python_ops.storage.extents import Extent
from python_ops.video.clip import PADDING, Clip
from python_ops.video.container import open_video
from python_ops.video.timeline import Approach, Timeline, TimelineReader
from python_ops.video.timing import Segment, select_frames


def cut_clip(line: Timeline, segment: Segment, max_bytes: int) -> Clip:
    """The segment's packets. `max_bytes` limits what its frames would take as RGB."""
    frames = select_frames(line.times, line.end if line.complete else None, segment)
    check_size(len(frames), line.picture.height, line.picture.width, max_bytes)
    chosen = line.shown[frames.start : frames.stop]
    packets = line.packets[: max(chosen) + 1]
    if any(packet.is_corrupt for packet in packets):
        raise BadData("is cut off or damaged: a frame is incomplete")
    ranks = [0] * len(packets)
    for rank, index in enumerate(index for index in line.order if index < len(packets)):
        ranks[index] = rank
    stop = line.times[frames.stop] if frames.stop < len(line.times) else line.end
    return Clip(
        picture=line.picture,
        data=PADDING.join([*packets, b""]),
        sizes=[packet.size for packet in packets],
        ranks=ranks,
        keyframes=[index for index, packet in enumerate(packets) if packet.is_keyframe],
        wanted=[ranks[index] for index in chosen],
        seconds=stop - line.times[frames.start],
        regular=line.regular,
    )


def check_size(frames: int, height: int, width: int, max_bytes: int, depth: int = 3) -> None:
    if frames * height * width * depth > max_bytes:
        raise BadData(
            f"{frames} frames of {height}x{width} would take {frames * height * width * depth} "
            f"bytes, but max_sample_bytes is {max_bytes}"
        )


@contextmanager
def open_timeline(extent: Extent, segment: Segment, max_bytes: int) -> Iterator[Timeline]:
    """The frames around a segment, from a keyframe before it."""
    for approach in Approach:
        with open_video(extent) as (container, stream):
            check_size(1, stream.codec_context.height, stream.codec_context.width, max_bytes)
            if line := TimelineReader(container, stream, approach).read(segment):
                yield line
                return
    raise BadData("has no frame that can be decoded")
