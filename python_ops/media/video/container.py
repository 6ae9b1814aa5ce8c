"""Opening a video file, and what its stream says of itself."""

import math
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from typing import Any

import av
import msgspec
from av.container import InputContainer

from python_ops.errors import BadData
from python_ops.media.ffmpeg import ALLOWED_FORMATS, PYAV_MAJOR, ffmpeg_errors, open_media
from python_ops.media.video import layout
from python_ops.media.video.clip import UNTAGGED, StreamInfo, check_matrix
from python_ops.media.video.core import bind_ffmpeg, core
from python_ops.media.video.hdr import HLG, PQ, mastering_of
from python_ops.media.video.packets import Timebase
from python_ops.storage.extents import Extent, LocalExtent

_WITH_HEADER = ("mov,", "matroska,")
"""Formats that describe their streams. In others FFmpeg must decode frames to learn of them."""
_WITHOUT_DECODING = {"codec_whitelist": "none", "fpsprobesize": "0"}
_LIMITS = {"format_whitelist": ALLOWED_FORMATS, "protocol_whitelist": "none"}
_ONLY_HEADERS = {"skip_loop_filter": "all", "skip_idct": "all"}
_UNREADABLE = "cannot be read as video (is it cut off?)"

Ratio = tuple[int, int]


class Header(msgspec.Struct, frozen=True):
    """What the container declares about its video stream. Any of it may be wrong."""

    format: str
    video_streams: int
    sound_seconds: list[float]
    """For each audio track that can be decoded, its count of frames in its own ticks."""
    file_microseconds: int | None
    id: int
    codec: str
    intra_only: bool
    extradata: bytes | None
    pixel_format: str | None
    width: int
    height: int
    colorspace: int
    transfer: int
    primaries: int
    has_b_frames: bool
    start_time: int | None
    duration: int | None
    frames: int
    duration_tag: bytes
    time_base: Ratio
    guessed_rate: Ratio
    average_rate: Ratio
    codec_rate: Ratio
    pixel_aspect: Ratio


class VideoStream(core.Demuxer):
    """FFmpeg's best video stream in a file. `open_video` makes one."""

    extent: Extent
    header: Header
    timebase: Timebase
    decoder_options: dict[str, str]

    def open(self, extent: Extent) -> None:
        if not extent.size:
            raise BadData("is empty")
        file = (extent.fileno(), extent.start) if isinstance(extent, LocalExtent) else (-1, 0)
        # Asking each of its demuxers whether it knows the file is half of FFmpeg's time to open it.
        known = "mp4" if extent.read(0, min(8, extent.size))[4:] == b"ftyp" else None
        found = self._open(*file, extent.size, extent.read, known, _LIMITS | _WITHOUT_DECODING)
        if not found or _needs_decoding(found["format"], found["video_streams"]):
            found = self._open(*file, extent.size, extent.read, None, _LIMITS)
        if not found:
            raise BadData("has no video stream")
        if not found["codec"]:
            name = layout.codec_name(extent)
            codec = f"the video codec {name!r}" if name else "a video codec"
            raise BadData(f"has {codec}, which is unsupported: FFmpeg has no decoder for it")
        self.extent, self.header = extent, (header := Header(**found))
        self.timebase = Timebase(
            header.format,
            _fraction(header.time_base) or Fraction(1),
            _fraction(header.guessed_rate),
            _fraction(header.average_rate),
            _fraction(header.codec_rate),
            header.has_b_frames,
        )
        # A threaded decoder left as garbage deadlocks a forked child.
        self.decoder_options = {"threads": "1"}
        self._ignores_single_ticks = self.timebase.lacks_rate

    def read(self, count: int, stop: float = -math.inf) -> list[core.Packet]:
        """The next packets, or none at the end. At most `count` are stamped `stop` or later."""
        if (packets := self._read(count, stop)) is None:
            raise BadData("is encrypted, which is unsupported")
        return packets

    def has_one_index(self) -> bool:
        return layout.has_one_index(self.extent, self.header.format, self.header.pixel_format)

    @property
    def file_seconds(self) -> float | None:
        """The declared length of the longest track."""
        length = self.header.file_microseconds
        return None if length is None else length / 1e6

    @property
    def declared_seconds(self) -> float | None:
        ticks = self.header.duration
        return float(ticks * self.timebase.tick) if ticks else self.file_seconds or None


@contextmanager
def open_video(extent: Extent) -> Iterator[VideoStream]:
    bind_ffmpeg()
    with closing(VideoStream()) as stream:
        with ffmpeg_errors(_UNREADABLE):
            stream.open(extent)
        with ffmpeg_errors(_UNREADABLE, stream.header.codec):
            yield stream


