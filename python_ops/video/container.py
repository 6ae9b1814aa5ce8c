"""Opening a video file, and what its stream says of itself."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from python_ops.errors import BadData
from python_ops.storage.extents import Extent
from python_ops.storage.media import ffmpeg_errors, open_media
from python_ops.video.clip import Picture, padded_copy

_INDEXED = ("mov,", "matroska,")


@contextmanager
def open_video(extent: Extent) -> Iterator[tuple[InputContainer, VideoStream]]:
    """The container and FFmpeg's best video stream in it."""
    with ffmpeg_errors("cannot be read as video (is it cut off?)"):
        # With no decoder allowed, opening does not decode a frame that would be thrown away.
        container = open_media(extent, codec_whitelist="none", fpsprobesize="0")
        if not container.format.name.startswith(_INDEXED) or len(container.streams.video) != 1:
            container.close()
            container = open_media(extent)
        with container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
                raise BadData("has no video stream")
            if stream.codec_context is None:
                raise BadData("has a video codec that FFmpeg cannot decode")
            stream.codec_context.thread_count = 1
            for other in container.streams:
                if other is not stream:
                    other.discard = av.stream.Discard.all
            _refuse_cut_off(container, stream)
            yield container, stream


def declared_seconds(container: InputContainer, stream: VideoStream) -> float | None:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return container.duration / av.time_base if container.duration else None


def describe(stream: VideoStream, keyframe: av.Packet) -> Picture | None:
    """The stream's picture, from a keyframe; None if that does not decode on its own."""
    decoder = stream.codec_context
    if not decoder.is_open:
        decoder.options = {"skip_loop_filter": "all", "skip_idct": "all"}
    frames = decoder.decode(padded_copy(keyframe)) or decoder.decode(None)
    decoder.flush_buffers()
    if not frames:
        return None
    frame = frames[0]
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
    transposed = abs(b) > abs(a)
    try:
        tag = decoder.codec_tag
    except UnicodeDecodeError:
        tag = ""
    return Picture(
        codec=decoder.codec.canonical_name,
        decoder=decoder.codec.name,
        extradata=decoder.extradata,
        codec_tag=tag if len(tag) == 4 and tag.isprintable() else None,
        coded_bits=decoder.bits_per_coded_sample,
        width=frame.width,
        height=frame.height,
        pixel_format=frame.format.name,
        colorspace=frame.colorspace,
        color_range=frame.color_range,
        interlaced=frame.interlaced_frame,
        transposed=transposed,
        flip_x=(c if transposed else a) < 0,
        flip_y=(b if transposed else d) < 0,
    )


def _refuse_cut_off(container: InputContainer, stream: VideoStream) -> None:
    if container.format.name.startswith("mov,") and len(stream.index_entries):
        last = stream.index_entries[len(stream.index_entries) - 1]
        if container.size and last.pos + last.size > container.size:
            raise BadData(
                f"is cut off: it has {container.size} bytes, "
                f"but its index lists frames up to byte {last.pos + last.size}"
            )
