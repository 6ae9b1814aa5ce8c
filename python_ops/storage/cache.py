"""A folder of derived files that any number of processes share, within a size limit.

An entry gets its name only once it is complete. Readers hold entries open, so evicting one, or
deleting the whole folder, disturbs nobody.
"""

import fcntl
import hashlib
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from python_ops.errors import Unreachable

DEFAULT_MAX_BYTES = 50 * 2**30
Writer = Callable[[BinaryIO], object]


def default_folder() -> str:
    return os.path.join(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dali-pipelines"
    )


class Cache:
    """Entries are named by a kind and a hash of their key, so names reveal no credentials."""

    def __init__(self, folder: str, max_bytes: int) -> None:
        self.max_bytes, self._folder = max_bytes, folder
        self._born = time.time()
        self._swept = False
        self.full = False
        """Set once `offer` has found no room."""

    def __getstate__(self) -> dict[str, Any]:
        # A copy uses the same temporary folder, if there is one, but does not remove it.
        return {name: value for name, value in vars(self).items() if name != "_temporary"}

    @cached_property
    def _root(self) -> Path:
        root = Path(self._folder, "cache-v1")
        try:
            root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
        except OSError as error:
            warnings.warn(
                f"cache_dir {self._folder} cannot be written ({error.strerror}); "
                "using a temporary folder",
                stacklevel=2,
            )
            self._temporary = tempfile.TemporaryDirectory(prefix="dali-pipelines-")
            return Path(self._temporary.name)
        return root

    def get(self, kind: str, key: object) -> BinaryIO | None:
        try:
            file = open(self._entry(kind, key), "rb", buffering=0)  # noqa: SIM115
        except (FileNotFoundError, PermissionError):
            return None
        with suppress(OSError):
            os.utime(file.fileno())
        return file

    def has(self, kind: str, key: object) -> bool:
        return os.path.exists(self._entry(kind, key))

    def discard(self, kind: str, key: object) -> None:
        self._entry(kind, key).unlink(missing_ok=True)

    def open(self, kind: str, key: object, write: Writer, *, must_fit: bool = False) -> BinaryIO:
        """The entry, made by `write` unless some process on this machine has made it already.

        `write` may open entries of other kinds. An entry above the limit is returned without being
        kept, or with `must_fit` refused.
        """
        entry = self._entry(kind, key)
        if file := self.get(kind, key):
            return file
        with self._locked(f"{kind}-{entry.name[-2:]}"):
            if file := self.get(kind, key):
                return file
            with self._scratch() as (scratch, name):
                write(scratch)
                scratch.flush()
                size = os.fstat(scratch.fileno()).st_size
                if must_fit:
                    self.check_fits(size)
                self._admit(name, size, entry, spare_since=None)
                return open(f"/proc/self/fd/{scratch.fileno()}", "rb", buffering=0)

    def temporary(self) -> BinaryIO:
        """A nameless file on the cache's disk, for what no later process could reuse."""
        return tempfile.TemporaryFile(dir=self._made("partial"))

    def offer(self, kind: str, key: object, write: Writer) -> None:
        """Keep an entry if that evicts nothing used since this object was made.

        When every epoch reads more than fits, evicting would trade each entry for another before
        it is read again.
        """
        if self.full:
            return
        try:
            with self._scratch() as (scratch, name):
                write(scratch)
                scratch.flush()
                size = os.fstat(scratch.fileno()).st_size
                self.full = not self._admit(name, size, self._entry(kind, key), self._born - 1)
        except OSError as error:
            self.full = True
            warnings.warn(f"cache_dir {self._folder} takes no more: {error}", stacklevel=2)

    def check_fits(self, size: int) -> None:
        if size > self.max_bytes:
            raise Unreachable(
                f"needs at least {size} bytes of cache, but cache_max_bytes is {self.max_bytes}"
            )

    def _entry(self, kind: str, key: object) -> Path:
        name = hashlib.sha256(repr(key).encode(errors="backslashreplace")).hexdigest()[:40]
        return self._root / "entries" / f"{kind}-{name}"

    def _made(self, folder: str) -> Path:
        (self._root / folder).mkdir(parents=True, exist_ok=True)
        return self._root / folder

    @contextmanager
    def _locked(self, name: str) -> Iterator[int]:
        descriptor = os.open(self._made("locks") / name, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _lock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            _lock(descriptor, fcntl.LOCK_UN)  # Closing is not enough once the program has forked.
            os.close(descriptor)

    @contextmanager
    def _scratch(self) -> Iterator[tuple[BinaryIO, str]]:
        """A file to fill. Its lock tells others that its writer is alive."""
        with self._locked("usage"):
            if not self._swept:
                self._sweep()
            descriptor, name = tempfile.mkstemp(dir=self._made("partial"))
            _lock(descriptor, fcntl.LOCK_EX)
        try:
            with open(descriptor, "w+b") as file:
                yield file, name
        finally:
            Path(name).unlink(missing_ok=True)

    def _sweep(self) -> None:
        """Remove what killed writers left."""
        self._swept = True
        for path in self._made("partial").iterdir():
            with suppress(OSError), open(path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()

    def _admit(self, scratch: str, size: int, entry: Path, spare_since: float | None) -> bool:
        if size > self.max_bytes:
            return False
        with self._locked("usage") as ledger:
            # A running total, never too low, spares a scan of the folder for every entry.
            recorded = os.pread(ledger, 32, 0).strip()
            used = int(recorded) if recorded.isdigit() else self.max_bytes + 1
            if used + size > self.max_bytes:
                used = self._evict(size, spare_since)
            fits = used + size <= self.max_bytes
            os.pwrite(ledger, b"%20d" % (used + size * fits), 0)
            if fits:
                with suppress(FileNotFoundError):  # The folder was deleted meanwhile.
                    os.replace(scratch, self._made("entries") / entry.name)
        return fits

    def _evict(self, wanted: int, spare_since: float | None) -> int:
        """Make room, least recently used first. Returns the bytes still in use."""
        entries = []
        for found in os.scandir(self._made("entries")):
            with suppress(FileNotFoundError):
                entries.append((found.stat().st_mtime, found.stat().st_size, found.path))
        used = sum(size for _, size, _ in entries)
        if used + wanted <= self.max_bytes:
            return used
        for last_use, size, path in sorted(entries):
            if used + wanted <= self.max_bytes * 0.9 or (spare_since and last_use >= spare_since):
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        return used


def _lock(descriptor: int, operation: int) -> None:
    # Where a file system has no locks, work is done twice but entries are still whole.
    with suppress(OSError):
        fcntl.flock(descriptor, operation)
