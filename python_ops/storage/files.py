"""One way to open a file, whether it is local or remote, plain or gzipped."""

import hashlib
import io
import itertools
import os
import shutil
import stat
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar

from isal import igzip, isal_zlib

from python_ops.errors import BadData, CacheTooSmall, Unreachable, blame, reading, redact
from python_ops.storage import remote
from python_ops.storage.cache import DEFAULT_MAX_BYTES, Cache, default_folder, reopened
from python_ops.storage.extents import Extent, LocalExtent, RemoteExtent
from python_ops.storage.held import held_stamp
from python_ops.storage.paths import is_remote
from python_ops.storage.remote import Reply, Stamp, connections_for
from python_ops.storage.spellings import why_missing
from python_ops.storage.text import UTF8, checked_encoding
from python_ops.workers.lock import Lock

T = TypeVar("T")

_CHUNK = 1024 * 1024
_MOST_REMEMBERED = 100_000
_SHARE_FOR_TARS = 0.5  # of the cache, for copies that could be done without


class _InPlace(Exception):
    """A remote tar can be read in ranges, and needs no copy."""


class Storage:
    """Nothing stays open between calls, so open files are bounded by the number of workers."""

    def __init__(
        self,
        cache: Cache,
        patience: float = remote.PATIENCE_SECONDS,
        *,
        encoding: str = UTF8,
        index_dir: str | None = None,
    ) -> None:
        """`patience` is how many seconds a server that throttles or fails is waited for."""
        self.cache, self.patience, self.index_dir = cache, patience, index_dir
        self.encoding = checked_encoding(encoding)
        """Of text files that have no BOM. It belongs in the key of any index of their content."""
        self._described: dict[str, tuple[Stamp, str]] = {}
        self._starting: set[str] = set()
        self._in_place: set[str] = set()
        """The versions of the remote tars that are read in ranges."""
        self._lock, self._on_the_way = Lock(), 0
        """The bytes of the tars that `keep_archive` is downloading."""
        self._own = os.urandom(8).hex()
        """Goes into a version that no other loader may rely on."""
        self._answers: dict[object, Any] = {}
        self._asking: dict[object, Lock] = {}

    def once(self, question: object, answer: Callable[[], T]) -> T:
        """What `answer` gave when this `question` was first asked, by any thread."""
        with self._asking.setdefault(question, Lock()):
            if question not in self._answers:
                self._answers[question] = answer()
        return self._answers[question]

    def version(self, path: str) -> str:
        """A string that changes when the file does. A remote file is asked once."""
        if is_remote(path):
            return self._describe(path)[1]
        with _opening(path):
            return _version(os.stat(path))

    def stamp(self, url: str) -> Stamp:
        """What the server told of a remote file's `version`."""
        return self._describe(url)[0]

    def size(self, path: str) -> int | None:
        if is_remote(path):
            return self.stamp(path).size
        with _opening(path):
            return os.stat(path).st_size

    def has_downloaded(self, url: str) -> bool:
        return self.cache.has("download", (url, self.version(url)))

    def versions(self, paths: list[str]) -> list[tuple[str, str]]:
        """Each path with its version: a cache key for what is derived from these files."""
        return list(zip(paths, for_each_file(self.version, paths), strict=True))

    def refresh(self, path: str, is_shard: bool = False) -> None:
        """Ask the server again about a file that may have been replaced."""
        if known := self._described.pop(path, None):
            self._in_place.discard(known[1])
            self.cache.outdated.add(known[1])
            if self._describe(path, afresh=True)[1] != known[1] and is_shard:
                self.cache.warn_once(
                    f"{redact(path)} was replaced while it was in use. Its members are now found "
                    "by name in the new file, but the rows are those that the loader was built with"
                )

    def read(self, path: str) -> bytes:
        """All of a file, even one that is too large for the cache."""
        try:
            with self.open(path) as extent:
                return extent.read(0, extent.size)
        except CacheTooSmall:
            download = remote.Download(path, self.stamp(path), out := io.BytesIO(), lambda _: None)
            download.run(self.patience)
            return out.getvalue()

    def is_new(self, url: str) -> bool:
        """Whether the cache has no copy to check, so that nothing is asked before a download."""
        is_known = url in self._described or url in self._starting or held_stamp(url)
        return not (is_known or self.cache.has("seen", url))

    def open(self, path: str) -> LocalExtent:
        """A local file, or the cached copy of a remote one."""
        if is_remote(path):
            reply = self._start_download(path)
            with reply or nullcontext():
                return self._downloaded(path, reply)
        with _opening(path):
            # Non-blocking, so that a named pipe is refused and not waited for.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            os.close(descriptor)
            raise Unreachable("cannot be read: it is not a regular file")
        return LocalExtent(open(descriptor, "rb", buffering=0))

    def open_archive(self, path: str) -> Extent:
        """A tar's plain bytes: in place where ranges can be read, else a copy in the cache.

        Raises:
            remote.Changed: The server no longer has the file's `version`. So may any read.
        """
        if is_remote(path):
            stamp, version = self._describe(path)
            if version not in self._in_place:
                fetch = partial(self._fetch_archive, path, stamp, version)
                with suppress(_InPlace):
                    return self._copy("inflated", path, version, fetch)
            elif copy := self.cache.get("inflated", (path, version)):
                return LocalExtent(copy, self.cache.folder)
            return RemoteExtent(path, stamp, self.patience)
        extent = self.open(path)
        try:
            if not _is_gzip(extent):
                return extent
        except BaseException:
            extent.close()
            raise
        with extent:
            version = _version(os.fstat(extent.fileno()))
            return self._copy("inflated", path, version, partial(self._inflate, path, extent))

    def in_ranges(self, url: str) -> RemoteExtent | None:
        """A remote tar, if that is how `open_archive` would read it. Nothing is downloaded."""
        stamp, version = self._describe(url)
        if self.cache.has("inflated", (url, version)):
            return None
        extent = RemoteExtent(url, stamp, self.patience)
        if version not in self._in_place:
            if extent.size <= 2 or extent.read_exactly(0, 2) == remote.GZIP:
                return None
            self._in_place.add(version)
        return extent

    def keep_archive(self, url: str) -> bool:
        """Download a plain tar, if the cache has room to spare. Returns whether it has the copy."""
        stamp, version = self._describe(url)
        size = stamp.size or 0
        with self._lock:
            if self.cache.used + self._on_the_way + size > self.cache.max_bytes * _SHARE_FOR_TARS:
                return False
            self._on_the_way += size
        try:
            self.cache.offer("inflated", (url, version), partial(self._fetch, url, stamp))
        finally:
            with self._lock:
                self._on_the_way -= size
        return self.cache.has("inflated", (url, version))

    def discard_archive(self, path: str) -> bool:
        """Drop the cache's copy of a tar, which a power cut may have torn. False if it has none."""
        key = (path, self.version(path))
        if found := self.cache.has("inflated", key):
            self.cache.discard("inflated", key)
        return found

    def chunks(self, path: str) -> Iterator[bytes]:
        """A file's content from start to end, inflated if it is gzip."""
        with self.open(path) as extent:
            yield from _chunks(extent)

    def list_files(self, folder: str) -> list[str]:
        """Every file under a folder, sorted; empty if it is no folder. Hidden ones are left out."""
        if is_remote(folder):
            listed = remote.list_files(folder, self.patience)
            return [url for url in listed if "/." not in url[len(folder) - 1 :]]
        return list(_walk(folder, frozenset())) if os.path.isdir(folder) else []

    def _describe(self, url: str, afresh: bool = False) -> tuple[Stamp, str]:
        """What the server tells of a file, and its `version`."""
        if (known := self._described.get(url)) is None:
            held = None if afresh else held_stamp(url)
            known = self._versioned(url, held) if held else None
            if known is None or known[1] in self.cache.outdated:
                known = self._versioned(url, remote.describe(url, self.patience))
                self.cache.outdated.discard(known[1])
            self._remember(url, known)
        return known

    def _remember(self, url: str, known: tuple[Stamp, str]) -> None:
        if len(self._described) >= _MOST_REMEMBERED:
            self._described.clear()
            self._in_place.clear()
        self._described[url] = known

    def _versioned(self, url: str, stamp: Stamp) -> tuple[Stamp, str]:
        # Without these a copy cannot be proven whole or current, so it is not handed on.
        provable = stamp.dated and (stamp.size is not None or stamp.framed)
        if not provable:
            missing = "Content-Length" if stamp.size is None else "ETag or modification time"
            self.cache.warn_once(
                f"a server gives no {missing}, so its files are fetched again for each loader"
            )
        facts = ascii((url, *stamp[:3], provable or self._own)).encode()
        return stamp, hashlib.sha256(facts).hexdigest()[:32]

    def _copy(
        self, kind: str, path: str, version: str, write: Callable[[BinaryIO], object]
    ) -> LocalExtent:
        return LocalExtent(self.cache.open(kind, (path, version), write), self.cache.folder)

    def _start_download(self, url: str) -> Reply | None:
        """A new file's version comes with its bytes. Other threads that want it meanwhile ask for
        its version, so that they hold no connection while they wait for the copy."""
        if not self.is_new(url):
            return None
        self._starting.add(url)
        try:
            if reply := remote.start_download(url, self.patience):
                self._remember(url, self._versioned(url, reply.stamp))
            return reply
        finally:
            self._starting.discard(url)

    def _downloaded(self, url: str, started: Reply | None) -> LocalExtent:
        for reply in started, None:
            stamp, version = self._describe(url)
            try:
                fetch = partial(self._fetch, url, stamp, started=reply)
                extent = self._copy("download", url, version, fetch)
            except remote.Changed:
                self.refresh(url)
                continue
            if stamp.size in (None, extent.size):
                self.cache.mark("seen", url)
                return extent
            extent.close()
            self.cache.discard("download", (url, version))  # torn by a power cut
        # Some servers call every reply a new version. One whole reply is still one file.
        self.cache.outdated.add(self.version(url))
        with self.cache.writing(), self.cache.temporary() as file:
            self._fetch(url, Stamp(self._describe(url)[0].size), file)
            file.flush()
            return LocalExtent(reopened(file), self.cache.folder)

    def _fetch(
        self,
        url: str,
        stamp: Stamp,
        out: BinaryIO,
        unless_in_place: bool = False,
        started: Reply | None = None,
    ) -> bool:
        fits = partial(self.cache.check_fits, url)
        return remote.Download(url, stamp, out, fits, started).run(self.patience, unless_in_place)

    def _fetch_archive(self, url: str, stamp: Stamp, version: str, out: BinaryIO) -> None:
        # Another thread may have found out while this one waited for the cache's lock.
        if version in self._in_place or not self._fetch(url, stamp, out, unless_in_place=True):
            self._in_place.add(version)
            raise _InPlace
        out.seek(0)
        if out.read(2) == remote.GZIP:
            with self.cache.temporary() as packed:
                out.seek(0)
                shutil.copyfileobj(out, packed, _CHUNK)
                packed.flush()
                out.seek(0)
                out.truncate()
                self._inflate(url, LocalExtent(packed, self.cache.folder), out)

    def _inflate(self, path: str, packed: Extent, out: BinaryIO) -> None:
        for chunk in _chunks(packed):
            self.cache.check_fits(path, out.tell() + len(chunk))
            out.write(chunk)


