"""Reading one version of a remote file, whole.

`patience` is everywhere the seconds for which a server that throttles or fails is waited for.
"""

import io
import sys
from collections.abc import Callable
from typing import BinaryIO

from python_ops.errors import Unreachable
from python_ops.storage.remote.cancellation import Unwanted, still_wanted
from python_ops.storage.remote.failures import diagnose
from python_ops.storage.remote.retries import PATIENCE_SECONDS, LocalFailure, with_retries
from python_ops.storage.remote.transport import Reply, Stamp, Transport

GZIP = b"\x1f\x8b"
_LONG = 1024 * 1024


class Changed(Unreachable):
    """The file is no longer the version that was asked for."""

    def __init__(self, cause: str = "was replaced while it was being read") -> None:
        super().__init__(cause)


class RangesIgnored(Unreachable):
    """The server answered a request for a range with the whole file."""


def describe(url: str, patience: float = PATIENCE_SECONDS) -> Stamp:
    return with_retries(url, patience, lambda transport: transport.describe())


def start_download(url: str, patience: float) -> Reply | None:
    """The reply with all of a file, its body unread. None if it would not tell the version."""

    def attempt(transport: Transport) -> Reply | None:
        return transport.get(0, None, whole=True) if transport.replies_describe else None

    return with_retries(url, patience, attempt)


def read(url: str, stamp: Stamp, start: int, size: int, patience: float) -> bytes:
    """Exactly `size` bytes from `start`, of the version that `stamp` describes."""
    out = io.BytesIO()
    copy(url, stamp, start, size, lambda done, piece: (out.seek(done), out.write(piece)), patience)
    return out.getvalue()


def copy(
    url: str,
    stamp: Stamp,
    start: int,
    size: int,
    write: Callable[[int, bytes], object],
    patience: float,
) -> None:
    """As `read`. `write` gets each piece after the count of bytes before it, anew for each try."""

    write = _while_wanted(write)

    def attempt(transport: Transport) -> None:
        done = 0

        def sink(piece: bytes) -> None:
            nonlocal done
            write(done, piece)
            done += len(piece)

        with _get(transport, stamp, start, start + size) as reply:
            if reply.start is None and size != stamp.size:
                raise RangesIgnored("the server has stopped answering requests for byte ranges")
            reply.pour(sink, size)
        if done < size or (stamp.dated and not reply.stamp.dated):
            _confirm(transport, stamp)
        if done < size:
            raise ConnectionError(f"received {done} of {size} bytes")

    if size:
        with_retries(url, patience, attempt)


class Download:
    """Streams the version that `stamp` describes into `out`. `fits` is told how large it gets.

    The first try reads on from the reply of `start_download`, if one was `started`.
    """

    def __init__(
        self,
        url: str,
        stamp: Stamp,
        out: BinaryIO,
        fits: Callable[[int], None],
        started: Reply | None = None,
    ) -> None:
        self._url, self._stamp, self._out, self._fits = url, stamp, out, fits
        self._started = started if started and started.stamp == stamp else None
        self._written = self._furthest = 0
        self._longest = -1
        """The longest body so far that ended without proof of being whole."""
        self._probing = False

    def run(self, patience: float, unless_in_place: bool = False) -> bool:
        """With `unless_in_place`, False for a file that is not gzip and can be read in ranges.

        If the server ignores the range that finds this out, its reply is the download.
        """
        self._probing = unless_in_place and (self._stamp.size or 0) > 2
        return with_retries(self._url, patience, self._attempt, lambda: self._furthest)

    def _attempt(self, transport: Transport) -> bool:
        if self._probing:
            with _get(transport, self._stamp, 0, 2) as reply:
                if reply.start is None:
                    self._probing = False
                    self._receive(transport, reply)
                    return True
                if reply.pour((first := bytearray()).extend, 3) < 2:
                    raise ConnectionError(f"received {len(first)} of 2 bytes")
            if first[:2] != GZIP:
                return False
            self._probing = False
        # A body that only the connection's end delimits is whole if a second one is as long.
        if not (self._fetch(transport) or self._fetch(transport)):
            raise ConnectionError("the server gives no length, and two downloads differ in theirs")
        return True

    def _fetch(self, transport: Transport) -> bool:
        size = self._stamp.size
        _locally(self._fits, size or 0)
        resumable = self._stamp.dated and self._written < (size or 0)
        start = self._written if resumable else 0
        started, self._started = self._started, None
        with started or _get(transport, self._stamp, start, size, whole=not start) as reply:
            return self._receive(transport, reply)

    def _receive(self, transport: Transport, reply: Reply) -> bool:
        """Whether `out` is now known to hold the whole file."""
        size = reply.stamp.size if self._stamp.size is None else self._stamp.size
        _locally(self._fits, size or 0)
        self._written = reply.start or 0
        _locally(self._out.seek, self._written)
        _locally(self._out.truncate, self._written)
        reply.pour(_while_wanted(self._write), sys.maxsize)
        whole = size in (None, self._written)
        # A long transfer leaves time for the file to be overwritten in place.
        is_exposed = transport.overwrites_in_place and self._written > _LONG
        if not whole or is_exposed or (self._stamp.dated and not reply.stamp.dated):
            _confirm(transport, self._stamp)
        if not whole:
            raise ConnectionError(f"received {self._written} of {size} bytes")
        if size is not None or reply.stamp.framed or self._written == self._longest:
            return True
        self._longest = max(self._longest, self._written)
        return False

    def _write(self, piece: bytes) -> None:
        self._fits(self._written + len(piece))
        self._written += self._out.write(piece)
        self._furthest = max(self._furthest, self._written)


def _while_wanted(write: Callable[..., object]) -> Callable[..., None]:
    """For a sink, which is called on fsspec's thread."""
    is_wanted = still_wanted.get()

    def checked(*arguments: object) -> None:
        if not is_wanted():
            raise Unwanted
        _locally(write, *arguments)

    return checked


def _locally(action: Callable[..., object], *arguments: object) -> None:
    try:
        action(*arguments)
    except Exception as error:
        raise LocalFailure(error) from None


def list_files(url: str, patience: float = PATIENCE_SECONDS) -> list[str]:
    """The URLs of all files under a folder; empty if `url` is not one."""
    if url.startswith(("http://", "https://")) and not url.endswith("/"):
        return []  # Listing would download the file to look for links in it.
    names = with_retries(url, patience, lambda transport: transport.find())
    return [f"{url.rstrip('/')}/{name}" for name in sorted(names)]


def _get(
    transport: Transport, stamp: Stamp, start: int, stop: int | None, whole: bool = False
) -> Reply:
    """A reply of the version `stamp`, which begins at `start` or is the whole file."""
    try:
        reply = transport.get(start, stop, whole, stamp.etag)
    except Exception as error:
        # A file that has been replaced may no longer have that version, or that range.
        if diagnose(error).status in (404, 416):
            _confirm(transport, stamp)
        raise
    if stamp.contradicts(reply.stamp):
        reply.close()
        raise Changed
    if reply.start not in (None, start):
        reply.close()
        raise ConnectionError(
            f"asked for the bytes from {start}, received those from {reply.start}"
        )
    return reply


def _confirm(transport: Transport, stamp: Stamp) -> None:
    if stamp.contradicts(transport.describe()):
        raise Changed
