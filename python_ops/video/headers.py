"""What the first bytes of a compressed frame say about it, without decoding it."""

import re
from collections.abc import Iterator

import av

from python_ops.video.clip import Picture

_START_CODE = re.compile(b"\0\0\1")
_MPEG_B_FRAME = re.compile(b"\0\0\1\0.[\x18-\x1f\x58-\x5f\x98-\x9f\xd8-\xdf]", re.S)
_B_FRAMES = {
    "mpeg1video": _MPEG_B_FRAME,
    "mpeg2video": _MPEG_B_FRAME,
    "mpeg4": re.compile(b"\0\0\1\xb6[\x80-\xbf]"),
}
TELLS_B_FRAMES = {"h264", *_B_FRAMES}
"""The codecs that `is_b_frame` knows."""

_H264_SLICE, _H264_IDR, _H264_SPS, _HEVC_SPS = 1, 5, 7, 33
_HEVC_IDR = 19, 20
_HEVC_SLICES = 32  # The types below this hold pixels.
# A slice begins with two Exp-Golomb numbers: its first block, here 0, and its type, 1 or 6 for B.
_H264_B_SLICE = {*range(0b1_010_0000, 0b1_011_0000), *range(0b1_00111_00, 0b1_01000_00)}


def is_b_frame(picture: Picture, packet: av.Packet) -> bool:
    if picture.codec != "h264":
        return bool(_B_FRAMES[picture.codec].search(memoryview(packet)))
    for unit in _units(picture, packet):
        if unit[0] & 31 == _H264_SLICE:
            return unit[1] in _H264_B_SLICE
    return False


def is_idr(picture: Picture, packet: av.Packet) -> bool:
    """Whether an H.264 or HEVC keyframe resets the decoder. That of an open GOP does not."""
    if picture.codec == "hevc":
        return any(unit[0] >> 1 in _HEVC_IDR for unit in _units(picture, packet))
    return any(unit[0] & 31 == _H264_IDR for unit in _units(picture, packet))


def is_shown(picture: Picture, packet: av.Packet) -> bool:
    """Whether a packet of VP8, or of VP9's first profile, is one new frame that is shown."""
    data = memoryview(packet)
    if picture.codec == "vp8":
        return bool(data[0] & 0x10)
    # Not an old frame shown again; and not several frames, which an index follows.
    return data[0] & 0b1010 == 0b0010 and data[-1] & 0xE0 != 0xC0


def is_reference(picture: Picture, packet: av.Packet) -> bool:
    """Whether other frames of an H.264 or HEVC stream may refer to this one."""
    units = _units(picture, packet)
    if picture.codec == "h264":
        return any(unit[0] & 31 in (_H264_SLICE, _H264_IDR) and unit[0] >> 5 for unit in units)
    # The even types up to 14 are those of frames that are no reference.
    return any(kind % 2 or kind > 14 for unit in units if (kind := unit[0] >> 1) < _HEVC_SLICES)


def temporal_layer(picture: Picture, packet: av.Packet) -> int:
    """Of an HEVC frame. Most streams have only layer 0."""
    return max((unit[1] & 7 for unit in _units(picture, packet)), default=1) - 1


def may_change_picture(picture: Picture, keyframe: av.Packet) -> bool:
    """False where a keyframe is sure to have the size and colours of the frames before it."""
    return picture.codec not in ("h264", "hevc") or any(_sequence_headers(picture, keyframe))


def own_sequence_headers(picture: Picture, keyframe: av.Packet) -> frozenset[bytes]:
    """The SPS units of an H.264 or HEVC keyframe, less those that repeat the container's."""
    units = (bytes(unit).partition(b"\0\0\1")[0] for unit in _sequence_headers(picture, keyframe))
    trimmed = (unit.rstrip(b"\0") for unit in units)
    return frozenset(unit for unit in trimmed if unit not in (picture.extradata or b""))


def _sequence_headers(picture: Picture, keyframe: av.Packet) -> Iterator[memoryview]:
    if picture.codec == "hevc":
        return (unit for unit in _units(picture, keyframe) if unit[0] >> 1 == _HEVC_SPS)
    return (unit for unit in _units(picture, keyframe) if unit[0] & 31 == _H264_SPS)


def _units(picture: Picture, packet: av.Packet) -> Iterator[memoryview]:
    """Each NAL unit of an H.264 or HEVC packet, two bytes of it at least. Where start codes
    separate them, each runs on to the packet's end, which saves searching for its own."""
    data, header = memoryview(packet), picture.extradata or b""
    width_at = 4 if picture.codec == "h264" else 21
    if len(header) <= width_at or header[0] != 1:
        for code in _START_CODE.finditer(data[:-2]):
            yield data[code.end() :]
        return
    place, width = 0, (header[width_at] & 3) + 1  # Each unit follows its length.
    while place + width + 2 <= len(data):
        start, length = place + width, int.from_bytes(data[place : place + width], "big")
        yield data[start : start + max(length, 2)]
        place = start + length
