"""Whether a FLAC file's header and frame numbers describe its content.

libsndfile seeks by the numbers that frames carry, and stops at the header's length. Trimming or
joining files without encoding them again leaves both as they were, and so wrong.
"""

import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from python_ops.storage.extents import Extent

_SYNC = re.compile(rb"\xff[\xf8\xf9]")
_PROBES = 8
_LONGEST_HEADER = 16
_BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << n for n in range(8)))


class _Frame(NamedTuple):
    first: int
    stop: int
    """The sample after its last."""
    offset: int


def is_misnumbered(extent: Extent, total: int) -> bool:
    """True unless the frames count from 0 up to `total` samples, judged at a few places.

    A file that is merely damaged or cut off is not misnumbered: its decoder is to report that.
    """
    start = _first_frame(extent)
    if start + _LONGEST_HEADER > extent.size:
        return False
    info, model = extent.read(8, 10), extent.read(start, _LONGEST_HEADER)
    block, largest = int.from_bytes(info[2:4], "big"), int.from_bytes(info[7:10], "big")
    first = _samples_of(model, model, block) if _SYNC.match(model) else None
    if first is None:
        return False
    window = min(max(largest, 4096) + _LONGEST_HEADER if largest else 65536, extent.size - start)

    def frames_at(place: int) -> Iterator[_Frame]:
        data = extent.read(place, window)
        for offset in (match.start() for match in _SYNC.finditer(data)):
            if samples := _samples_of(data[offset : offset + _LONGEST_HEADER], model, block):
                yield _Frame(*samples, place + offset)

    tail = list(frames_at(extent.size - window))
    if first[0] != 0 or not tail:
        return True
    last, step = tail[-1], (extent.size - window - start) / _PROBES
    probed = (next(frames_at(start + int(n * step)), None) for n in range(1, _PROBES))
    if any(later < earlier for earlier, later in pairwise([*filter(None, probed), last])):
        return True
    if last.stop >= total:
        return last.stop > total
    return is_intact(extent.read(last.offset, extent.size - last.offset))


def is_intact(frames: bytes) -> bool:
    """Each frame ends with its checksum, which brings the sum to 0. So would a run of zeros."""
    return not _crc(frames, 0x8005, 16) and any(frames[-16:])


def _first_frame(extent: Extent) -> int:
    """The offset of what follows the metadata blocks."""
    place, is_last = 4, False
    while not is_last and place + 4 <= extent.size:
        header = extent.read(place, 4)
        is_last = header[0] >= 128 or not any(header)
        place += 4 + int.from_bytes(header[1:], "big")
    return place


def _samples_of(header: bytes, model: bytes, block: int) -> tuple[int, int] | None:
    """The first sample of the frame that starts with these bytes, and the one after its last.

    None if they only look like a frame: a real one has a checksum, and the rate and sample size of
    `model`. The layout is that of RFC 9639, section 9.1.
    """
    if len(header) < 6 or (header[2] ^ model[2]) & 15 or (header[3] ^ model[3]) & 15:
        return None
    # The number is coded like UTF-8: the leading ones of its first byte count its bytes.
    ones = 8 - (header[4] ^ 255).bit_length()
    number, place = header[4] & (127 >> ones), 4 + max(1, ones)
    for byte in header[5:place]:
        number = number << 6 | byte & 63
    size_code, rate_code = divmod(header[2], 16)
    size = _BLOCK_SIZES[size_code]
    if width := {6: 1, 7: 2}.get(size_code, 0):
        size = int.from_bytes(header[place : place + width], "big") + 1
    place += width + {12: 1, 13: 2, 14: 2}.get(rate_code, 0)
    if not size or place >= len(header) or header[place] != _crc(header[:place], 7, 8):
        return None
    first = number if header[1] & 1 else number * block  # It counts samples, or frames.
    return first, first + size


def _crc(data: bytes, polynomial: int, bits: int) -> int:
    table, crc, mask = _crc_table(polynomial, bits), 0, (1 << bits) - 1
    for byte in data:
        crc = (crc << 8 & mask) ^ table[crc >> bits - 8 ^ byte]
    return crc


@cache
def _crc_table(polynomial: int, bits: int) -> list[int]:
    table = [byte << bits - 8 for byte in range(256)]
    for _ in range(8):
        table = [crc << 1 ^ (polynomial | 1 << bits if crc >> bits - 1 else 0) for crc in table]
    return table
