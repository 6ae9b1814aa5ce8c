"""Entering Ogg and Matroska midway, by showing FFmpeg the headers and then the wanted bytes.

Its own seek reads a WebM without cues from the start, and keeps the first headers of a chained Ogg.
"""

import struct

from python_ops.errors import BadData
from python_ops.storage.extents import Extent

_MATROSKA = b"\x1aE\xdf\xa3"
_CLUSTER = b"\x1fC\xb6u"
_OPEN_CLUSTER = _CLUSTER + b"\xff\xe7\x81\x00"  # of unknown size, at time 0
_SIMPLE_BLOCK = 0xA3
_SEARCHED = 4 * 2**20
_OGG_PAGE = struct.Struct("<4sxBq12xB")
_OGG_BEGINS_STREAM = 2

Header = tuple[int, int]
"""The offsets of a header's first byte, and of the one after its last."""


class Splice(Extent):
    """The bytes `head`, and then those of `extent` from `start` on."""

    def __init__(self, head: bytes, extent: Extent, start: int) -> None:
        self._head, self._extent = head, extent
        self.shift = start - len(head)
        """Added to an offset here, it gives the offset in `extent`."""
        self.size = extent.size - self.shift
        self.failure: Exception | None = None
        """Of a read. FFmpeg may take one for the end of the file, or for damage."""

    def read(self, offset: int, size: int) -> bytes:
        data = self._head[offset : offset + size]
        if len(data) == size:
            return data
        try:
            return data + self._extent.read(offset + len(data) + self.shift, size - len(data))
        except (BadData, OSError) as error:
            self.failure = error
            raise


def find_headers(extent: Extent, first_packet: int) -> list[Header]:
    """One for Matroska, one for each link of an Ogg chain, and none for other containers."""
    magic = extent.read(0, min(4, extent.size))
    if magic == _MATROSKA and first_packet > 0:
        start = max(0, first_packet - _SEARCHED)
        found = extent.read(start, first_packet - start).rfind(_CLUSTER)
        return [(0, start + found)] if found >= 0 else []
    return _ogg_headers(extent) if magic == b"OggS" else []


def _ogg_headers(extent: Extent) -> list[Header]:
    headers, place, start = [], 0, None
    while place + _OGG_PAGE.size <= extent.size:
        page = extent.read(place, min(_OGG_PAGE.size + 255, extent.size - place))
        magic, flags, granule, segments = _OGG_PAGE.unpack_from(page)
        if magic != b"OggS":
            break
        if flags & _OGG_BEGINS_STREAM and start is None:
            start = place
        elif granule > 0 and start is not None:  # the first page with sound
            headers.append((start, place))
            start = None
        place += _OGG_PAGE.size + segments + sum(page[_OGG_PAGE.size :][:segments])
    return headers


def splice_at(extent: Extent, headers: list[Header], position: int) -> Splice | None:
    """A file that begins with the packet which FFmpeg reported at `position`."""
    start, stop = max((header for header in headers if header[1] <= position), default=(0, 0))
    head = extent.read(start, stop - start)
    if not head.startswith(_MATROSKA):
        return Splice(head, extent, position) if head else None
    # The position is that of a block's content. Before it stand its type and its size, whose first
    # byte tells its own width by its leading zeros.
    before = extent.read(position - 9, 9)
    for width in range(1, 9):
        if before[-width - 1] == _SIMPLE_BLOCK and before[-width].bit_length() == 9 - width:
            return Splice(head + _OPEN_CLUSTER, extent, position - width - 1)
    return None
