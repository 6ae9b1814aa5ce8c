"""What the read-ahead has fetched for the sample that this thread is loading.

It is only ever a head start. Whatever is missing here, the worker reads for itself.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from python_ops.storage.remote import Stamp


class HeldRange(NamedTuple):
    """The bytes from `start` to `stop` of a remote file, which lie at `offset` in memory."""

    start: int
    stop: int
    offset: int


class HeldFile(NamedTuple):
    url: str
    stamp: Stamp
    """The version that the server described, which is that of the pieces."""
    pieces: Sequence[HeldRange]


class Held(NamedTuple):
    descriptor: int
    """Of the file in memory that has the pieces."""
    files: Sequence[HeldFile]


NOTHING = Held(-1, ())
_held = ContextVar("held", default=NOTHING)


@contextmanager
def holding(held: Held) -> Iterator[None]:
    token = _held.set(held)
    try:
        yield
    finally:
        _held.reset(token)


def held_stamp(url: str) -> Stamp | None:
    return next((file.stamp for file in _held.get().files if file.url == url), None)


def find_held(url: str, stamp: Stamp, start: int, stop: int) -> tuple[int, int] | None:
    """A descriptor and an offset, if one piece has these bytes of this version of a file."""
    descriptor, files = _held.get()
    for file in files:
        for piece in file.pieces if (file.url, file.stamp) == (url, stamp) else ():
            if piece.start <= start and stop <= piece.stop:
                return descriptor, piece.offset + start - piece.start
    return None
