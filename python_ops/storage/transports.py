"""One request for a remote file's bytes, with what the reply says about their version.

fsspec's own calls return bytes alone, whole and in memory. So for HTTP and S3 the request is made
with the client that fsspec has configured, and the body is read piece by piece.

The network's libraries are imported when they are first used. They would cost each worker 5 MB and
slow its start, even if all files are local.
"""

import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from python_ops.errors import Unreachable

_RANGE = re.compile(r"bytes[ =]*(\d+)-\d+/(\d+|\*)")
_MODIFIED = ("Last-Modified", "LastModified", "last_modified", "mtime", "updated", "created")
_SHORT, _RECEIVED, _PIECE = 512 * 1024, 2**20, 8 * 2**20
_MOST_CONNECTIONS, _MOST_LOGINS = 64, 8
_OVER_HTTP = re.compile(r"(https?|s3a?|gc?s|az|abfss?)://")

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

    def __init__(self, filesystem: Any, path: str, idle_seconds: float) -> None:
        self._filesystem, self._path, self._idle_seconds = filesystem, path, idle_seconds

    def describe(self) -> Stamp:
        info = self._call("info")
        if info.get("type") == "directory":
            raise Unreachable("cannot be read: it is a folder")
        modified = " ".join(str(info[field]) for field in _MODIFIED if info.get(field))
        return Stamp(info.get("size"), str(info.get("ETag") or info.get("etag") or ""), modified)

    def find(self) -> list[str]:
        """The paths of the files under a folder. A long listing has no time-out of ours."""
        return self._filesystem.find(self._path)

    def get(self, start: int, stop: int | None, whole: bool = False) -> Reply:
        """Bytes `start` to `stop`. `whole` says that these are all, so no range need be asked."""

        def fetch(first: int) -> bytes:
            if stop is None:
                return b"" if first else self._call("cat_file")
            last = min(first + _PIECE, stop)
            return self._call("cat_file", start=first, end=last) if first < last else b""

        def pieces(piece: bytes) -> Iterator[bytes]:
            position = start
            while piece:
                yield piece
                position += len(piece)
                piece = fetch(position) if ranged else b""

        body = pieces(opening := fetch(start))
        ranged = stop is not None and len(opening) <= min(_PIECE, stop - start)
        return Reply(Stamp(), start if ranged else None, partial(_pour_pieces, body), lambda: None)

    def _call(self, method: str, **options: Any) -> Any:
        if not self._filesystem.async_impl:
            return getattr(self._filesystem, method)(self._path, **options)
        call = getattr(self._filesystem, f"_{method}")
        return self._run(lambda: self._unless_idle(call(self._path, **options)))

    def _run(self, work: Callable[[], Awaitable[Any]]) -> Any:
        from fsspec.asyn import sync

        return sync(self._filesystem.loop, work)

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


class S3(Transport):
    def __init__(self, filesystem: Any, path: str, idle_seconds: float) -> None:
        # botocore would make all but ten requests wait. A subclass may take other arguments.
        if type(filesystem).__name__ == "S3FileSystem":
            config = {"max_pool_connections": _MOST_CONNECTIONS, **filesystem.config_kwargs}
            filesystem = type(filesystem)(**filesystem.storage_options | {"config_kwargs": config})
        super().__init__(filesystem, path, idle_seconds)

    def get(self, start: int, stop: int | None, whole: bool = False) -> Reply:
        filesystem = self._filesystem
        bucket, key, version = filesystem.split_path(self._path)
        request = {"Bucket": bucket, "Key": key, **filesystem.req_kw}
        request |= {"VersionId": version} if version else {}
        request |= {} if whole else {"Range": _range(start, stop)}

        async def ask() -> Reply:
            got = await self._unless_idle(filesystem._call_s3("get_object", **request))
            first, size = _extent_of(got.get("ContentRange")) or (None, got.get("ContentLength"))
            stamp = Stamp(size, got.get("ETag") or "", str(got.get("LastModified") or ""))
            return await self._reply(stamp, first, stop, got["Body"], got["Body"].close)

        return self._run(ask)


