"""What a compressed frame's bytes say about it, without decoding it.

The core reads the usual traits of each packet (csrc/headers.c). What is here serves NVDEC, which
reports no damage: it conceals what it can, or waits for a frame that never comes.
"""

from typing import Any, NamedTuple

from python_ops.media.video.clip import StreamInfo
from python_ops.media.video.core import core

TELLS_B_FRAMES = {"h264", "mpeg1video", "mpeg2video", "mpeg4"}
"""The codecs whose packets get the trait `B_FRAME`."""
_HOLE = bytes(256)
"""What a lost block of a disk or a download leaves. Compressed data is never so regular."""
_H264_SLICES, _HEVC_SLICES = range(1, 6), range(32)
_H264_SPS, _HEVC_SPS = 7, 33


class Codec(NamedTuple):
    """As much of a `StreamInfo` as is known before a frame has been decoded."""

    codec: str
    extradata: bytes | None


def is_keyframe(stream: Codec | StreamInfo, packet: Any) -> bool | None:
    """By the frame's own type, whatever its container says. None where only decoding tells."""
    traits = core.header_traits(stream.codec, stream.extradata, packet)
    return True if traits & core.TRUE_KEYFRAME else False if traits & core.NO_KEYFRAME else None


def is_idr(packet: core.Packet) -> bool:
    """Whether an H.264 or HEVC keyframe resets the decoder. That of an open GOP does not."""
    return bool(packet.traits & core.IDR)


def may_change_picture(info: StreamInfo, keyframe: core.Packet) -> bool:
    """False where a keyframe is sure to have the size and colours of the frames before it."""
    return info.codec not in ("h264", "hevc") or bool(keyframe.traits & core.SEQUENCE_HEADER)


def own_sequence_headers(info: StreamInfo, keyframe: core.Packet) -> frozenset[bytes]:
    """The SPS units of an H.264 or HEVC keyframe, less those that repeat the container's."""
    if not keyframe.traits & core.SEQUENCE_HEADER:
        return frozenset()
    sps = _H264_SPS if info.codec == "h264" else _HEVC_SPS
    units = (unit.rstrip(b"\0") for unit in _units(info, bytes(keyframe)))
    found = (unit for unit in units if unit and _unit_type(info, unit) == sps)
    return frozenset(unit for unit in found if unit not in (info.extradata or b""))


def is_well_framed(info: StreamInfo, packet: core.Packet) -> bool:
    """Whether a packet is framed as its codec demands."""
    data = bytes(packet)
    if info.codec in ("h264", "hevc"):
        return _has_sound_units(info, data)
    if _HOLE in data:
        return False
    if info.codec == "vp8":  # Its tag has the size of the first partition.
        fits = int.from_bytes(data[:3], "little") >> 5 < len(data)
        return fits and (not packet.is_keyframe or data[3:6] == b"\x9d\x01\x2a")
    if info.codec == "vp9":  # the frame marker, and a keyframe's sync code
        return data[0] >> 6 == 2 and (not packet.is_keyframe or data[1:4] == b"\x49\x83\x42")
    if info.codec == "mpeg4":
        return b"\0\0\1\xb6" in data  # the start code of a frame
    return data.startswith(b"\xff\xd8")  # JPEG


def _has_sound_units(info: StreamInfo, data: bytes) -> bool:
    """The NAL units must fill the packet exactly, and one must hold a slice of the frame."""
    units = _units(info, data)
    # Encoders escape three zeros within a unit, and its first bit is always 0.
    if not all(unit and unit[0] < 128 and b"\0\0\0" not in unit for unit in units):
        return False
    slices = _H264_SLICES if info.codec == "h264" else _HEVC_SLICES
    return any(_unit_type(info, unit) in slices for unit in units)


def _unit_type(info: StreamInfo, unit: bytes) -> int:
    return unit[0] & 31 if info.codec == "h264" else unit[0] >> 1


def _units(info: StreamInfo, data: bytes) -> list[bytes]:
    """A packet's NAL units, or none if their lengths do not add up."""
    header, offset = info.extradata or b"", 4 if info.codec == "h264" else 21
    if len(header) <= offset or header[0] != 1:  # Start codes of 3 or 4 bytes separate them.
        before, *units = data.split(b"\0\0\1")
        return [] if any(before) else [unit.removesuffix(b"\0") for unit in units]
    units, end, length_bytes = [], 0, (header[offset] & 3) + 1
    while end < len(data):
        start = end + length_bytes
        end = start + int.from_bytes(data[end:start], "big")
        units.append(data[start:end])
    return units if end == len(data) else []
