"""What a container's outermost structure says, where FFmpeg does not pass it on."""

import itertools
import re
import struct

from python_ops.errors import BadData
from python_ops.storage.extents import Extent

_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_MOST_BOXES = 64
_SEARCHED_BYTES = 4 * 1024 * 1024
_CODEC_NAME = re.compile(
    rb"vmhd.{0,300}?stsd.{12}([ -~]{4})"  # MP4
    rb"|strh.{4}vids([ -~]{4})"  # AVI
    rb"|\x86[\x80-\xff](V_[A-Z0-9/_]+)",  # Matroska
    re.S,
)


def has_one_index(extent: Extent, format_name: str, pixel_format: str | None) -> bool:
    """Whether a seek is sure to find the packets that reading on would find, just as they are."""
    if format_name.startswith("mov,"):
        return _mp4_has_one_index(extent)
    if format_name.startswith("matroska,"):
        return _matroska_has_one_index(extent)
    return format_name == "avi" and pixel_format != "pal8"  # Its index lacks changes of palette.


def _mp4_has_one_index(extent: Extent) -> bool:
    """False if it comes in fragments. A file whose frames are not all there is refused."""
    place = 0
    for _ in range(_MOST_BOXES):
        if place + 16 > extent.size:
            break
        size, name, long_size = struct.unpack(">I4sQ", extent.read(place, 16))
        size = long_size if size == 1 else size
        if name == b"moof":
            return False
        if name == b"mdat" and place + size > extent.size:
            raise BadData(
                f"is cut off: it has {extent.size} bytes, but declares frames up to byte "
                f"{place + size}"
            )
        if size < 8:  # It runs to the end of the file.
            break
        place += size
    return True


def _matroska_has_one_index(extent: Extent) -> bool:
    """False if it was recorded live, or if another file follows its end."""
    head = extent.read(0, min(extent.size, 256))
    before, found, after = head.partition(_MATROSKA_SEGMENT)
    if not after or not after[0]:
        return False
    width = 9 - after[0].bit_length()  # The first set bit ends the count of the size's bytes.
    size = int.from_bytes(after[:width], "big") - (1 << 7 * width)
    return len(before + found) + width + size == extent.size


def counter_jumps(extent: Extent, pid: int, start: int, stop: int) -> list[int] | None:
    """Where the packet counter of one stream jumps, in the transport packets that begin from byte
    `start` to byte `stop`. None if the bytes are not such packets."""
    content = extent.read(start, min(stop + 192, extent.size) - start)
    for width, prefix in (188, 0), (192, 4):  # Blu-ray and camcorders put a time before each.
        places = range(prefix, len(content) - 187, width)
        if places and all(content[place] == 0x47 for place in places):
            counters = [
                (start + place - prefix, content[place + 3] & 15)
                for place in places
                if int.from_bytes(content[place + 1 : place + 3], "big") & 0x1FFF == pid
                and content[place + 3] & 0x10  # Only packets with a payload count.
            ]
            pairs = itertools.pairwise(counters)
            return [place for (_, before), (place, now) in pairs if now != (before + 1) % 16]
    return None


def codec_name(extent: Extent) -> str | None:
    """The container's own name for its video codec, for one that FFmpeg has no decoder for."""
    size = min(extent.size, _SEARCHED_BYTES)
    for start in 0, extent.size - size:
        if match := _CODEC_NAME.search(extent.read(start, size)):
            return match[match.lastindex or 0].decode()
    return None