@contextmanager
def open_with_pyav(extent: Extent) -> Iterator[tuple[InputContainer, Any]]:
    """The container and the same stream as `open_video`'s, for reading sound and for muxing."""
    with ffmpeg_errors(_UNREADABLE):
        container = open_media(extent, **_WITHOUT_DECODING)
        if _needs_decoding(container.format.name, len(container.streams.video)):
            container.close()
            container = open_media(extent)
        with container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise BadData("has no video stream")
            stream.codec_context.thread_count = 1
            if PYAV_MAJOR >= 17:  # Else the other streams' packets are read and dropped.
                for other in container.streams:
                    if other is not stream:
                        other.discard = av.stream.Discard.all
            yield container, stream


def describe(
    stream: VideoStream, packet: core.Packet, only_keyframe: bool = False
) -> StreamInfo | None:
    """The stream's picture, from a packet. None if that gives no frame on its own; or, with
    `only_keyframe`, unless the decoder agrees that it needs no other."""
    header, decoder = stream.header, core.Decoder(stream, stream.decoder_options | _ONLY_HEADERS)
    # Given the flag, a decoder may just repeat the container's claim.
    flags = core.KEYFRAME if packet.is_keyframe and not only_keyframe else 0
    decoder.start([packet.with_flags(flags)], [0], [], [], 0)
    frame = decoder.advance()
    if not frame or (only_keyframe and not frame.is_keyframe):
        return None
    coded_size, own_aspect, rate, stream.timebase.has_b_frames = decoder.findings()
    stream.timebase.codec_rate = _fraction(rate)
    tags, tags_hold = frame.tags, header.format.startswith(_WITH_HEADER)
    if tags_hold and header.transfer in (PQ, HLG):  # The decoder may have wiped these out.
        if tags["transfer"] == UNTAGGED:
            tags |= {"transfer": header.transfer, "primaries": header.primaries}
        if tags["colorspace"] == UNTAGGED:
            tags["colorspace"] = header.colorspace
    check_matrix(tags["colorspace"])
    if header.codec == "mjpeg" and not tags["interlaced"]:
        # A new decoder takes a frame that is much lower than declared for one of two fields.
        stream.decoder_options["video_size"] = "2x2"
    matrix = frame.display_matrix
    a, b, _, c, d = struct.unpack_from("=5i", matrix) if matrix else (1, 0, 0, 0, 1)
    transposed, aspect = abs(b) > abs(a), _pixel_aspect(header, own_aspect)
    return StreamInfo(
        codec=header.codec,
        extradata=header.extradata,
        coded_size=(max(tags["height"], coded_size[0]), max(tags["width"], coded_size[1])),
        tags_hold=tags_hold,
        mastering=mastering_of(frame.mastering_display),
        pixel_aspect=1 / aspect if transposed else aspect,
        transposed=transposed,
        flip_x=(c if transposed else a) < 0,
        flip_y=(b if transposed else d) < 0,
        **tags,
    )


def entry_picture(packet: core.Packet) -> StreamInfo | None:
    """The picture of a packet, if the decoder confirms that it is a keyframe."""
    try:
        return describe(packet.stream, packet, only_keyframe=True)
    except av.FFmpegError as error:  # Decoders name a missing reference in many ways.
        if isinstance(error, MemoryError):
            raise
        return None


def is_entry(info: StreamInfo, packet: core.Packet) -> bool:
    """Whether this frame, and all that are shown after it, need no earlier packet.

    A keyframe flag is only a claim. Files mark every frame, or a placeholder chunk, or a frame of a
    gradual refresh. Most decoders do not fail on such a start, but paint the changes onto gray.
    """
    if not packet.is_keyframe:
        return False
    is_sure = packet.stream.header.intra_only or packet.traits & core.TRUE_KEYFRAME
    return bool(is_sure) or entry_picture(packet) is not None


def _needs_decoding(format_name: str, video_streams: int) -> bool:
    return not format_name.startswith(_WITH_HEADER) or video_streams != 1


def _fraction(ratio: Ratio) -> Fraction | None:
    return Fraction(*ratio) if all(ratio) else None


def _pixel_aspect(header: Header, own: Ratio) -> float:
    """A container's word overrules the codec's `own`, as in a player. MPEG streams have none, and
    a broadcast changes its shape between programmes."""
    declared = None if header.format in ("mpeg", "mpegts") else _fraction(header.pixel_aspect)
    aspect = float(declared or _fraction(own) or 1)
    # Scaling to even sides leaves ratios such as 1280:1281, which are not worth scaling again.
    is_square = abs(aspect - 1) < 0.01 or not 1 / 16 <= aspect <= 16
    return 1.0 if is_square else aspect
