"""A stretch of bytes that can be read at any offset, wherever it is kept."""

import io
import os
from typing import Any, BinaryIO, TypeVar

from cachetools import LRUCache

from python_ops.errors import BadData, DataError, Unreachable, read_failure, reading
from python_ops.storage import remote
from python_ops.storage.held import find_held
from python_ops.storage.remote import Stamp

_BLOCK = 256 * 1024
_BLOCKS_KEPT = 8
_MOST_READ_AGAIN = 256 * 2**20

ExtentT = TypeVar("ExtentT", bound="Extent")


class Extent:
    """Reading past `size` is `BadData`."""

    size: int
    is_on_disk = False
    """Whether reading it again costs no transfer."""

    def read(self, offset: int, size: int) -> bytes:
        raise NotImplementedError

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def narrow(self, start: int, size: int) -> None:
        """Restrict it to this byte range."""
        raise NotImplementedError

    def close(self) -> None:
        pass

    def file(self) -> BinaryIO:
        """A file object over the same bytes, for libraries that want one."""
        return io.BufferedReader(_ExtentFile(self))

    def _check(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise BadData(f"is cut off: it has {self.size} bytes, but {offset + size} are needed")

    def __enter__(self: ExtentT) -> ExtentT:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalExtent(Extent):
    is_on_disk = True

    def __init__(self, file: BinaryIO, cache_dir: str | None = None) -> None:
        """With `cache_dir`, the file is the cache's, and a failure to read it is the machine's."""
        self._file, self.start, self._cache_dir = file, 0, cache_dir
        self.size = os.fstat(file.fileno()).st_size

    def __exit__(self, *raised: object) -> None:
        try:
            # FFmpeg and libsndfile read the file themselves, and take a failing disk or mount for
            # damage. Our own reads raise that as what it is.
            if isinstance(raised[1], BadData | DataError) and not self._file.closed:
                with reading(self._cache_dir):
                    for offset in range(0, min(self.size, _MOST_READ_AGAIN), _BLOCK):
                        os.pread(
                            self.fileno(), min(_BLOCK, self.size - offset), self.start + offset
                        )
        finally:
            self.close()

    def read(self, offset: int, size: int) -> bytes:
        self._check(offset, size)
        try:
            data = os.pread(self._file.fileno(), size, self.start + offset)
        except OSError as error:
            raise read_failure(error, self._cache_dir) from None
        if len(data) < size:
            if not data:
                raise BadData("was cut off while it was being read")
            return data + self.read(offset + len(data), size - len(data))
        return data

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._check(offset, len(buffer))
        try:
            done = os.preadv(self._file.fileno(), [buffer], self.start + offset)
        except OSError as error:
            raise read_failure(error, self._cache_dir) from None
        if done < len(buffer):
            super().read_into(offset + done, buffer[done:])

    def narrow(self, start: int, size: int) -> None:
        self._check(start, size)
        self.start, self.size = self.start + start, size

    def fileno(self) -> int:
        return self._file.fileno()

    @property
    def path(self) -> str:
        """For libraries that open files themselves. Its own name may be gone from the cache."""
        return f"/proc/self/fd/{self.fileno()}"

    def close(self) -> None:
        self._file.close()


class HeldExtent(LocalExtent):
    """Remote bytes that the read-ahead holds, for as long as their sample is being loaded."""

    is_on_disk = False

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        with reading():
            super().__init__(open(os.dup(descriptor), "rb", buffering=0))  # noqa: SIM115
        self.narrow(offset, size)


class MemoryExtent(Extent):
    def __init__(self, data: bytes) -> None:
        self._data, self.size = data, len(data)

    def read(self, offset: int, size: int) -> bytes:
        self._check(offset, size)
        return self._data[offset : offset + size]

    def narrow(self, start: int, size: int) -> None:
        self._data, self.size = self.read(start, size), size


class RemoteExtent(Extent):
    """Ranged requests for one version of a file. Small reads share a few remembered blocks."""

    def __init__(self, url: str, stamp: Stamp, patience: float) -> None:
        self._url, self._stamp, self._start, self.size = url, stamp, 0, stamp.size or 0
        self._patience, self.block_bytes = patience, _BLOCK
        self._blocks = LRUCache[range, bytes](_BLOCKS_KEPT)
        self._failure: Unreachable | OSError | None = None
        self.last_offset = 0
        """Of the latest `read`, which shows where a decoder's seek has landed."""
        self.fetched: list[tuple[int, bytes]] | None = None
        """If it is a list, it gets each reply, after its offset in the whole file."""

    def __exit__(self, *raised: object) -> None:
        # A decoder may take a read that failed for the end of the file, or for damage.
        failure, self._failure = self._failure, None
        if (
            failure
            and (raised[1] is None or isinstance(raised[1], Exception))
            and raised[1] is not failure
        ):
            raise failure from None

    def read(self, offset: int, size: int) -> bytes:
        self._check(offset, size)
        self.last_offset = offset
        if size >= self.block_bytes or self._held(offset, size):
            return self.read_exactly(offset, size)
        data = b""
        while len(data) < size:
            start, block = self._block(offset + len(data))
            data += block[offset + len(data) - start : offset + size - start]
        return data

    def read_exactly(self, offset: int, size: int) -> bytes:
        """One request at most, for no more than is asked."""
        self._check(offset, size)
        if found := self._held(offset, size):
            return os.pread(found[0], size, found[1])
        if self._failure:
            raise self._failure
        try:
            data = remote.read(self._url, self._stamp, self._start + offset, size, self._patience)
        except (Unreachable, OSError) as error:
            self._failure = error
            raise
        if self.fetched is not None:
            self.fetched.append((self._start + offset, data))
        return data

    def narrow(self, start: int, size: int) -> None:
        self._check(start, size)
        self._start, self.size = self._start + start, size
        self._blocks.clear()

    def _held(self, offset: int, size: int) -> tuple[int, int] | None:
        start = self._start + offset
        return find_held(self._url, self._stamp, start, start + size)

    def _block(self, offset: int) -> tuple[int, bytes]:
        """The start and the bytes of one that has this offset."""
        span = next((span for span in self._blocks if offset in span), None)
        if span is None:
            start = max(0, min(offset, self.size - self.block_bytes))
            span = range(start, min(start + self.block_bytes, self.size))
            self._blocks[span] = self.read_exactly(start, len(span))
        return span.start, self._blocks[span]


class _ExtentFile(io.RawIOBase):
    def __init__(self, extent: Extent) -> None:
        self._extent, self._offset = extent, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        offset += (0, self._offset, self._extent.size)[whence]
        if offset < 0:
            raise OSError("seek before the start of the file")
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._extent.size - self._offset))
        if count:
            self._extent.read_into(self._offset, memoryview(buffer)[:count])
        self._offset += count
        return count
