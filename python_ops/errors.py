"""Bad data, as distinct from bugs."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

_URL = re.compile(r"(\b[a-z][a-z0-9+.-]*://)(?:[^\s?#]*@)?([^\s?]*)(?:\?[^\s'\"]*)?", re.I)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# The machine's trouble, not the sample's: skipping would hide it.
_EXHAUSTED = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT}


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


class Mismatch(DataError, ValueError):
    """Sound data that the options cannot load. It is never skipped: the options must change."""


class BadData(Exception):
    """A cause, raised by code that does not know which sample it is working on."""


class Unreachable(BadData):
    """A file that could not be read this time, which says nothing about its content."""


class NotPortable(Exception):
    """Something that works in the training process, but cannot be had in a worker process."""


def summary(error: BaseException) -> str:
    """An error's type and message, on one line."""
    return redact(" ".join(f"{type(error).__name__}: {error}".split()))


@contextmanager
def blame(path: str, location: str = "") -> Iterator[None]:
    """Turn `BadData` into a `DataError` for this sample."""
    try:
        yield
    except BadData as error:
        raise DataError(path, location, str(error)) from None


@contextmanager
def reading() -> Iterator[None]:
    """Turn a failure to read a file into `Unreachable`."""
    try:
        yield
    except OSError as error:
        if error.errno in _EXHAUSTED:
            raise
        raise Unreachable(f"cannot be read: {error.strerror or error}") from None
