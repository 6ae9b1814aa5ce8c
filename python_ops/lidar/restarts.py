"""Places inside a deflate stream from which inflating can start.

A block can be inflated on its own, given the 32 KiB of output before it. ISA-L does not say where
blocks begin, so those that begin on a whole byte, one in eight, are recognised by their header.
That is a guess. It is proved by inflating the member through every restart and checking its CRC.
"""

import zipfile
import zlib
from functools import cache

import msgspec
import numpy as np
from isal import igzip_lib, isal_zlib

HISTORY_BYTES = 32 * 1024
SPACING_BYTES = 640 * 1024
"""Of input, at least. So the restarts take under 5% of a file's size."""
HEADER_BYTES = 320
"""No block's header is longer."""
_BLANK = bytes(HISTORY_BYTES)


class Restart(msgspec.Struct, array_like=True):
    taken: int
    """The input before it; `position` is the output before it."""
    position: int
    history: bytes

    def inflater(self) -> igzip_lib.IgzipDecompressor:
        return igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_DEFLATE, zdict=self.history)


Restarts = dict[str, list[Restart]]
"""By `key_of` a member."""


def key_of(info: zipfile.ZipInfo) -> str:
    """It changes with the content, for a remote file that is replaced while we run."""
    return f"{info.filename} {info.CRC} {info.compress_size}"


def dump(restarts: Restarts) -> bytes:
    data = msgspec.msgpack.encode(restarts)
    return data + isal_zlib.crc32(data).to_bytes(4, "little")


def load(data: bytes) -> Restarts:
    """None of them if a byte has changed: a wrong history would give wrong ranges unnoticed."""
    body = memoryview(data)[:-4]
    if not body or isal_zlib.crc32(body) != int.from_bytes(data[-4:], "little"):
        return {}
    return msgspec.msgpack.decode(body, type=Restarts)


def find_block(data: memoryview) -> int | None:
    """Where in `data` a block seems to begin, with HEADER_BYTES after it."""
    if len(data) <= HEADER_BYTES:
        return None
    # RFC 1951, 3.2.7: the bits 0, 0, 1 open a dynamic block that is not the last. Bits 8 to 12
    # count its distance codes. Nearly every block of ranges looks back over 16 KiB, which takes 29
    # or 30 of them, so that these two tests leave one byte in 128.
    octets = np.frombuffer(data, np.uint8)
    first, second = octets[:-HEADER_BYTES], octets[1 : 1 - HEADER_BYTES]
    places = np.flatnonzero((first & 7 == 4) & (second & 30 == 28))
    # Bits 13 to 16 count the three-bit code lengths that follow, which must make a complete code.
    words = np.ndarray(len(data) - 7, "<i8", data, strides=(1,))
    bits = 3 * (4 + (words[places] >> 13 & 15))
    lengths = words[places + 2] >> 1 & (1 << bits) - 1
    filled = sum(_code_space()[lengths >> shift & 0x7FFF] for shift in range(0, 60, 15))
    for place in places[filled == 128].tolist():
        try:  # Unlike ISA-L, zlib refuses a header unless all of its codes are complete.
            zlib.decompressobj(-15, _BLANK).decompress(data[place : place + HEADER_BYTES], 1)
        except zlib.error:
            continue
        return place
    return None


@cache
def _code_space() -> np.ndarray:
    """For five code lengths, the 128ths of all codes that they take."""
    lengths = np.arange(1 << 15)[:, None] >> np.arange(0, 15, 3) & 7
    return ((128 >> lengths) * (lengths > 0)).sum(1).astype(np.int16)
