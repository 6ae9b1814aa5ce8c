"""Places inside a deflate stream from which inflating can start.

A block can be inflated on its own, given the 32 KiB of output before it. ISA-L does not say where
blocks begin, so those that begin on a whole byte, one in eight, are recognised by their header.
That is a guess. It is proved by inflating the member through every restart and checking its CRC.
"""

import zipfile
from functools import cache

import msgspec
import numpy as np
from isal import igzip_lib, isal_zlib

HISTORY_BYTES = 32 * 1024
SPACING_BYTES = 640 * 1024
"""Of input, at least. So the restarts take under 5% of a file's size."""
TRIAL_BYTES = 64 * 1024
"""Of input, which is some blocks. Chance bytes that pass for a header fail at the next one."""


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


def find_block(data: bytes) -> int | None:
    """Where in `data` a block seems to begin, with TRIAL_BYTES after it."""
    if len(data) <= TRIAL_BYTES:
        return None
    # RFC 1951, 3.2.7: the bits 0, 0, 1 open a dynamic block that is not the last. Bits 13 to 16
    # count the three-bit code lengths that follow them, which must make a complete code.
    octets = np.frombuffer(data, np.uint8)
    places = np.flatnonzero(octets[:-TRIAL_BYTES] & 7 == 4)
    words = np.ndarray(len(data) - 7, "<i8", data, strides=(1,))
    bits = 3 * (4 + (words[places] >> 13 & 15))
    lengths = words[places + 2] >> 1 & (1 << bits) - 1
    filled = sum(_code_space()[lengths >> shift & 0x7FFF] for shift in range(0, 60, 15))
    blank = Restart(0, 0, bytes(HISTORY_BYTES))
    for place in places[filled == 128].tolist():
        inflater = blank.inflater()
        try:
            inflater.decompress(memoryview(data)[place : place + TRIAL_BYTES], 16 * TRIAL_BYTES)
        except isal_zlib.IsalError:  # type: ignore[misc]
            continue
        if not inflater.eof:
            return place
    return None


@cache
def _code_space() -> np.ndarray:
    """For five code lengths, the 128ths of all codes that they take."""
    lengths = np.arange(1 << 15)[:, None] >> np.arange(0, 15, 3) & 7
    return ((128 >> lengths) * (lengths > 0)).sum(1).astype(np.int16)
