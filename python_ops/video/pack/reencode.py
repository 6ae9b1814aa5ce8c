"""Encoding a video again, as an MP4 that is quick to load and has the same timing."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
from av.video.frame import PictureType

from python_ops.media.ffmpeg import ffmpeg_errors
from python_ops.media.video.container import open_video
from python_ops.media.video.decode import Misordered
from python_ops.media.video.demux import is_seekable
from python_ops.media.video.packets import Timebase
from python_ops.media.video.straight import Shown, shown_frames
from python_ops.storage.atomic import write_atomically
from python_ops.storage.files import Storage
from python_ops.storage.tar.reading import FileRef
from python_ops.video.pack.soundtrack import sound_packets
from python_ops.video.pack.yuv420 import Yuv420

RULES = 4
"""Raise it when the same file and settings give another result, so that none is reused."""

# The loader passes over frames that nothing refers to, so most are made such: fixed runs of
# B-frames, which lean only on the I- or P-frame at either end of their run. "fastdecode" leaves out
# CABAC and deblocking, which halves the time to decode for about a tenth more bytes.
_X264 = {"preset": "medium", "tune": "fastdecode", "crf": "22"}
_FRAME_TYPES = "bframes=7:b-adapt=0:b-pyramid=none:open-gop=0:scenecut=0"
_FINE_CLOCK, _FINEST_CLOCK = 360_000, 1_200_000


@dataclass(frozen=True)
class Encoding:
    short_side: int | None
    """None keeps the size."""
    gop: int
    """The most frames from one keyframe to the next."""


class _Source(NamedTuple):
    """What the new file takes over from the old one's video stream."""

    clock: int
    """Timestamps to a second."""
    rate: Fraction


def reencode(
    storage: Storage,
    place: FileRef,
    encoding: Encoding,
    target: Path,
    on_packet: Callable[[], object],
) -> None:
    """Write `target` whole or not at all. `on_packet` may raise, to give up."""
    seekable = partial(is_seekable, storage, place)
    with place.open(storage) as extent:
        with open_video(extent) as stream:
            source = _describe(stream.timebase)

        def write(reorder_by_decoding: bool) -> None:
            # An edit list counts in the movie's clock, which by default rounds to milliseconds.
            options = {"movie_timescale": str(source.clock)}
            with (
                ffmpeg_errors("cannot be encoded again"),
                closing(shown_frames(extent, seekable, reorder_by_decoding)) as frames,
                write_atomically(target) as file,
                av.open(file, "w", "mp4", container_options=options) as output,
            ):
                first = next(frames)
                converter = Yuv420(first.info.at(first.frame), encoding.short_side, storage.cache)
                shown = itertools.chain([first], frames)
                video = _encode(output, shown, converter, source, encoding.gop)
                with closing(sound_packets(output, extent, first.origin, seekable)) as sound:
                    # Both add their streams when first asked, which is before anything is written.
                    for packet in heapq.merge(video, sound, key=_decoded_at):
                        on_packet()
                        output.mux(packet)

        try:
            write(reorder_by_decoding=False)
        except Misordered:
            write(reorder_by_decoding=True)


def _decoded_at(packet: Any) -> Fraction:
    return packet.dts * packet.time_base


def _describe(timebase: Timebase) -> _Source:
    """The clock is a multiple of the source's, so that no time is rounded, unless that is so fine
    that a long frame would overflow the 32 bits that MP4 has for its duration."""
    clock = timebase.tick.denominator
    clock = clock * math.ceil(90_000 / clock) if clock <= _FINEST_CLOCK else _FINE_CLOCK
    return _Source(clock, timebase.frame_rate)


def _encode(
    output: Any, frames: Iterator[Shown], converter: Yuv420, source: _Source, gop: int
) -> Iterator[Any]:
    stream = _add_stream(output, converter, source, gop)
    durations: dict[int, int] = {}

    def packets(frame: av.VideoFrame | None) -> Iterator[av.Packet]:
        for packet in stream.encode(frame):
            packet.duration = durations.pop(packet.pts)
            yield packet

    stamp = -1
    for shown in frames:
        frame = converter.convert(shown.frame)
        stamp = max(stamp + 1, round(shown.start * source.clock))  # MP4 allows no two alike.
        frame.pts, frame.time_base = stamp, Fraction(1, source.clock)
        durations[stamp] = max(1, round(shown.stop * source.clock) - stamp)
        # MP4 stores only the duration of the frame that is decoded last. With no B-frame just
        # before it, that is also the one shown last.
        if shown.following == 1:
            frame.pict_type = PictureType.P
        yield from packets(frame)
    yield from packets(None)


def _add_stream(output: Any, converter: Yuv420, source: _Source, gop: int) -> Any:
    options = _X264 | {"x264-params": f"keyint={gop}:{_FRAME_TYPES}"}
    stream = output.add_stream("libx264", source.rate, options)
    codec = stream.codec_context
    codec.thread_count = 1  # A threaded codec left as garbage deadlocks a forked child.
    codec.width, codec.height, codec.pix_fmt = converter.width, converter.height, "yuv420p"
    codec.colorspace, codec.color_range = converter.matrix, converter.range
    codec.color_primaries, codec.color_trc = converter.primaries, converter.transfer
    codec.sample_aspect_ratio = converter.pixel_aspect
    stream.time_base = codec.time_base = Fraction(1, source.clock)
    return stream
