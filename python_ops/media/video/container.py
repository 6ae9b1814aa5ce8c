"""Opening a video file, and what its stream says of itself."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from python_ops.errors import BadData
from python_ops.media.ffmpeg import PYAV_MAJOR, ffmpeg_errors, open_media
from python_ops.media.video import layout
from python_ops.media.video.clip import UNTAGGED, StreamInfo, numbered_copy
from python_ops.media.video.colour import check_matrix
from python_ops.media.video.hdr import HLG, PQ, mastering_of
from python_ops.storage.extents import Extent

_INDEXED = ("mov,", "matroska,")
_UNREADABLE = "cannot be read as video (is it cut off?)"


@contextmanager
def open_video(extent: Extent) -> Iterator[tuple[InputContainer, VideoStream]]:
    """The container and FFmpeg's best video stream in it."""
    with ffmpeg_errors(_UNREADABLE):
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
                name = layout.codec_name(extent)
                codec = f"the video codec {name!r}" if name else "a video codec"
                raise BadData(f"has {codec}, which is unsupported: FFmpeg has no decoder for it")
            stream.codec_context.thread_count = 1
            if PYAV_MAJOR >= 17:  # Else the other streams' packets are read and dropped.
                for other in container.streams:
                    if other is not stream:
                        other.discard = av.stream.Discard.all
            with ffmpeg_errors(_UNREADABLE, stream.codec_context.codec.canonical_name):
                yield container, stream


def has_one_index(extent: Extent, container: InputContainer, stream: VideoStream) -> bool:
    """Whether a seek is sure to find the packets that reading on would find, just as they are."""
    name = container.format.name
    if name.startswith("mov,"):
        return layout.mp4_has_one_index(extent)
    if name.startswith("matroska,"):
        return layout.matroska_has_one_index(extent)
    # AVI's index leaves out changes of palette.
    return name == "avi" and stream.codec_context.pix_fmt != "pal8"


def declared_seconds(container: InputContainer, stream: VideoStream) -> float | None:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return container.duration / av.time_base if container.duration else None


def describe(
    stream: VideoStream, packet: av.Packet, only_keyframe: bool = False
) -> StreamInfo | None:
    """The stream's picture, from a packet. None if that gives no frame on its own; or, with
    `only_keyframe`, unless the decoder agrees that it needs no other."""
    decoder = stream.codec_context
    if not decoder.is_open:
        decoder.options = {"skip_loop_filter": "all", "skip_idct": "all"}
    declared = decoder.color_trc, decoder.color_primaries, decoder.colorspace
    hdr_declared = declared[0] in (PQ, HLG) and stream.container.format.name.startswith(_INDEXED)
    copy = numbered_copy(packet, 0)
    if only_keyframe:
        copy.is_keyframe = False  # Else a decoder may just repeat the container's claim.
    try:
        frames = decoder.decode(copy) or decoder.decode(None)
    finally:
        decoder.flush_buffers()
        if hdr_declared and decoder.color_trc == UNTAGGED:  # The decoder has wiped them out.
            decoder.color_trc, decoder.color_primaries, decoder.colorspace = declared
    if not frames or (only_keyframe and not frames[0].key_frame):
        return None
    frame = frames[0]
    if hdr_declared and frame.colorspace == UNTAGGED:
        frame.colorspace = declared[2]
    check_matrix(frame.colorspace)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
    transposed = abs(b) > abs(a)
    aspect = _pixel_aspect(stream)
    try:
        tag = decoder.codec_tag
    except UnicodeDecodeError:
        tag = ""
    return StreamInfo(
        codec=decoder.codec.canonical_name,
        decoder=decoder.codec.name,
        extradata=decoder.extradata,
        codec_tag=tag if len(tag) == 4 else None,
        coded_bits=decoder.bits_per_coded_sample,
        width=frame.width,
        height=frame.height,
        coded_size=(max(frame.height, decoder.coded_height), max(frame.width, decoder.coded_width)),
        pixel_format=frame.format.name,
        colorspace=frame.colorspace,
        color_range=frame.color_range,
        transfer=decoder.color_trc,
        primaries=decoder.color_primaries,
        tags_hold=stream.container.format.name.startswith(_INDEXED),
        mastering=mastering_of(frame),
        pixel_aspect=1 / aspect if transposed else aspect,
        interlaced=frame.interlaced_frame,
        transposed=transposed,
        flip_x=(c if transposed else a) < 0,
        flip_y=(b if transposed else d) < 0,
    )


def _pixel_aspect(stream: VideoStream) -> float:
    """Of the frame just decoded. A container's word overrules the codec's, as in a player. MPEG
    streams have none, and a broadcast changes its shape between programmes."""
    own = stream.codec_context.sample_aspect_ratio
    is_mpeg = stream.container.format.name in ("mpeg", "mpegts")
    aspect = float((None if is_mpeg else stream.sample_aspect_ratio) or own or 1)
    # Scaling to even sides leaves ratios such as 1280:1281, which are not worth scaling again.
    is_square = abs(aspect - 1) < 0.01 or not 1 / 16 <= aspect <= 16
    return 1.0 if is_square else aspect
