"""Bad data, as distinct from bugs and from faults of the machine."""

import errno
import mmap
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_URL = re.compile(r"(\b[a-z][a-z0-9+.-]*://)(?:[^\s?#]*@)?([^\s?]*)(?:\?[^\s'\"]*)?", re.I)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# The machine's trouble, not the sample's: skipping would hide it.
_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
EXHAUSTED = (*_NO_DESCRIPTORS, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT)
# The only failures to read a local file that are the sample's own: its path names no file.
_NO_SUCH_FILE = (
    errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.ENXIO,
    errno.EINVAL, errno.EILSEQ,
)  # fmt: skip
_LARGEST_FRAME_BYTES = 256 * 2**20  # 8K, with three 16-bit planes, takes 200 MB.


def redact(text: str) -> str:
    """Drop the user, password and query of every URL in `text`."""
    return _URL.sub(r"\1\2", text)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class DataError(Exception):
    """A sample or file that cannot be loaded.

    Attributes:
        path: The file at fault.
        location: The manifest line, cut id or archive member; empty for a whole file.
        cause: What was found and what was wanted.
    """

    def __init__(self, path: str, location: str, cause: str) -> None:
        self.path, self.location, self.cause = redact(str(path)), redact(location), redact(cause)
        super().__init__(self.path, self.location, self.cause)

    def __str__(self) -> str:
        where = f"{self.path} ({self.location})" if self.location else self.path
        return printable(f"{where}: {self.cause}")


def bare(error: DataError) -> DataError:
    """A copy without the traceback, which keeps a sample's memory alive and cannot be pickled."""
    return DataError(error.path, error.location, error.cause)


class Mismatch(DataError, ValueError):
    """Sound data that the options cannot load. It is never skipped: the options must change."""


class CacheTooSmall(Mismatch):
    """A sound file that must go through the cache, and is larger than `cache_max_bytes`."""


class StorageError(OSError):
    """A disk or server failed or refused. It says nothing about a sample, and is never skipped."""


class Outage(StorageError, TimeoutError):
    """A server was waited for in vain."""


class CacheError(StorageError):
    """The cache's disk failed."""

    @classmethod
    def of(cls, cache_dir: str, error: OSError) -> "CacheError":
        message = (
            f"cache_dir {cache_dir} cannot be used: {error.strerror or error}. This is a fault of "
            "the machine and not of the data: mend it, or choose another cache_dir"
        )
        return cls(error.errno, message) if error.errno else cls(message)


class BadData(Exception):
    """A cause, raised by code that does not know which sample it is working on."""


class Misfit(BadData):
    """The cause of a `Mismatch`, for code that does not know which sample it is working on."""


class Unreachable(BadData):
    """A file that is not there. It may be back later, so this is never stored in an index."""


class NotPortable(Exception):
    """Something that works in the training process, but cannot be had in a worker process."""


def summary(error: BaseException) -> str:
    """An error's type and message, on one line."""
    return redact(" ".join(f"{type(error).__name__}: {error}".split()))


def causes(error: BaseException, outer: BaseException | None = None) -> Iterator[BaseException]:
    """`error`, then what led to it, and so on. `outer` is the exception that was already being
    handled when the work began, which led to nothing here."""
    link: BaseException | None = error
    seen = {id(outer)}
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__


def raise_machine_fault(error: BaseException, outer: BaseException | None = None) -> None:
    """If a fault of the machine or the network led to `error`, raise that fault.

    Decoders and network libraries report it like any other failure to read a file. Call this while
    `error` is being handled: its traceback keeps the decoder's memory in use.
    """
    for link in causes(error, outer):
        if isinstance(link, StorageError | MemoryError):
            raise link from None
        if isinstance(link, OSError) and link.errno in _NO_DESCRIPTORS:
            advice = "raise the limit on open files (ulimit -n)"
            raise OSError(link.errno, f"{os.strerror(link.errno)}: {advice}") from None
        if isinstance(link, OSError) and link.errno == errno.ENOMEM:
            raise MemoryError(os.strerror(link.errno)) from None
    if isinstance(error, BadData) and not isinstance(error, Unreachable) and _is_out_of_memory():
        report = redact(str(error))
        raise MemoryError(f"memory has run out, which may be why the file {report}") from None


def _is_out_of_memory() -> bool:
    """Whether a decoder may have been refused a frame. H.264's then says "invalid data"."""
    try:  # The pages are never touched, so this takes no memory and microseconds.
        mmap.mmap(-1, _LARGEST_FRAME_BYTES, mmap.MAP_PRIVATE).close()
    except OSError:
        return True
    return False


@contextmanager
def blame(path: str, location: str = "") -> Iterator[None]:
    """Turn `BadData` into a `DataError` for this sample."""
    outer = sys.exc_info()[1]
    try:
        yield
    except BadData as error:
        raise_machine_fault(error, outer)
        raise DataError(path, location, str(error)) from None


def read_failure(error: OSError, cache_dir: str | None = None) -> Exception:
    """What to raise for a failure to read a file. Give `cache_dir` for a file in the cache."""
    if cache_dir is not None:
        return CacheError.of(cache_dir, error)
    if error.errno in EXHAUSTED:
        return error
    cause = f"cannot be read: {error.strerror or error}"
    if error.errno in _NO_SUCH_FILE:
        return Unreachable(cause)
    message = printable(f"{error.filename or 'the file'} {cause}")
    return StorageError(error.errno, message) if error.errno else StorageError(message)


@contextmanager
def reading(cache_dir: str | None = None) -> Iterator[None]:
    """Turn a failure to read a file into its `read_failure`."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise read_failure(error, cache_dir) from None
