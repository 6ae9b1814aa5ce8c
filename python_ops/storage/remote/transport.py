"""One request for a remote file's bytes, with what the reply says about their version.

fsspec's own calls return bytes alone, whole and in memory, and lose the server's reason for a
failure. So the subclasses make their requests with the client that fsspec has configured.
"""

import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from python_ops.errors import Unreachable
from python_ops.storage.remote.cancellation import POLL_SECONDS, Unwanted, still_wanted
from python_ops.storage.remote.hosts import note_answer

MOST_CONNECTIONS = 64
_RANGE = re.compile(r"bytes[ =]*(\d+)-\d+/(\d+|\*)")
# What fsspec's file systems call these facts.
_ETAG = ("ETag", "etag", "blob_id", "xet_hash", "sha", "CRC")
_MODIFIED = (
    "Last-Modified", "LastModified", "last_modified", "mtime", "updated", "created", "modify",
    "modificationTime",
)  # fmt: skip
_SHORT, _PIECE = 512 * 1024, 8 * 2**20

Sink = Callable[[bytes], object]


class Stamp(NamedTuple):
    """What a server tells of a file's version. Any part may be missing."""

    size: int | None = None
    etag: str = ""
    modified: str = ""
    framed: bool = True
    """False if only the closing of the connection ends the body, as it does when it is cut off."""

    @property
    def dated(self) -> bool:
        return bool(self.etag or self.modified)

    def contradicts(self, other: "Stamp") -> bool:
        if None not in (self.size, other.size) and self.size != other.size:
            return True
        if self.etag and other.etag:  # Mirrors of one file may differ in its time.
            return self.etag != other.etag
        return bool(self.modified and other.modified and self.modified != other.modified)


@dataclass
class Reply:
    stamp: Stamp
    start: int | None
    """Where in the file the body starts. None if it is the whole file."""
    pour: Callable[[Sink, int], int]
    """Hands the body to a sink, piece by piece, up to a number of bytes. Returns how many."""
    close: Callable[[], object]

    def __enter__(self) -> "Reply":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Transport:
    """Any fsspec file system. Its replies say nothing of the version."""

    overwrites_in_place = True
    """Whether a file may change while one reply is sending it. In an object store it cannot."""
    replies_describe = False
    """Whether the reply with a whole file tells all that `describe` would."""

    def __init__(self, filesystem: Any, path: str, host: str, idle_seconds: float) -> None:
        self._filesystem, self._path = filesystem, path
        self._host, self._idle_seconds = host, idle_seconds

    def describe(self) -> Stamp:
        info = self._call("info")
        if info.get("type") == "directory":
            raise Unreachable("cannot be read: it is a folder")
        modified = " ".join(str(info[field]) for field in _MODIFIED if info.get(field))
        etag = next((str(info[field]) for field in _ETAG if info.get(field)), "")
        return Stamp(info.get("size"), etag, modified)

    def find(self) -> list[str]:
        """The files under a folder, relative to it. A long listing has no time-out of ours."""
        return self._below(self._filesystem.find(self._path))

    def get(self, start: int, stop: int | None, whole: bool = False, etag: str = "") -> Reply:
        """Bytes `start` to `stop`. `whole` says that these are all, so no range need be asked.

        A transport that can ask for one version of a file asks for that of `etag`.
        """
        from fsspec import AbstractFileSystem

        # fsspec's default `cat_file` opens the file, which then reads megabytes ahead.
        opens = type(self._filesystem).cat_file is AbstractFileSystem.cat_file
        exactly = {"cache_type": "none"} if opens and not self._filesystem.async_impl else {}

        def fetch(first: int) -> bytes:
            if stop is None:
                return b"" if first else self._call("cat_file")
            last = min(first + _PIECE, stop)
            return self._call("cat_file", start=first, end=last, **exactly) if first < last else b""

        def pieces(piece: bytes) -> Iterator[bytes]:
            position = start
            while piece:
                yield piece
                position += len(piece)
                piece = fetch(position) if ranged else b""

        body = pieces(opening := fetch(start))
        ranged = stop is not None and len(opening) <= min(_PIECE, stop - start)
        return Reply(Stamp(), start if ranged else None, partial(_pour_pieces, body), lambda: None)

    def _below(self, paths: list[str]) -> list[str]:
        root = self._path.rstrip("/") + "/"
        return [path[len(root) :] for path in paths if path.startswith(root) and path != root]

    def _call(self, method: str, **options: Any) -> Any:
        if not self._filesystem.async_impl:
            return getattr(self._filesystem, method)(self._path, **options)
        call = getattr(self._filesystem, f"_{method}")
        return self._run(lambda: self._unless_idle(call(self._path, **options)))

    def _run(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """On fsspec's thread. It is cancelled there, so no sink is called once this has ended."""
        import asyncio

        from fsspec.asyn import sync

        loop, is_wanted = self._filesystem.loop, still_wanted.get()

        async def watched() -> Any:
            timer: asyncio.TimerHandle

            def watch(task: Any) -> None:
                nonlocal timer
                timer = loop.call_later(POLL_SECONDS, watch, task)
                if not is_wanted():
                    task.cancel()

            timer = loop.call_later(POLL_SECONDS, watch, asyncio.current_task())
            try:
                return await work()
            except asyncio.CancelledError:
                raise Unwanted from None
            finally:
                timer.cancel()

        return sync(loop, watched)

    async def _unless_idle(self, step: Awaitable[Any]) -> Any:
        import asyncio

        return await asyncio.wait_for(step, self._idle_seconds)

    async def _pour(self, stream: Any, sink: Sink, most: int) -> int:
        """`stream.read` returns whatever has arrived, so each wait for it is idle time."""
        import asyncio

        loop, task, done = asyncio.get_running_loop(), asyncio.current_task(), 0
        assert task is not None
        while done < most:
            # `wait_for` would make a task for each piece, which costs more than copying it.
            alarm = loop.call_later(self._idle_seconds, task.cancel)
            try:
                piece = await stream.read(min(most - done, _PIECE))
            except asyncio.CancelledError:
                if loop.time() < alarm.when() - 0.001:  # by `_run`
                    raise
                raise TimeoutError from None
            finally:
                alarm.cancel()
            if not piece:
                break
            sink(piece)
            done += len(piece)
        return done

    async def _reply(
        self, stamp: Stamp, start: int | None, stop: int | None, stream: Any, close: Callable
    ) -> Reply:
        note_answer(self._host)
        # A short range is read at once: every further call into fsspec's thread takes time.
        if start is not None and stop is not None and 0 < stop - start <= _SHORT:
            body: list[bytes] = []
            try:  # Asking for one more byte reaches the end, which frees the connection for reuse.
                await self._pour(stream, body.append, stop - start + 1)
            finally:
                close()
            return Reply(stamp, start, partial(_pour_pieces, body), body.clear)
        return Reply(
            stamp,
            start,
            lambda sink, most: self._run(lambda: self._pour(stream, sink, most)),
            lambda: self._filesystem.loop.call_soon_threadsafe(close),
        )


def range_header(start: int, stop: int | None) -> str:
    return f"bytes={start}-{'' if stop is None else stop - 1}"


def parse_content_range(header: str | None) -> tuple[int, int | None] | None:
    """Where a part starts, and the size of its whole file."""
    if not (match := _RANGE.match(header or "")):
        return None
    return int(match[1]), None if match[2] == "*" else int(match[2])


def _pour_pieces(pieces: Iterable[bytes], sink: Sink, most: int) -> int:
    done = 0
    for piece in pieces:
        sink(piece := piece[: most - done])
        if (done := done + len(piece)) == most:
            break
    return done
