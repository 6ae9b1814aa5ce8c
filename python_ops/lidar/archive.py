"""A zip file's members as streams that can stop early, inflated outside the GIL."""

import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from isal import igzip_lib, isal_zlib

from python_ops.errors import BadData
from python_ops.storage.extents import Extent

_LEAST_INPUT_BYTES = 16 * 1024
_SKIP_BYTES = 512 * 1024
_ZIP_ERRORS = (
    zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, NotImplementedError, EOFError,
    OSError, ValueError, OverflowError,
)  # fmt: skip


@contextmanager
def _zip_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        raise BadData(f"{failure}: {error}") from None


class Archive:
    def __init__(self, extent: Extent) -> None:
        self.extent = extent
        with _zip_errors("is cut off or not an NPZ file"):
            self.zip = zipfile.ZipFile(extent.file())

    def stream(self, info: zipfile.ZipInfo, check: bool) -> "Stream":
        return Stream(self, info, check)


class Stream:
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
        self._inflater = self._other = None
        if info.compress_type == zipfile.ZIP_DEFLATED:
            self._inflater, self._taken = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_DEFLATE), 0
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

    def read(self, size: int) -> bytes:
        if size > self.remaining:
            raise BadData(f"{self._name} is cut off")
        if self._stored:
            data = self._extent.read(self._start + self.position, size)
        elif self._other:
            with _zip_errors(f"{self._name} is damaged"):
                data = self._other.read(size)
        else:
            data = self._inflate(size)
        if len(data) != size:
            raise BadData(f"{self._name} is damaged: it ends early")
        self.position += size
        if self._check:
            self._crc = isal_zlib.crc32(data, self._crc)
        return data

    def read_into(self, buffer: memoryview) -> None:
        """Only for a `direct` stream."""
        self._extent.read_into(self._start + self.position, buffer)
        self.position += len(buffer)

    def skip(self, size: int) -> None:
        if self.direct:
            self.position += size
            return
        for done in range(0, size, _SKIP_BYTES):
            self.read(min(_SKIP_BYTES, size - done))

    def finish(self) -> None:
        if self._check:
            self.skip(self.remaining)
            if self._crc != self._info.CRC:
                raise BadData(
                    f"{self._name} is damaged: its CRC is {self._crc:08x}, not {self._info.CRC:08x}"
                )

    def _inflate(self, size: int) -> bytes:
        assert self._inflater is not None
        pieces, whole = [], size
        while size and not self._inflater.eof:
            data = b""
            if self._inflater.needs_input:
                # Enough that most reads come in one piece, which then need not be copied.
                wanted = max(_LEAST_INPUT_BYTES, 2 * whole)
                count = min(wanted, self._info.compress_size - self._taken)
                data = self._extent.read(self._start + self._taken, count)
                self._taken += count
            try:
                pieces.append(self._inflater.decompress(data, size))
            except isal_zlib.IsalError as error:  # type: ignore[misc]
                raise BadData(f"{self._name} is damaged: {error}") from None
            if not pieces[-1] and self._taken == self._info.compress_size:
                break
            size -= len(pieces[-1])
        return b"".join(pieces)