def default_storage(encoding: str = UTF8, index_dir: str | None = None) -> Storage:
    cache = Cache(default_folder(), DEFAULT_MAX_BYTES)
    return Storage(cache, encoding=encoding, index_dir=index_dir)


def for_each_file(work: Callable[[str], T], paths: Iterable[str]) -> list[T]:
    """`work` on each path, several at a time where they are remote. Errors name their file."""
    paths = list(paths)
    return list(each_file(lambda number: work(paths[number]), paths))


def each_file(work: Callable[[int], T], paths: list[str]) -> Generator[T, None, None]:
    """As `for_each_file`, but `work` is given a path's number, and few results wait at a time."""

    def named(number: int) -> T:
        with blame(paths[number]):
            return work(number)

    if len(paths) < 2 or not is_remote(paths[0]):
        yield from map(named, range(len(paths)))
        return
    with remote.thread_pool(count := connections_for(paths[0])) as pool:
        futures = (pool.submit(named, number) for number in range(len(paths)))
        running = deque(itertools.islice(futures, count))
        while running:
            yield running.popleft().result()
            running.extend(itertools.islice(futures, 1))


def _chunks(extent: Extent) -> Iterator[bytes]:
    with extent.file() as raw:
        try:
            file = igzip.IGzipFile(fileobj=raw) if _is_gzip(extent) else raw
            while chunk := file.read(_CHUNK):
                yield chunk
        except (EOFError, igzip.BadGzipFile, isal_zlib.IsalError) as error:  # type: ignore[misc]
            raise BadData(f"is a cut-off or damaged gzip file: {error}") from None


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


@contextmanager
def _opening(path: str) -> Iterator[None]:
    if "\0" in path:
        raise Unreachable("cannot be read: its name holds a null character")
    try:
        with reading():
            yield
    except Unreachable as error:
        raise Unreachable(f"{error}{why_missing(path)}") from None


def _version(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _is_gzip(extent: Extent) -> bool:
    return extent.size >= 2 and extent.read(0, 2) == remote.GZIP
