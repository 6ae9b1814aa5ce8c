"""Requests through fsspec, with time-outs and retries."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any

from python_ops.errors import NotPortable, Unreachable, redact
from python_ops.workers import inherit

TIMEOUT_SECONDS = 60.0
BACKOFF_SECONDS = (0.1, 0.3, 0.9, 2.7, 6.0)
_VERSION_FIELDS = ("ETag", "etag", "Last-Modified", "LastModified", "mtime", "updated", "created")
_jitter = random.SystemRandom()


class RangesIgnored(Unreachable):
    """The server answered a request for a range with the whole file."""


def describe(url: str) -> tuple[int | None, str]:
    """A file's size, if the server tells it, and a string that changes when the file does."""
    info = _request(url, "info")
    if info.get("type") == "directory":
        raise Unreachable("cannot be read: it is a folder")
    return info.get("size"), repr([info.get(field) for field in _VERSION_FIELDS])


def read(url: str, start: int, size: int) -> bytes:
    """Exactly `size` bytes from `start`."""

    def whole(data: bytes) -> None:
        if len(data) > size:
            raise RangesIgnored("the server does not answer requests for byte ranges")
        if len(data) < size:
            raise ConnectionError(f"received {len(data)} of {size} bytes")

    return _request(url, "cat_file", whole, start=start, end=start + size) if size else b""


def read_all(url: str) -> bytes:
    return _request(url, "cat_file")


def list_files(url: str) -> list[str]:
    """The URLs of all files under a folder; empty if `url` is not one."""
    if url.startswith(("http://", "https://")) and not url.endswith("/"):
        return []  # Listing would download the file to look for links in it.
    root = _filesystem(url)[1].rstrip("/") + "/"
    below = [found[len(root) :] for found in _request(url, "find") if found.startswith(root)]
    return [f"{url.rstrip('/')}/{name}" for name in sorted(below) if name]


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


def _request(
    url: str, method: str, check: Callable[[Any], None] | None = None, **kwargs: Any
) -> Any:
    from fsspec.asyn import sync

    filesystem, path = _filesystem(url)

    async def timed() -> Any:
        call = getattr(filesystem, f"_{method}")(path, **kwargs)
        return await asyncio.wait_for(call, TIMEOUT_SECONDS)

    for attempt, pause in enumerate((*BACKOFF_SECONDS, None), 1):
        try:
            if filesystem.async_impl:
                result = sync(filesystem.loop, timed)
            else:
                result = getattr(filesystem, method)(path, **kwargs)
            if check:
                check(result)
            return result
        except (Unreachable, MemoryError):
            raise
        except Exception as error:  # Each file system has exception types of its own.
            reason, lasting = _diagnose(error)
            if lasting or pause is None:
                tries = f" (tried {attempt} times)" if attempt > 1 else ""
                # Unchained: the library's message may hold the URL with its credentials.
                raise Unreachable(f"cannot be read: {reason}{tries}") from None
            time.sleep(pause * _jitter.uniform(0.5, 1.0))
    raise AssertionError("unreachable")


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
