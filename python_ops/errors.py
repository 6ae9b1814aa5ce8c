"""Bad data, as distinct from bugs and from faults of the machine."""

import errno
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


class CacheError(OSError):
    """The cache's disk failed. It says nothing about any sample, and is never skipped."""

    @classmethod
    def of(cls, cache_dir: str, error: OSError) -> "CacheError":
        message = (
            f"cache_dir {cache_dir} cannot be used: {error.strerror or error}. This is a fault of "
            "the machine and not of the data: mend it, or choose another cache_dir"
        )
        return cls(error.errno, message) if error.errno else cls(message)


class BadData(Exception):
    """A cause, raised by code that does not know which sample it is working on."""


class Unreachable(BadData):
    """A file that could not be read this time, which says nothing about its content."""


class NotPortable(Exception):
    """Something that works in the training process, but cannot be had in a worker process."""


def summary(error: BaseException) -> str:
    """An error's type and message, on one line."""
    return redact(" ".join(f"{type(error).__name__}: {error}".split()))


def raise_machine_fault(error: BaseException, outer: BaseException | None = None) -> None:
    """If a fault of the machine led to `error`, raise that fault.

    Decoders and network libraries report it like any other failure to read a file. `outer` is the
    exception that was already being handled when the work began, which led to nothing here.
    """
    link: BaseException | None = error
    seen = {id(outer)}
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        if isinstance(link, CacheError):
            raise link from None
        if isinstance(link, OSError) and link.errno in _NO_DESCRIPTORS:
            advice = "raise the limit on open files (ulimit -n)"
            raise OSError(link.errno, f"{os.strerror(link.errno)}: {advice}") from None
        link = link.__cause__ or link.__context__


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
    return Unreachable(f"cannot be read: {error.strerror or error}")


@contextmanager
def reading(cache_dir: str | None = None) -> Iterator[None]:
    """Turn a failure to read a file into `Unreachable`, or with `cache_dir` into `CacheError`."""
    try:
        yield
    except CacheError:
        raise
    except OSError as error:
        raise read_failure(error, cache_dir) from None
