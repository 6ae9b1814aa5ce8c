"""A folder of derived files that any number of processes share, within a size limit.

An entry gets its name only once it is complete. Readers hold entries open, so evicting one, or
deleting the whole folder, disturbs nobody. A failure of the cache's disk is a `CacheError`.
"""

import errno
import hashlib
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from python_ops.errors import EXHAUSTED, BadData, CacheError, CacheTooSmall, StorageError, reading
from python_ops.storage.cache_folder import GONE, Admission, CacheFolder

DEFAULT_MAX_BYTES = 50 * 2**30
Writer = Callable[[BinaryIO], object]
T = TypeVar("T")

_DISK_FAULTS = (*EXHAUSTED, errno.EFBIG, errno.EIO, errno.EROFS, errno.ESTALE)
_COPIES = ("inflated-", "download-")
# Optional entries are not tried for a while once this many in a row have met a fault of the disk.
_MOST_FAILURES, _PAUSE_SECONDS = 3, 60.0


def default_folder() -> str:
    return os.path.join(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dali-pipelines"
    )


class Cache:
    """Entries are named by a kind and a hash of their key, so names reveal no credentials."""

    def __init__(self, folder: str, max_bytes: int) -> None:
        self.folder, self.max_bytes = folder, max_bytes
        self.outdated: set[str] = set()
        """Versions of files that have been replaced. Nothing is kept under a key that holds one,
        as it may have been made from the new content."""
        self._born = time.time()
        self._full_at: int | None = None
        """The bytes in use when `offer` found the cache full."""
        self._refused: set[str] = set()
        self._failures, self._paused_until = 0, 0.0
        self._warned: dict[str, object] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A copy uses the same temporary folder, if there is one, but does not remove it.
        return {name: value for name, value in vars(self).items() if name != "_temporary"}

    @property
    def full(self) -> bool:
        """Whether `offer` would keep nothing now, so that an entry is not worth preparing."""
        if self._full_at is not None and self._files.used() < self._full_at:
            self._full_at = None  # Entries have been deleted.
            self._refused.clear()
        return self._full_at is not None or time.time() < self._paused_until

    @property
    def used(self) -> int:
        return self._files.used()

    def wants(self, kind: str, key: object) -> bool:
        """False if the cache is full, or has already found this entry too large."""
        return not self.full and _name(kind, key) not in self._refused

    def get(self, kind: str, key: object) -> BinaryIO | None:
        entry = self._files.entry(_name(kind, key))
        try:
            file = open(entry, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            if error.errno in GONE or isinstance(error, PermissionError):
                return None
            raise CacheError.of(self.folder, error) from None
        with suppress(OSError):
            os.utime(file.fileno())
        return file

    def has(self, kind: str, key: object) -> bool:
        return os.path.exists(self._files.entry(_name(kind, key)))

    def mark(self, kind: str, key: object) -> None:
        """Make `has` true, with an empty entry. For a fact that can be found out again."""
        with suppress(OSError):
            if not self.has(kind, key) and not self._is_outdated(key):
                self._files.touch(_name(kind, key))

    def discard(self, kind: str, key: object) -> None:
        with reading(self.folder):
            self._files.entry(_name(kind, key)).unlink(missing_ok=True)

    def open(self, kind: str, key: object, write: Writer) -> BinaryIO:
        """The entry, made by `write` unless some process on this machine has made it already.

        `write` may open entries of other kinds. An entry above the limit is returned without being
        kept.
        """
        if file := self.get(kind, key):
            return file
        name = _name(kind, key)
        # Entries share 4,096 locks, so that 64 downloads at a time seldom wait for each other.
        with self.writing(), self._files.locked(f"{kind}-{name[-3:]}"):
            if file := self.get(kind, key):
                return file
            with self._files.scratch() as (scratch, path):
                size = _filled(scratch, write)
                if size <= self.max_bytes and not self._is_outdated(key):
                    admission = self._files.admit(path, size, name, self._born, spare=False)
                    if any(entry.startswith(_COPIES) for entry in admission.displaced):
                        self._warn_of_crowding()
                return open(f"/proc/self/fd/{scratch.fileno()}", "rb", buffering=0)

    def load(self, kind: str, key: object, read: Callable[[BinaryIO], T], write: Writer) -> T:
        """As `open`, but gives what `read` makes of the entry. A torn one is made again."""
        for _ in range(2):
            if (value := self._checked(kind, key, self.open(kind, key, write), read)) is not None:
                return value
        raise CacheError.of(self.folder, OSError("what is written to it cannot be read back"))

    def load_kept(self, kind: str, key: object, read: Callable[[BinaryIO], T]) -> T | None:
        """Likewise for `get`: None if there is no entry, or a torn one."""
        return self._checked(kind, key, file, read) if (file := self.get(kind, key)) else None

    def load_value(self, kind: str, key: object, shape: Any, make: Callable[[], T]) -> T:
        """`load` for a value of the type `shape`, which is kept as MessagePack."""
        return self.load(
            kind,
            key,
            lambda file: msgspec.msgpack.decode(file.read(), type=shape),
            lambda file: file.write(msgspec.msgpack.encode(make())),
        )

    def _checked(
        self, kind: str, key: object, file: BinaryIO, read: Callable[[BinaryIO], T]
    ) -> T | None:
        """Entries are not synced, so a power cut can tear one. `read` then raises or gives None."""
        with file, suppress(BadData, ValueError, msgspec.DecodeError), reading(self.folder):
            if (value := read(file)) is not None:
                return value
        self.discard(kind, key)
        return None

    def temporary(self) -> BinaryIO:
        """A nameless file on the cache's disk, for what no later process could reuse.

        Fill it within `writing`.
        """
        with self.writing():
            return self._files.temporary()

    def offer(self, kind: str, key: object, write: Writer) -> None:
        """Keep an entry if that evicts nothing used since this object was made.

        When every epoch reads more than fits, evicting would trade each entry for another before
        it is read again. A fault of the disk only warns, as nothing depends on the entry.
        """
        if not self.wants(kind, key):
            return
        name = _name(kind, key)
        try:
            with self.writing(), self._files.scratch() as (scratch, path):
                size = _filled(scratch, write)
                if not self._is_outdated(key):
                    self._admit_optional(path, size, name)
            self._failures = 0
        except CacheError as error:
            self._failures += 1
            if self._failures >= _MOST_FAILURES:
                self._paused_until = time.time() + _PAUSE_SECONDS
            cause = os.strerror(error.errno) if error.errno else error
            self.warn_once(
                f"cache_dir {self.folder} takes no more for now, so loading is slower: {cause}"
            )

    def check_fits(self, path: str, size: int) -> None:
        """For a copy of `path` that is needed whole."""
        if size > self.max_bytes:
            cause = f"needs at least {size} bytes in cache_dir {self.folder}"
            raise CacheTooSmall(path, "", f"{cause}, but cache_max_bytes is {self.max_bytes}")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a failure to write to the cache into `CacheError`."""
        try:
            yield
        except StorageError:
            raise
        except OSError as error:
            # A writer may fail on other files too, such as a model's.
            ours = str(error.filename).startswith((self.folder, str(self._files.root)))
            if ours or error.errno in _DISK_FAULTS:
                raise CacheError.of(self.folder, error) from None
            raise

    def warn_once(self, text: str) -> None:
        """Worker processes inherit what has been said, and the loader drops their repeats."""
        token = object()
        if self._warned.setdefault(text, token) is token:
            warnings.warn(text, stacklevel=3)

    @cached_property
    def _files(self) -> CacheFolder:
        files = CacheFolder(Path(self.folder, "cache-v1"), self.max_bytes)
        try:
            files.temporary().close()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):  # No other folder would do better.
                raise CacheError.of(self.folder, error) from None
            with reading(self.folder):
                self._temporary = tempfile.TemporaryDirectory(prefix="dali-pipelines-")
            self.warn_once(
                f"cache_dir {self.folder} cannot be written ({error.strerror}); "
                "using a temporary folder"
            )
            return CacheFolder(Path(self._temporary.name), self.max_bytes)
        return files

    def _admit_optional(self, path: str, size: int, name: str) -> None:
        admission = Admission(kept=False)
        if size <= self.max_bytes:
            admission = self._files.admit(path, size, name, self._born - 1, spare=True)
        if not admission.kept:
            self._refused.add(name)
            if admission.needed >= 0.99 * self.max_bytes:  # Else smaller entries may still fit.
                self._full_at = admission.used

    def _is_outdated(self, key: object) -> bool:
        return bool(self.outdated) and not self.outdated.isdisjoint(repr(key).split("'"))

    def _warn_of_crowding(self) -> None:
        self.warn_once(
            f"cache_dir {self.folder} is too small at cache_max_bytes={self.max_bytes}: gzip "
            "shards or downloads that are in use were evicted, and are inflated or fetched again "
            "and again. Raise cache_max_bytes, use plain tars, or set shuffle_n"
        )


def reopened(file: BinaryIO) -> BinaryIO:
    """The same file, which stays open when `file` is closed."""
    return open(os.dup(file.fileno()), "rb", buffering=0)


def _name(kind: str, key: object) -> str:
    return f"{kind}-{hashlib.sha256(repr(key).encode(errors='backslashreplace')).hexdigest()[:40]}"


def _filled(scratch: BinaryIO, write: Writer) -> int:
    """The size of what `write` has written."""
    write(scratch)
    scratch.flush()
    os.close(os.dup(scratch.fileno()))  # NFS reports a full disk only when a file is closed.
    return os.fstat(scratch.fileno()).st_size
