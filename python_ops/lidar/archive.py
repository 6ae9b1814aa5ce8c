"""A zip file's members as streams that can stop early."""

import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from isal import isal_zlib

from python_ops.errors import EXHAUSTED, BadData, CacheError
from python_ops.lidar.inflate import Inflater, Surveyor
from python_ops.lidar.restarts import Restarts, key_of
from python_ops.storage.extents import Extent

_PIECE_BYTES = 512 * 1024  # A sweep. Larger pieces leave the CPU's cache and cost page faults.
_ZIP_ERRORS = (
    zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, NotImplementedError, EOFError,
    OSError, ValueError, OverflowError,
)  # fmt: skip


@contextmanager
def _zip_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        if isinstance(error, CacheError) or getattr(error, "errno", None) in EXHAUSTED:
            raise
        raise BadData(f"{failure}: {error}") from None


class Archive:
    def __init__(self, extent: Extent) -> None:
        self.extent = extent
        self.restarts: Restarts = {}
        """A stream skips by those of its member. One that checks its CRC fills an empty list."""
        self.surveyed_share = 1.0
        """Restarts are looked for in this much of a member, from its start."""
        with _zip_errors("is cut off or not an NPZ file"):
            self.zip = zipfile.ZipFile(extent.file())

    def stream(self, info: zipfile.ZipInfo, check: bool) -> "MemberReader":
        return MemberReader(self, info, check)


class MemberReader:
    """One member from its start. With `check`, `finish` reads the rest and compares the CRC."""

    def __init__(self, archive: Archive, info: zipfile.ZipInfo, check: bool) -> None:
        self._extent, self._info, self._check = archive.extent, info, check
        self._name, self.position, self._crc = info.filename.removesuffix(".npy"), 0, 0
        header = self._extent.read(info.header_offset, 30)
        if header[:4] != b"PK\x03\x04" or info.flag_bits & 1:
            raise BadData(f"{self._name} has a damaged header, or is encrypted")
        self._start = info.header_offset + 30 + sum(struct.unpack_from("<HH", header, 26))
        self._stored = info.compress_type == zipfile.ZIP_STORED
        self.direct = self._stored and not check
        """Whether bytes can be taken from the file as they are, and the rest passed over."""
        self._restarts = archive.restarts.get(key_of(info))
        self._inflater: Inflater | None = None
        self._other = None
        if info.compress_type == zipfile.ZIP_DEFLATED:
            span, found = (self._extent, self._start, info.compress_size), self._restarts
            if check and found == []:
                until = int(info.file_size * archive.surveyed_share)
                self._inflater = Surveyor(*span, found, until)
            else:
                self._inflater = Inflater(*span)
        elif not self._stored:
            with _zip_errors(f"{self._name} cannot be unpacked"):
                self._other = archive.zip.open(info)
        # Deflate shrinks by 1032 to 1 at most, so a larger claim is false.
        most = info.compress_size * (1 if self._stored else 1100 if self._inflater else 2**30)
        if info.file_size > most or self._start + info.compress_size > self._extent.size:
            raise BadData(f"{self._name} declares {info.file_size} bytes, more than the file holds")

    @property
    def remaining(self) -> int:
        return self._info.file_size - self.position

    def compressed(self) -> tuple[int, bytes]:
        """The member as the file holds it: its method of compression, and its bytes."""
        return self._info.compress_type, self._extent.read(self._start, self._info.compress_size)

    def read(self, size: int) -> bytes:
        return b"".join(self.pieces(size))

    def read_into(self, buffer: memoryview) -> None:
        if self.direct:
            self._extent.read_into(self._start + self.position, buffer)
            self.position += len(buffer)
            return
        target, done = np.frombuffer(buffer, np.uint8), 0
        for piece in self.pieces(len(buffer)):  # NumPy copies without the GIL.
            target[done : done + len(piece)] = np.frombuffer(piece, np.uint8)
            done += len(piece)

    def skip(self, size: int) -> None:
        if self.direct:
            self.position += size
            return
        goal = self.position + size
        near = [r for r in self._restarts or () if self.position < r.position <= goal]
        if near and self._inflater and not self._check:
            self._inflater.jump(near[-1])
            self.position = near[-1].position
        for _ in self.pieces(goal - self.position):
            pass

    def finish(self) -> None:
        if self._check:
            self.skip(self.remaining)
            if self._crc != self._info.CRC:
                raise BadData(
                    f"{self._name} is damaged: its CRC is {self._crc:08x}, not {self._info.CRC:08x}"
                )

    def pieces(self, size: int) -> Iterator[bytes]:
        if size > self.remaining:
            raise BadData(f"{self._name} is cut off")
        while size:
            most = min(size, _PIECE_BYTES)
            if self._inflater:
                try:
                    piece = self._inflater.read(most)
                except isal_zlib.IsalError as error:  # type: ignore[misc]
                    raise BadData(f"{self._name} is damaged: {error}") from None
            elif self._other:
                with _zip_errors(f"{self._name} is damaged"):
                    piece = self._other.read(most)
            else:
                piece = self._extent.read(self._start + self.position, most)
            if not piece:
                raise BadData(f"{self._name} is damaged: it ends early")
            self.position, size = self.position + len(piece), size - len(piece)
            if self._check:
                self._crc = isal_zlib.crc32(piece, self._crc)
            yield piece