class Http(Transport):
    def __init__(self, filesystem: Any, path: str, idle_seconds: float) -> None:
        self._options = dict(filesystem.kwargs)
        if proxy := _proxy_for(path):
            # aiohttp then reads the environment itself, again for each redirect.
            client = {"trust_env": True, **filesystem.client_kwargs}
            filesystem = type(filesystem)(**filesystem.storage_options | {"client_kwargs": client})
            if client["trust_env"] and not proxy.startswith("http://"):  # It would ignore these.
                self._options.setdefault("proxy", proxy if "://" in proxy else f"http://{proxy}")
        super().__init__(filesystem, path, idle_seconds)

    def describe(self) -> Stamp:
        from aiohttp import ClientResponseError, ServerDisconnectedError

        # Signed URLs refuse HEAD, and some servers give no length with it.
        with suppress(ClientResponseError, ServerDisconnectedError), self._ask("HEAD") as reply:
            if reply.stamp.size:
                return reply.stamp
        try:
            with self.get(0, 1) as reply:
                return reply.stamp
        except ClientResponseError as error:
            if error.status != 416:  # An empty file has no first byte.
                raise
        with self._ask("GET") as reply:
            return reply.stamp

    def get(self, start: int, stop: int | None, whole: bool = False) -> Reply:
        return self._ask("GET") if whole else self._ask("GET", stop, Range=_range(start, stop))

    def find(self) -> list[str]:
        """fsspec's own `find` takes a folder whose connection broke for an empty one."""
        files, folders = list[str](), [self._path]
        while folders:
            folder = folders.pop()
            with suppress(FileNotFoundError):
                for link in self._filesystem.ls(folder, detail=True):
                    name = link["name"].rstrip("/")
                    if name != folder.rstrip("/"):
                        (folders if link["type"] == "directory" else files).append(name)
        return files

    def _ask(self, method: str, stop: int | None = None, **headers: str) -> Reply:
        from aiohttp import ClientTimeout

        filesystem = self._filesystem
        options = {"allow_redirects": True, "read_bufsize": _RECEIVED, **self._options}
        options["headers"] = {
            **options.get("headers", {}),
            "Accept-Encoding": "identity",
            **headers,
        }
        if "timeout" not in filesystem.client_kwargs:
            options.setdefault("timeout", ClientTimeout(total=None))  # aiohttp's own is 5 minutes.

        async def ask() -> Reply:
            session = await filesystem.set_session()
            url = filesystem.encode_url(self._path)
            response = await self._unless_idle(session.request(method, url, **options))
            response.raise_for_status()
            if hasattr(wire := response.connection and response.connection.transport, "max_size"):
                wire.max_size = _RECEIVED  # asyncio takes 256 KiB a call, and each call is slow.
            stamp, start = _stamp_of(response.headers, response.status == 206)
            return await self._reply(stamp, start, stop, response.content, response.close)

        return self._run(ask)


def connections_for(url: str) -> int:
    """How many requests to make at a time. Over SFTP and the like, each takes a login."""
    return _MOST_CONNECTIONS if _OVER_HTTP.match(url) else _MOST_LOGINS


def transport_for(filesystem: Any, path: str, idle_seconds: float) -> Transport:
    names = {cls.__name__ for cls in type(filesystem).__mro__}
    kind = Http if "HTTPFileSystem" in names else S3 if "S3FileSystem" in names else Transport
    return kind(filesystem, path, idle_seconds)


def _pour_pieces(pieces: Iterable[bytes], sink: Sink, most: int) -> int:
    done = 0
    for piece in pieces:
        sink(piece := piece[: most - done])
        if (done := done + len(piece)) == most:
            break
    return done


def _proxy_for(url: str) -> str | None:
    """As HTTP_PROXY, HTTPS_PROXY and NO_PROXY say, in either letter case."""
    import urllib.request

    parts = urlsplit(url)
    name = f"{parts.scheme}_proxy"
    if not (os.environ.get(name) or os.environ.get(name.upper())):
        return None
    if urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    return urllib.request.getproxies().get(parts.scheme)


def _range(start: int, stop: int | None) -> str:
    return f"bytes={start}-{'' if stop is None else stop - 1}"


def _extent_of(content_range: str | None) -> tuple[int, int | None] | None:
    """Where a part starts, and the size of its whole file."""
    if not (match := _RANGE.match(content_range or "")):
        return None
    return int(match[1]), None if match[2] == "*" else int(match[2])


def _stamp_of(headers: Mapping[str, str], is_part: bool) -> tuple[Stamp, int | None]:
    length = headers.get("Content-Length", "")
    start, size = None, int(length) if length.isdecimal() else None
    framed = size is not None or "chunked" in headers.get("Transfer-Encoding", "").lower()
    if is_part:
        if not (extent := _extent_of(headers.get("Content-Range"))):
            raise ConnectionError("the server sent a part of the file, but did not say which")
        start, size = extent
    if headers.get("Content-Encoding", "identity") not in ("identity", ""):
        size = None  # aiohttp unpacks the body, so its length is not the file's.
    etag = headers.get("ETag", "").removeprefix("W/")
    return Stamp(size, etag, headers.get("Last-Modified", ""), framed), start
