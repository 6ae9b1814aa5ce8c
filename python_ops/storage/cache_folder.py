"""The cache's files: entries, locks, and a ledger of the bytes in use.

Any part of the folder may be deleted at any moment, so whatever needs a folder makes it again.
"""

import errno
import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

T = TypeVar("T")

GONE = (errno.ENOENT, errno.ESTALE)
"""What a deleted file gives, on a local disk and on NFS."""
_MOST_DELETIONS = 1000  # in a row, each between making a folder and using it


class Admission(NamedTuple):
    kept: bool
    used: int = 0
    """The bytes in the cache afterwards."""
    needed: int = 0
    """Of these, the bytes of entries in use. They are counted only when room is short."""
    displaced: tuple[str, ...] = ()
    """The entries that had to go although they are in use."""


class CacheFolder:
    def __init__(self, root: Path, max_bytes: int) -> None:
        self.root, self._max_bytes, self._swept = root, max_bytes, False

    def entry(self, name: str) -> Path:
        return self.root / "entries" / name

    def touch(self, name: str) -> None:
        self._inside("entries", lambda folder: (folder / name).touch())

    def temporary(self) -> BinaryIO:
        return self._inside("partial", lambda folder: tempfile.TemporaryFile(dir=folder))

    def used(self) -> int:
        """The ledger's total, read without its lock. 0 if it is gone."""
        try:
            return int((self.root / "locks" / "usage").read_bytes())
        except (OSError, ValueError):
            return 0

    @contextmanager
    def locked(self, name: str) -> Iterator[int]:
        flags = os.O_RDWR | os.O_CREAT
        descriptor = self._inside("locks", lambda folder: os.open(folder / name, flags, 0o666))
        try:
            _lock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            _lock(descriptor, fcntl.LOCK_UN)  # Closing is not enough once the program has forked.
            os.close(descriptor)

    @contextmanager
    def scratch(self) -> Iterator[tuple[BinaryIO, str]]:
        """A file to fill, and its name. Its lock tells others that its writer is alive."""
        with self.locked("usage"):
            if not self._swept:
                self._sweep()
            descriptor, name = self._inside("partial", lambda folder: tempfile.mkstemp(dir=folder))
            _lock(descriptor, fcntl.LOCK_EX)
        try:
            with open(descriptor, "w+b") as file:
                yield file, name
        finally:
            with suppress(OSError):
                os.unlink(name)

    def admit(self, scratch: str, size: int, name: str, in_use: float, spare: bool) -> Admission:
        """Make a scratch file the entry `name`, if room can be made.

        Entries read or written since the time `in_use` are evicted last, or with `spare` never.
        """
        with self.locked("usage") as ledger:
            # A running total, never too low, spares a scan of the folder for every entry.
            recorded = os.pread(ledger, 32, 0).strip()
            if recorded.isdigit() and int(recorded) + size <= self._max_bytes:
                admission = Admission(True, int(recorded) + size)
            else:
                admission = self._make_room(size, in_use, spare)
            os.pwrite(ledger, b"%20d" % admission.used, 0)
            if admission.kept:
                self._inside("entries", lambda folder: _move(scratch, folder / name))
        return admission

    def _inside(self, name: str, action: Callable[[Path], T]) -> T:
        """`action` on one of the cache's folders, which is made if it is missing."""
        folder = self.root / name
        for _ in range(_MOST_DELETIONS):
            try:
                return action(folder)
            except OSError as error:
                if error.errno not in GONE:
                    raise
            with suppress(FileNotFoundError, FileExistsError):  # deleted again meanwhile
                folder.mkdir(parents=True, exist_ok=True)
        return action(folder)

    def _sweep(self) -> None:
        """Remove what killed writers left."""
        self._swept = True
        for name in self._inside("partial", os.listdir):
            with suppress(OSError), open(self.root / "partial" / name, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(file.name)

    def _make_room(self, wanted: int, in_use: float, spare: bool) -> Admission:
        """Evict, least recently used first."""
        entries = []
        for found in self._inside("entries", lambda folder: list(os.scandir(folder))):
            with suppress(FileNotFoundError):
                entries.append((found.stat().st_mtime, found.stat().st_size, found.name))
        used = sum(size for _, size, _ in entries)
        needed = sum(size for last_use, size, _ in entries if last_use >= in_use)
        crowded = needed + wanted > self._max_bytes
        if used + wanted <= self._max_bytes:
            return Admission(True, used + wanted)
        if spare and crowded:
            return Admission(False, used, needed)
        displaced = []
        for last_use, size, name in sorted(entries):
            # A tenth is freed at once, so that the next entries need no scan.
            if used + wanted <= self._max_bytes * 0.9 or (last_use >= in_use and not crowded):
                break
            self.entry(name).unlink(missing_ok=True)
            used -= size
            if last_use >= in_use:
                displaced.append(name)
        return Admission(True, used + wanted, displaced=tuple(displaced))


def _move(scratch: str, entry: Path) -> None:
    if os.path.exists(scratch):  # Else it was deleted with its folder, and is not kept.
        os.replace(scratch, entry)


def _lock(descriptor: int, operation: int) -> None:
    # Where a file system has no locks, work is done twice but entries are still whole.
    with suppress(OSError):
        fcntl.flock(descriptor, operation)
