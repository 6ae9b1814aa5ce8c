"""Requests over HTTP, made with the aiohttp session that fsspec has configured."""

import os
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any
from urllib.parse import quote, urlsplit

from python_ops.storage.remote.failures import ErrorReply, reason_in, retry_after
from python_ops.storage.remote.transport import (
    Reply,
    Stamp,
    Transport,
    parse_content_range,
    range_header,
)

_RECEIVED_BYTES, _REASON_BYTES = 2**20, 4096
_CONNECT_SECONDS = 15
_NOT_IN_A_URL = re.compile(r"[^!-~]+|[\"<>]|%(?![0-9a-fA-F]{2})")


class OverHttp(Transport):
    """For a file system whose files are read with aiohttp."""

    replies_describe = True

    async def _session(self) -> Any:
        raise NotImplementedError

    def _request(
        self, method: str, url: Any, options: Mapping[str, Any], stop: int | None = None
    ) -> Reply:
        """`options` are aiohttp's. `stop` is the end of the range that they ask for."""
        headers = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        options = {"allow_redirects": True, "read_bufsize": _RECEIVED_BYTES, **options}
        options["headers"] = headers

        async def ask() -> Reply:
            session = await self._session()
            response = await self._unless_idle(session.request(method, url, **options))
            # A 202 only promises the file, and a redirect that ends here leads nowhere.
            if response.status >= 300 or response.status == 202:
                raise await self._error_in(response)
            if hasattr(wire := response.connection and response.connection.transport, "max_size"):
                wire.max_size = _RECEIVED_BYTES  # asyncio takes 256 KiB a call, and calls are slow.
            stamp, start = self._stamp_of(response)
            return await self._reply(stamp, start, stop, response.content, response.close)

        return self._run(ask)

    async def _error_in(self, response: Any) -> ErrorReply:
        body = bytearray()
        with suppress(Exception):  # The status is enough.
            await self._pour(response.content, body.extend, _REASON_BYTES)
        response.close()
        reason = reason_in(body, response.headers) or response.reason or ""
        for secret in response.request_info.headers.get("Authorization", "").split()[1:]:
            reason = reason.replace(secret, "...")
        return ErrorReply(response.status, response.headers, reason)

    def _stamp_of(self, response: Any) -> tuple[Stamp, int | None]:
        """The file's version, and where in the file the body starts."""
        headers = response.headers
        length = headers.get("Content-Length", "")
        start, size = None, int(length) if length.isdecimal() else None
        framed = size is not None or "chunked" in headers.get("Transfer-Encoding", "").lower()
        if response.status == 206:
            if not (part := parse_content_range(headers.get("Content-Range"))):
                raise ConnectionError("the server sent a part of the file, but did not say which")
            start, size = part
        if headers.get("Content-Encoding", "identity") not in ("identity", ""):
            size = None  # aiohttp unpacks the body, so its length is not the file's.
        etag = headers.get("ETag", "").removeprefix("W/")
        return Stamp(size, etag, headers.get("Last-Modified", ""), framed), start


class Http(OverHttp):
    def __init__(self, filesystem: Any, path: str, host: str, idle_seconds: float) -> None:
        proxy = _proxy_for(path)
        super().__init__(_with_exact_redirects(filesystem, bool(proxy)), path, host, idle_seconds)
        self._options = dict(filesystem.kwargs)
        if "timeout" not in filesystem.client_kwargs:
            self._options.setdefault("timeout", no_total_timeout())
        # aiohttp reads the environment itself, again for each redirect, but ignores such proxies.
        if proxy and self._filesystem.client_kwargs["trust_env"] and proxy[:7] != "http://":
            self._options.setdefault("proxy", proxy if "://" in proxy else f"http://{proxy}")

    def describe(self) -> Stamp:
        from aiohttp import ServerDisconnectedError

        try:  # Signed URLs refuse HEAD, and some servers give no length with it.
            with suppress(ServerDisconnectedError), self._ask("HEAD") as reply:
                if reply.stamp.size:
                    return reply.stamp
        except ErrorReply as error:
            if error.status == 429 or retry_after(error.headers):
                raise
        try:
            with self.get(0, 1) as reply:
                return reply.stamp
        except ErrorReply as error:
            if error.status != 416:  # An empty file has no first byte.
                raise
        with self._ask("GET") as reply:
            return reply.stamp

    def get(self, start: int, stop: int | None, whole: bool = False, etag: str = "") -> Reply:
        if whole:
            return self._ask("GET")
        return self._ask("GET", stop, Range=range_header(start, stop))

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
        return self._below(files)

    async def _session(self) -> Any:
        return await self._filesystem.set_session()

    def _ask(self, method: str, stop: int | None = None, **headers: str) -> Reply:
        url = self._filesystem.encode_url(self._path)
        if url.raw_query_string:
            url = _as_signed(url, self._path)
        options = self._options | {"headers": {**self._options.get("headers", {}), **headers}}
        return self._request(method, url, options, stop)


def no_total_timeout() -> Any:
    """aiohttp would end every transfer after 5 minutes."""
    from aiohttp import ClientTimeout

    return ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS)


@lru_cache(16)
def _with_exact_redirects(filesystem: Any, use_proxy: bool) -> Any:
    """aiohttp would respell a redirect's URL, as "%2F" to "/", and so break its signature."""
    ours = {
        "requote_redirect_url": False,
        "request_class": _request_class(),
        "trust_env": use_proxy,
    }
    client = ours | filesystem.client_kwargs
    return type(filesystem)(**filesystem.storage_options | {"client_kwargs": client})


@cache
def _request_class() -> type:
    from aiohttp import ClientRequest
    from yarl import URL

    class Request(ClientRequest):
        """Escapes only what cannot be sent, such as the spaces in a careless server's redirect."""

        def __init__(self, method: str, url: URL, **options: Any) -> None:
            if _NOT_IN_A_URL.search(url.raw_path_qs):
                target = _NOT_IN_A_URL.sub(_escaped, url.raw_path_qs)
                url = URL(f"{url.scheme}://{url.raw_authority}{target}", encoded=True)
            super().__init__(method, url, **options)

    return Request


def _escaped(match: re.Match[str]) -> str:
    return quote(match[0], errors="surrogateescape")


def _as_signed(url: Any, written: str) -> Any:
    """`url` with its path and query spelt as they were written, since a signature covers them."""
    parts = urlsplit(written)
    path = posixpath.normpath(parts.path) if "/../" in parts.path else parts.path
    return type(url)(f"{url.scheme}://{url.raw_authority}{path or '/'}?{parts.query}", encoded=True)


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
