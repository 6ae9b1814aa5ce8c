"""How a stream's frames are coded, and a run of its packets that can be decoded alone."""

from typing import Any

import msgspec

from python_ops.errors import BadData
from python_ops.media.video.core import core
from python_ops.media.video.hdr import Hdr, Mastering, hdr_of

UNTAGGED = 2
"""The colour matrix or transfer of a stream that names none, by its number in ITU-T H.273."""
_MATRICES = {0, 1, 2, 3, 4, 5, 6, 7, 9}
"""Those that swscale applies."""
_OTHER_MATRICES = {
    8: "YCgCo",
    10: "BT.2020 constant luminance",
    11: "SMPTE ST 2085",
    12: "chromaticity-derived non-constant luminance",
    13: "chromaticity-derived constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}


class StreamInfo(msgspec.Struct, frozen=True):
    """How a stream's frames are coded. The size is that of a decoded frame, before rotation."""

    codec: str
    extradata: bytes | None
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
    def hdr(self) -> Hdr | None:
        return hdr_of(self.transfer, self.primaries, self.mastering)

    @property
    def bt601(self) -> bool:
        return self.colorspace in (UNTAGGED, 5, 6)  # BT.470BG, SMPTE 170M

    @property
    def full_range(self) -> bool:
        return self.color_range == 2 or self.pixel_format.startswith(("yuvj", "gray"))

    def at(self, frame: core.Frame) -> "StreamInfo":
        """The stream as it is at a later frame, whose size, format or colours may differ."""
        tags: dict[str, Any] = frame.tags
        if self.tags_hold and tags["transfer"] == UNTAGGED:
            del tags["transfer"], tags["primaries"]
        if self.tags_hold and self.hdr and tags["colorspace"] == UNTAGGED:
            del tags["colorspace"]  # HDR may be tagged in the container alone, as mkvmerge does it.
        check_matrix(tags.get("colorspace", UNTAGGED))
        return msgspec.structs.replace(self, **tags)


def check_matrix(matrix: int) -> None:
    if matrix not in _MATRICES:
        name = _OTHER_MATRICES.get(matrix, f"number {matrix}")
        raise BadData(f"has the colour matrix {name}, which is unsupported: convert it to BT.709")


class Clip(msgspec.Struct):
    """Packets in decoding order, from a keyframe to the last one that is needed."""

    info: StreamInfo
    packets: list[core.Packet]
    """Their file must stay open until they have been decoded."""
    ranks: list[int]
    """Each packet's place in display order."""
    wanted: list[int]
    """The ranks of the frames to keep, which may repeat."""
    times: list[float]
    """When each of those starts."""
    spare: list[bool]
    """For each packet, whether it needs no decoding unless another refers to it; or empty."""
    regular: bool
    """Whether each packet is one frame, and the packets had timestamps of their own."""
    false_keyframes: bool
    """Whether the file marks more keyframes than `packets` do."""
