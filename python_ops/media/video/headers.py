"""What the first bytes of a compressed frame say about it, without decoding it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import av

from python_ops.media.video.clip import StreamInfo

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
_HEVC_IDR, _HEVC_KEYFRAMES = (19, 20), range(16, 22)
_HEVC_SLICES = 32  # The types below this hold pixels.
# A slice begins with two Exp-Golomb numbers: its first block, here 0, and its type, 1 or 6 for B.
_H264_B_SLICE = {*range(0b1_010_0000, 0b1_011_0000), *range(0b1_00111_00, 0b1_01000_00)}
_H264_I_SLICE = {*range(0b1_011_0000, 0b1_100_0000), 0b1_0001000, 0b1_0001010}  # 2, 7 or 9
_MPEG_TYPE = re.compile(b"\0\0\1\0.(.)", re.S)
_MPEG4_TYPE = re.compile(b"\0\0\1\xb6(.)", re.S)
_AV1_FRAME_HEADERS = 3, 6
_PLACEHOLDER_BYTES = 9


class Codec(NamedTuple):
    """As much of a `StreamInfo` as is known before a frame has been decoded."""

    codec: str
    extradata: bytes | None


def is_keyframe(stream: Codec | StreamInfo, packet: av.Packet) -> bool | None:
    """By the frame's own type, whatever its container says. None where only decoding tells."""
    data = memoryview(packet)
    match stream.codec:
        case "h264":
            return _is_h264_keyframe(stream, packet)
        case "hevc":
            kinds = (unit[0] >> 1 for unit in _units(stream, packet))
            return next((kind in _HEVC_KEYFRAMES for kind in kinds if kind < _HEVC_SLICES), None)
        case "vp8":
            return not data[0] & 1
        case "vp9":  # Two bits follow the profile: an old frame is shown; it is no keyframe.
            return not data[0] & (0b0110 if data[0] & 0x30 == 0x30 else 0b1100)
        case "av1":
            return _is_av1_keyframe(data) or None
        case "mpeg1video" | "mpeg2video":
            found = _MPEG_TYPE.search(data)
            return False if found and found[1][0] >> 3 & 7 != 1 else None
        case "mpeg4":
            found = _MPEG4_TYPE.search(data)
            return False if found and found[1][0] >> 6 else None
    return None


def _is_h264_keyframe(stream: Codec | StreamInfo, packet: av.Packet) -> bool | None:
    """Frames after an I-frame that is no IDR may still refer to those before it."""
    for unit in _units(stream, packet):
        if unit[0] & 31 == _H264_IDR:
            return True
        if unit[0] & 31 == _H264_SLICE:
            return None if unit[1] < 0x80 or unit[1] in _H264_I_SLICE else False
    return None


def _is_av1_keyframe(data: memoryview) -> bool:
    """Whether the first frame among a packet's units is a new keyframe that is shown at once."""
    place = 0
    while place < len(data) and data[place] & 2:  # The unit's size follows its header.
        kind, size = data[place] >> 3 & 15, 0
        place += 2 if data[place] & 4 else 1
        for count, byte in enumerate(data[place : place + 8]):
            size, place = size | (byte & 127) << 7 * count, place + 1
            if byte < 128:
                break
        if kind in _AV1_FRAME_HEADERS:
            return place < len(data) and data[place] >> 4 == 1
        place += size
    return False


def is_b_frame(info: StreamInfo, packet: av.Packet) -> bool:
    if info.codec != "h264":
        return bool(_B_FRAMES[info.codec].search(memoryview(packet)))
    for unit in _units(info, packet):
        if unit[0] & 31 == _H264_SLICE:
            return unit[1] in _H264_B_SLICE
    return False


def is_idr(info: StreamInfo, packet: av.Packet) -> bool:
    """Whether an H.264 or HEVC keyframe resets the decoder. That of an open GOP does not."""
    if info.codec == "hevc":
        return any(unit[0] >> 1 in _HEVC_IDR for unit in _units(info, packet))
    return any(unit[0] & 31 == _H264_IDR for unit in _units(info, packet))


def is_shown(info: StreamInfo, packet: av.Packet) -> bool:
    """Whether a packet of VP8, or of VP9's first profile, is one new frame that is shown."""
    data = memoryview(packet)
    if info.codec == "vp8":
        return bool(data[0] & 0x10)
    # Not an old frame shown again; and not several frames, which an index follows.
    return data[0] & 0b1010 == 0b0010 and data[-1] & 0xE0 != 0xC0


def may_lack_frames(info: StreamInfo, packets: list[av.Packet]) -> bool:
    """Whether some of these packets may give no frame. VP8 has frames that are never shown, and
    DivX and Xvid write placeholders for frames that they drop or delay."""
    if info.codec == "vp8":
        return not all(is_shown(info, packet) for packet in packets)
    return info.codec == "mpeg4" and any(p.size <= _PLACEHOLDER_BYTES for p in packets)


def is_reference(info: StreamInfo, packet: av.Packet) -> bool:
    """Whether other frames of an H.264 or HEVC stream may refer to this one."""
    units = _units(info, packet)
    if info.codec == "h264":
        return any(unit[0] & 31 in (_H264_SLICE, _H264_IDR) and unit[0] >> 5 for unit in units)
    # The even types up to 14 are those of frames that are no reference.
    return any(kind % 2 or kind > 14 for unit in units if (kind := unit[0] >> 1) < _HEVC_SLICES)


def temporal_layer(info: StreamInfo, packet: av.Packet) -> int:
    """Of an HEVC frame. Most streams have only layer 0."""
    return max((unit[1] & 7 for unit in _units(info, packet)), default=1) - 1


def may_change_picture(info: StreamInfo, keyframe: av.Packet) -> bool:
    """False where a keyframe is sure to have the size and colours of the frames before it."""
    return info.codec not in ("h264", "hevc") or any(_sequence_headers(info, keyframe))


def own_sequence_headers(info: StreamInfo, keyframe: av.Packet) -> frozenset[bytes]:
    """The SPS units of an H.264 or HEVC keyframe, less those that repeat the container's."""
    units = (bytes(unit).partition(b"\0\0\1")[0] for unit in _sequence_headers(info, keyframe))
    trimmed = (unit.rstrip(b"\0") for unit in units)
    return frozenset(unit for unit in trimmed if unit not in (info.extradata or b""))


def _sequence_headers(info: StreamInfo, keyframe: av.Packet) -> Iterator[memoryview]:
    if info.codec == "hevc":
        return (unit for unit in _units(info, keyframe) if unit[0] >> 1 == _HEVC_SPS)
    return (unit for unit in _units(info, keyframe) if unit[0] & 31 == _H264_SPS)


def length_bytes(info: Codec | StreamInfo) -> int:
    """Of the length before each NAL unit of H.264 or HEVC; 0 where start codes separate them."""
    header, place = info.extradata or b"", 4 if info.codec == "h264" else 21
    return (header[place] & 3) + 1 if len(header) > place and header[0] == 1 else 0


def _units(info: Codec | StreamInfo, packet: av.Packet) -> Iterator[memoryview]:
    """Each NAL unit of an H.264 or HEVC packet, two bytes of it at least. Where start codes
    separate them, each runs on to the packet's end, which saves searching for its own."""
    data, width = memoryview(packet), length_bytes(info)
    if not width:
        for code in _START_CODE.finditer(data[:-2]):
            yield data[code.end() :]
        return
    place = 0
    while place + width + 2 <= len(data):
        start, length = place + width, int.from_bytes(data[place : place + width], "big")
        yield data[start : start + max(length, 2)]
        place = start + length
