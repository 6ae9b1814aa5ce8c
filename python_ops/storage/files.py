"""One way to open a file, whether it is local or remote, plain or gzipped."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, TypeVar

from isal import igzip, isal_zlib

from python_ops.errors import BadData, Unreachable, blame, reading
from python_ops.storage import remote
from python_ops.storage.cache import DEFAULT_MAX_BYTES, Cache, default_folder
from python_ops.storage.extents import Extent, LocalExtent, RemoteExtent
from python_ops.storage.paths import is_remote

T = TypeVar("T")

_CHUNK = 8 * 1024 * 1024
_GZIP = b"\x1f\x8b"
_MOST_REMEMBERED = 100_000


class Storage:
    """Nothing stays open between calls, so open files are bounded by the number of workers."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._described: dict[str, tuple[int | None, str]] = {}
        self._ranged: dict[str, bool] = {}

    def version(self, path: str) -> str:
        """A string that changes when the file does. A remote file is asked once."""
        if is_remote(path):
            return repr(self._describe(path))
        with reading():
            return _version(os.stat(_checked(path)))

    def versions(self, paths: list[str]) -> list[tuple[str, str]]:
        """Each path with its version: a cache key for what is derived from these files."""
        return list(zip(paths, for_each_file(self.version, paths), strict=True))

    def forget(self, path: str) -> None:
        """Ask the server again next time."""
        self._described.pop(path, None)
        self._ranged.pop(path, None)

    def open(self, path: str) -> LocalExtent:
        """A local file, or the cached copy of a remote one."""
        if is_remote(path):
            version = self.version(path)
            file = self.cache.open(
                "download", (path, version), lambda out: self._download(path, out), must_fit=True
            )
            return LocalExtent(file)
        with reading():
            # Non-blocking, so that a named pipe is refused and not waited for.
            descriptor = os.open(_checked(path), os.O_RDONLY | os.O_NONBLOCK)
            status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            os.close(descriptor)
            raise Unreachable("cannot be read: it is not a regular file")
        return LocalExtent(open(descriptor, "rb", buffering=0))

    def open_archive(self, path: str) -> Extent:
        """A tar's plain bytes: in place where ranges can be read, else inflated in the cache."""
        if is_remote(path) and self._serves_plain_ranges(path):
            return RemoteExtent(path, self._describe(path)[0] or 0)
        version = self.version(path)
        if not is_remote(path):
            extent = self.open(path)
            if not _is_gzip(extent):
                return extent
            extent.close()

        def inflate(out: BinaryIO) -> None:
            for chunk in self.chunks(path):
                out.write(chunk)
                self.cache.check_fits(out.tell())
            self.cache.discard("download", (path, version))

        return LocalExtent(self.cache.open("inflated", (path, version), inflate))

    def chunks(self, path: str) -> Iterator[bytes]:
        """A file's content from start to end, inflated if it is gzip."""
        with self.open(path) as extent, extent.file() as raw:
            try:
                file = igzip.IGzipFile(fileobj=raw) if _is_gzip(extent) else raw
                while chunk := file.read(_CHUNK // 8):
                    yield chunk
            except (EOFError, igzip.BadGzipFile, isal_zlib.IsalError) as error:  # type: ignore[misc]
                raise BadData(f"is a cut-off or damaged gzip file: {error}") from None

    def list_files(self, folder: str) -> list[str]:
        """Every file under a folder, sorted; empty if it is no folder. Hidden ones are left out."""
        if is_remote(folder):
            return [url for url in remote.list_files(folder) if "/." not in url[len(folder) - 1 :]]
        return list(_walk(folder, frozenset())) if os.path.isdir(folder) else []

    def _describe(self, url: str) -> tuple[int | None, str]:
        if (known := self._described.get(url)) is None:
            if len(self._described) >= _MOST_REMEMBERED:
                self._described.clear()
            known = self._described[url] = remote.describe(url)
        return known

    def _serves_plain_ranges(self, url: str) -> bool:
        if (known := self._ranged.get(url)) is None:
            try:
                known = (self._describe(url)[0] or 0) > 2 and remote.read(url, 0, 2) != _GZIP
            except remote.RangesIgnored:
                known = False
            self._ranged[url] = known
        return known

    def _download(self, url: str, out: BinaryIO) -> None:
        size = self._describe(url)[0]
        self.cache.check_fits(size or 0)
        if size is not None and size > _CHUNK:
            try:
                for start in range(0, size, _CHUNK):
                    out.write(remote.read(url, start, min(_CHUNK, size - start)))
            except remote.RangesIgnored:
                out.seek(0)
            else:
                if remote.describe(url) != self._describe(url):
                    self.forget(url)
                    raise Unreachable("changed while it was being downloaded")
                return
        out.write(remote.read_all(url))


def default_storage() -> Storage:
    return Storage(Cache(default_folder(), DEFAULT_MAX_BYTES))


def for_each_file(work: Callable[[str], T], paths: Iterable[str]) -> list[T]:
    """`work` on each path, several at a time where they are remote. Errors name their file."""

    def named(path: str) -> T:
        with blame(path):
            return work(path)

    paths = list(paths)
    if len(paths) < 2 or not is_remote(paths[0]):
        return [named(path) for path in paths]
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(named, paths))


def _walk(folder: str, above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back to a parent
        return
    with reading(), os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, above | {real})
        else:
            yield entry.path


def _checked(path: str) -> str:
    if "\0" in path:
        raise Unreachable("cannot be read: its name holds a null character")
    return path


def _version(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _is_gzip(extent: Extent) -> bool:
    return extent.size >= 2 and extent.read(0, 2) == _GZIP
