"""Whether a packet is framed as its codec demands, which can be told without decoding it.

NVDEC reports no damage: it conceals what it can, or waits for a frame that never comes. So a clip
with a suspect packet is left to the host, whose decoder says what is wrong.
"""

import av

from python_ops.media.video.clip import StreamInfo
from python_ops.media.video.headers import length_bytes

_HOLE = bytes(256)
"""What a lost block of a disk or a download leaves. Compressed data is never so regular."""
_H264_SLICES, _HEVC_SLICES = range(1, 6), range(32)


def is_well_framed(info: StreamInfo, packet: av.Packet) -> bool:
    data = bytes(packet)
    if info.codec in ("h264", "hevc"):
        return _has_sound_units(info, data)
    if not data or _HOLE in data:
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
    units = _split(info, data)
    # Encoders escape three zeros within a unit, and its first bit is always 0.
    if not all(unit and unit[0] < 128 and b"\0\0\0" not in unit for unit in units):
        return False
    if info.codec == "h264":
        return any(unit[0] & 31 in _H264_SLICES for unit in units)
    return any(unit[0] >> 1 in _HEVC_SLICES for unit in units)


def _split(info: StreamInfo, data: bytes) -> list[bytes]:
    """A packet's NAL units, or none if their lengths do not add up."""
    width = length_bytes(info)
    if not width:  # A start code has 3 or 4 bytes.
        before, *units = data.split(b"\0\0\1")
        return [] if any(before) else [unit.removesuffix(b"\0") for unit in units]
    units, place = [], 0
    while place < len(data):
        start = place + width
        place = start + int.from_bytes(data[place:start], "big")
        units.append(data[start:place])
    return units if place == len(data) else []
