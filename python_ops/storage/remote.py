"""Reading one version of a remote file, whole, with time-outs and retries."""

import errno
import io
import random
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, BinaryIO, TypeVar

from python_ops.errors import NotPortable, Unreachable, raise_machine_fault, redact
from python_ops.storage.transports import Reply, Stamp, Transport, transport_for
from python_ops.workers import inherit

T = TypeVar("T")

TIMEOUT_SECONDS = 60.0
"""How long a server may send nothing."""
BACKOFF_SECONDS = (0.1, 0.3, 0.9, 2.7, 6.0)
GZIP = b"\x1f\x8b"
_LONG = 1024 * 1024
_jitter = random.SystemRandom()
_TRIES_AHEAD = 2

still_wanted: ContextVar[Callable[[], bool] | None] = ContextVar("still_wanted", default=None)
"""The read-ahead sets it. Its transfers end once it says no, and it soon leaves a failing one to
the worker."""


class Changed(Unreachable):
    """The file is no longer the version that was asked for."""

    def __init__(self, cause: str = "was replaced while it was being read") -> None:
        super().__init__(cause)


class RangesIgnored(Unreachable):
    """The server answered a request for a range with the whole file."""


class _Local(Exception):
    """Carries a failure on our side of a transfer, which is not to be tried again."""


def describe(url: str) -> Stamp:
    return _with_retries(url, lambda transport: transport.describe())


def read(url: str, stamp: Stamp, start: int, size: int) -> bytes:
    """Exactly `size` bytes from `start`, of the version that `stamp` describes."""
    out = io.BytesIO()
    copy(url, stamp, start, size, lambda done, piece: (out.seek(done), out.write(piece)))
    return out.getvalue()


def copy(
    url: str, stamp: Stamp, start: int, size: int, write: Callable[[int, bytes], object]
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
        _with_retries(url, attempt)


class Download:
    """Streams the version that `stamp` describes into `out`. `fits` is told how large it gets."""

    def __init__(self, url: str, stamp: Stamp, out: BinaryIO, fits: Callable[[int], None]) -> None:
        self._url, self._stamp, self._out, self._fits = url, stamp, out, fits
        self._written = self._furthest = 0
        self._longest = -1
        """The longest body so far that ended without proof of being whole."""
        self._probing = False

    def run(self, unless_in_place: bool = False) -> bool:
        """With `unless_in_place`, False for a file that is not gzip and can be read in ranges.

        If the server ignores the range that finds this out, its reply is the download.
        """
        self._probing = unless_in_place and (self._stamp.size or 0) > 2
        return _with_retries(self._url, self._attempt, lambda: self._furthest)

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
        with _get(transport, self._stamp, start, size, whole=not start) as reply:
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
        if not whole or self._written > _LONG or (self._stamp.dated and not reply.stamp.dated):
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
        if is_wanted and not is_wanted():
            raise Unreachable("is no longer wanted")
        _locally(write, *arguments)

    return checked


def _locally(action: Callable[..., object], *arguments: object) -> None:
    try:
        action(*arguments)
    except Exception as error:
        raise _Local(error) from None


def list_files(url: str) -> list[str]:
    """The URLs of all files under a folder; empty if `url` is not one."""
    if url.startswith(("http://", "https://")) and not url.endswith("/"):
        return []  # Listing would download the file to look for links in it.
    root = _filesystem(url)[1].rstrip("/") + "/"
    paths = _with_retries(url, lambda transport: transport.find())
    below = [found[len(root) :] for found in paths if found.startswith(root)]
    return [f"{url.rstrip('/')}/{name}" for name in sorted(below) if name]


def _get(
    transport: Transport, stamp: Stamp, start: int, stop: int | None, whole: bool = False
) -> Reply:
    """A reply of the version `stamp`, which begins at `start` or is the whole file."""
    try:
        reply = transport.get(start, stop, whole)
    except Exception as error:
        # A file that has become shorter no longer has the range.
        if getattr(error, "status", None) == 416 or getattr(error, "errno", None) == errno.EINVAL:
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


def _filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    inherit.adopt("fsspec")
    if "memory://" in url and inherit.is_worker_process():
        raise NotPortable("memory:// files exist only in the training process")
    try:
        # A remembered listing would hide that a file was rewritten.
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise ValueError(redact(f"{url} cannot be opened: {error}")) from None


def _with_retries(
    url: str, attempt: Callable[[Transport], T], progress: Callable[[], int] = int
) -> T:
    """An attempt that takes `progress` further than before starts the count of tries again."""
    transport = transport_for(*_filesystem(url), TIMEOUT_SECONDS)
    outer, ahead, tries = sys.exc_info()[1], still_wanted.get(), 0
    while True:
        before = progress()
        try:
            return attempt(transport)
        except (Unreachable, MemoryError):
            raise
        except _Local as carrier:
            raise carrier.args[0] from None
        except Exception as error:  # Each file system has exception types of its own.
            raise_machine_fault(error, outer)
            reason, lasting = _diagnose(error)
            tries = 1 if progress() > before else tries + 1
            if lasting or tries > len(BACKOFF_SECONDS) or (ahead and tries >= _TRIES_AHEAD):
                count = f" (tried {tries} times)" if tries > 1 else ""
                # Unchained: the library's message may hold the URL with its credentials.
                raise Unreachable(f"cannot be read: {reason}{count}") from None
        time.sleep(BACKOFF_SECONDS[tries - 1] * _jitter.uniform(0.5, 1.0))


def _diagnose(error: BaseException) -> tuple[str, bool]:
    """What went wrong, and whether trying again is pointless."""
    # fsspec reports every failure to reach an HTTP server as a missing file.
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
    if cause is not None and not hasattr(cause, "response"):
        error = cause
    if isinstance(status := getattr(error, "status", None), int):
        return f"HTTP status {status}", 400 <= status < 500 and status not in (408, 429)
    if isinstance(error, FileNotFoundError):
        return "no such file", True
    if isinstance(error, PermissionError):
        return "access denied", True
    name = type(error).__name__
    return redact(f"{name}: {error}".rstrip(": ")), "Credentials" in name
