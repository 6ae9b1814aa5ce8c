"""Compressed frames, with all that a decoder needs and no open file."""

from typing import cast

import av
import msgspec
from av.video.codeccontext import VideoCodecContext

from python_ops.media.video.hdr import Hdr, Mastering, hdr_of

UNTAGGED = 2
"""The colour matrix or transfer of a stream that names none, by its number in ITU-T H.273."""
_PADDING = bytes(64)
"""FFmpeg's decoders read this far past the end of a packet, and expect zeros."""
_RUN_PIXELS = 8 * 224 * 224


class StreamInfo(msgspec.Struct, frozen=True):
    """How a stream's frames are coded. The size is that of a decoded frame, before rotation."""

    codec: str
    decoder: str
    extradata: bytes | None
    codec_tag: str | None
    coded_bits: int
    width: int
    height: int
    coded_size: tuple[int, int]
    """Height and width with the margin that the encoder added to fill its blocks."""
    pixel_format: str
    colorspace: int
    color_range: int
    transfer: int
    primaries: int
    tags_hold: bool
    """Whether its container has one set of colour tags, which holds for frames that have none."""
    mastering: Mastering
    pixel_aspect: float
    """A pixel's width over its height, once the frame is upright."""
    interlaced: bool
    transposed: bool
    flip_x: bool
    flip_y: bool
    """To stand a frame upright: transpose it, then flip it."""

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.transposed else (self.height, self.width)

    @property
    def run(self) -> int:
        """Frames to decode at a time: 32 of 96x96, 8 of 224x224, 1 of HD. The decoder and the code
        that takes its frames drive each other out of the instruction cache, which costs small
        frames up to a tenth of their time. But a run must still fit in the data cache."""
        return max(1, min(32, _RUN_PIXELS // (self.width * self.height)))

    @property
    def hdr(self) -> Hdr | None:
        return hdr_of(self.transfer, self.primaries, self.mastering)

    @property
    def bt601(self) -> bool:
        return self.colorspace in (UNTAGGED, 5, 6)  # BT.470BG, SMPTE 170M

    @property
    def full_range(self) -> bool:
        return self.color_range == 2 or self.pixel_format.startswith(("yuvj", "gray"))


class Clip(msgspec.Struct):
    """Packets in decoding order, from a keyframe to the last one that is needed."""

    info: StreamInfo
    packets: list[av.Packet]
    """As they were read, with their flags and side data."""
    ranks: list[int]
    """Each packet's place in display order."""
    wanted: list[int]
    """The ranks of the frames to keep, which may repeat."""
    times: list[float]
    """When each of those starts."""
    spare: set[int]
    """The ranks of frames that need no decoding unless another refers to them."""
    regular: bool
    """Whether each packet is one frame, and the packets had timestamps of their own."""
    false_keyframes: bool
    """Whether the file marks more keyframes than `packets` do."""


def numbered_copy(packet: av.Packet, number: int) -> av.Packet:
    """With `number` as its timestamp, and without an edit list's flag to discard its frame."""
    copy: av.Packet = av.Packet(memoryview(_PADDING.join([packet, b""]))[: packet.size])
    copy.pts, copy.is_keyframe = number, packet.is_keyframe
    for data in packet.iter_sidedata():
        copy.set_sidedata(data)
    return copy


def open_decoder(info: StreamInfo) -> VideoCodecContext:
    decoder = cast(VideoCodecContext, av.CodecContext.create(info.decoder, "r"))
    decoder.thread_count = 1  # A threaded decoder left as garbage deadlocks a forked child.
    decoder.extradata = info.extradata
    decoder.width, decoder.height = info.width, info.height
    decoder.pix_fmt, decoder.bits_per_coded_sample = info.pixel_format, info.coded_bits
    decoder.colorspace, decoder.color_range = info.colorspace, info.color_range
    decoder.color_trc, decoder.color_primaries = info.transfer, info.primaries
    if info.codec_tag:
        decoder.codec_tag = info.codec_tag
    if info.codec == "hevc":  # The others mark a frame that they had to patch up.
        decoder.options = {"err_detect": "explode"}
    elif info.codec == "h264":
        # Where a stream does not say how far it reorders frames, FFmpeg would guess, and drop one
        # whenever it has guessed too little.
        decoder.options = {"strict": "strict"}
    return decoder
