"""A loopback HTTP server that answers each request late, as object storage does.

It shares the cores with what it serves, so it does little: one thread, open connections and
`sendfile`. `python -m benchmarks.server FOLDER SECONDS` prints its port, and serves until its
standard input closes. `/.counts` answers at once, with what the server has done so far.
"""

import asyncio
import json
import os
import re
import sys
import time
import zlib
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote, unquote

_RANGE = re.compile(r"\r\nrange: *bytes=(\d*)-(\d*)\r\n", re.IGNORECASE)


class Server:
    def __init__(self, folder: str, delay_seconds: float) -> None:
        self._folder, self._delay_seconds = folder, delay_seconds
        self._counts = {"bytes": 0, "requests": 0}

    async def talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while True:
                await self._answer((await reader.readuntil(b"\r\n\r\n")).decode(), writer)
        writer.close()

    async def _answer(self, request: str, writer: asyncio.StreamWriter) -> None:
        method, target, _ = request.split(" ", 2)
        if target == "/.counts":
            body = json.dumps(self._counts | {"cpu_seconds": time.process_time()}).encode()
            writer.write(_head(200, len(body)) + body)
            return
        self._counts["requests"] += 1
        await asyncio.sleep(self._delay_seconds)
        path = self._folder + os.path.normpath("/" + unquote(target))  # never above the folder
        if os.path.isfile(path):
            await self._send_file(path, request, method != "HEAD", writer)
        elif os.path.isdir(path):
            names = (quote(entry.name) + "/" * entry.is_dir() for entry in Path(path).iterdir())
            page = "".join(f'<a href="{name}">{name}</a>\n' for name in names).encode()
            body = page * (method != "HEAD")
            self._write(writer, _head(200, len(page), "Content-Type: text/html") + body)
        else:
            self._write(writer, _head(404, 0))

    async def _send_file(
        self, path: str, request: str, with_body: bool, writer: asyncio.StreamWriter
    ) -> None:
        with open(path, "rb", buffering=0) as file:
            stat = os.fstat(file.fileno())
            status, start, stop = 200, 0, (size := stat.st_size)
            # With the name in it, hard links are as distinct as any other files.
            etag = f'ETag: "{zlib.crc32(os.fsencode(path)):x}-{size:x}-{stat.st_mtime_ns:x}"'
            headers = [etag, "Accept-Ranges: bytes"]
            if (asked := _RANGE.search(request)) and any(asked.groups()):
                first, last = asked.groups()
                start = int(first) if first else max(0, size - int(last))
                stop = min(size, int(last) + 1) if first and last else size
                if start >= stop:
                    self._write(writer, _head(416, 0, f"Content-Range: bytes */{size}"))
                    return
                status = 206
                headers.append(f"Content-Range: bytes {start}-{stop - 1}/{size}")
            self._write(writer, _head(status, stop - start, *headers))
            if with_body and stop and not writer.is_closing():
                file.seek(start)
                try:
                    loop = asyncio.get_running_loop()
                    await loop.sendfile(writer.transport, file, start, stop - start)
                finally:  # A client may hang up halfway.
                    self._counts["bytes"] += file.tell() - start

    def _write(self, writer: asyncio.StreamWriter, data: bytes) -> None:
        self._counts["bytes"] += len(data)
        writer.write(data)


def _head(status: int, length: int, *headers: str) -> bytes:
    lines = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", f"Content-Length: {length}", *headers
    return "\r\n".join([*lines, "\r\n"]).encode()


async def _serve(folder: str, delay_seconds: float) -> None:
    talk = Server(folder, delay_seconds).talk
    server = await asyncio.start_server(talk, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], float(sys.argv[2])))
