"""FLAC files: decoding a whole one quickly, and checking that its header and frame numbers hold.

libsndfile seeks by the numbers that frames carry, and stops at the header's length. Trimming or
joining files without encoding them again leaves both as they were, and so wrong.
"""

import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import miniaudio
import numpy as np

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


def decode_whole(data: bytes, frames: int, channels: int) -> np.ndarray | None:
    """(frames, channels) int16, by dr_flac, which is faster than libsndfile. None on any doubt.

    dr_flac silently skips a damaged block, so only the whole file's length reveals one. It is
    called directly, because miniaudio's wrappers put no limit on how much they decode.
    """
    lib, ffi = miniaudio.lib, miniaudio.ffi
    # The buffer must fit the channels that dr_flac finds in the first header.
    if data[:4] != b"fLaC" or data[4] & 127 or (data[20] >> 1 & 7) + 1 != channels:
        return None
    samples = np.empty((frames + 1, channels), np.int16)
    if not (decoder := lib.ma_dr_flac_open_memory(data, len(data), ffi.NULL)):
        return None
    try:
        out = ffi.from_buffer("short[]", samples)
        found = lib.ma_dr_flac_read_pcm_frames_s16(decoder, len(samples), out)
    finally:
        lib.ma_dr_flac_close(decoder)
    return samples[:frames] if found == frames else None


def is_misnumbered(extent: Extent, total: int) -> bool:
    """True unless the frames count from 0 up to `total` samples, judged at a few places.

    A file that is merely damaged or cut off is not misnumbered: its decoder is to report that.
    """
    start = _first_frame(extent)
    if start + _LONGEST_HEADER > extent.size:
        return False
    info, reference = extent.read(8, 10), extent.read(start, _LONGEST_HEADER)
    block, largest = int.from_bytes(info[2:4], "big"), int.from_bytes(info[7:10], "big")
    first = _samples_of(reference, reference, block) if _SYNC.match(reference) else None
    if first is None:
        return False
    window = min(max(largest, 4096) + _LONGEST_HEADER if largest else 65536, extent.size - start)

    def frames_at(position: int) -> Iterator[_Frame]:
        data = extent.read(position, window)
        for offset in (match.start() for match in _SYNC.finditer(data)):
            if samples := _samples_of(data[offset : offset + _LONGEST_HEADER], reference, block):
                yield _Frame(*samples, position + offset)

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
    """Each frame ends with its CRC, so the CRC of whole frames is 0. Zeros must not pass too."""
    return not _crc(frames, 0x8005, 16) and any(frames[-16:])


def _first_frame(extent: Extent) -> int:
    """The offset of what follows the metadata blocks."""
    position, is_last = 4, False
    while not is_last and position + 4 <= extent.size:
        header = extent.read(position, 4)
        is_last = header[0] >= 128 or not any(header)
        position += 4 + int.from_bytes(header[1:], "big")
    return position


def _samples_of(header: bytes, reference: bytes, block: int) -> tuple[int, int] | None:
    """The first sample of the frame that starts with these bytes, and the one after its last.

    None if they only look like a frame: a real one has a checksum, and the rate and sample size of
    the file's first frame, `reference`. The layout is that of RFC 9639, section 9.1.
    """
    if len(header) < 6 or (header[2] ^ reference[2]) & 15 or (header[3] ^ reference[3]) & 15:
        return None
    # The number is coded like UTF-8: the leading ones of its first byte count its bytes.
    ones = 8 - (header[4] ^ 255).bit_length()
    number, position = header[4] & (127 >> ones), 4 + max(1, ones)
    for byte in header[5:position]:
        number = number << 6 | byte & 63
    size_code, rate_code = divmod(header[2], 16)
    size = _BLOCK_SIZES[size_code]
    if width := {6: 1, 7: 2}.get(size_code, 0):
        size = int.from_bytes(header[position : position + width], "big") + 1
    position += width + {12: 1, 13: 2, 14: 2}.get(rate_code, 0)
    if not size or position >= len(header) or header[position] != _crc(header[:position], 7, 8):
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
