"""An HTTP file server on loopback that can be told to misbehave."""

import json
import re
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_RESET = struct.pack("ii", 1, 0)  # Lingering for no time makes a close a reset.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        path = server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        with server.lock:
            server.asked.append((self.command, self.path))
            fault = next(server.faults, None)
            server.before(self)
        fault = server.gate(self) or fault
        if fault == "hang":
            time.sleep(1)
        if self.command == "HEAD" and not server.head:
            fault = 403
        if path.is_dir() and not isinstance(fault, int):
            self._list(path, fault)
            return
        if isinstance(fault, int) or not path.is_file():
            self.send_error(fault if isinstance(fault, int) else 404)
            return
        status, wanted = (
            path.stat(),
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""),
        )
        start, stop, ranged = 0, status.st_size, wanted and server.ranges
        if ranged:
            start, stop = int(wanted[1]), min(stop, int(wanted[2]) + 1)
            if start >= stop:
                self.send_error(416)
                return
        self.send_response(206 if ranged else 200)
        if ranged:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
        self._describe(status, stop - start)
        if self.command == "GET":
            server.sent.append((path.name, stop - start))
            with server.lock:
                fault = fault or (next(server.body_faults, None) if stop - start > 2 else None)
            with path.open("rb") as file:
                file.seek(start)
                self._send_body(file, stop - start, fault)

    do_HEAD = do_GET

    def do_CONNECT(self):
        """As a proxy that refuses every tunnel."""
        self.server.asked.append((self.command, self.path))
        self.send_error(403)

    def _list(self, folder, fault):
        if fault == "drop":  # before any answer
            self.close_connection = True
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            self.connection.close()
            return
        links = (f'<a href="{each.name}{"/" * each.is_dir()}">' for each in folder.iterdir())
        page = "".join(links).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page * (self.command == "GET"))

    def _describe(self, status, length):
        framing = {
            "length": ("Content-Length", str(length)),
            "chunked": ("Transfer-Encoding", "chunked"),
            "close": ("Connection", "close"),
        }
        self.send_header(*framing[self.server.framing])
        versions = {
            "ETag": f'"{status.st_mtime_ns}"',
            "Last-Modified": formatdate(status.st_mtime, usegmt=True),
        }
        if name := self.server.validator:
            self.send_header(name, versions[name])
        self.end_headers()

    def _send_body(self, file, length, fault):
        cut, chunked = fault in ("drop", "reset"), self.server.framing == "chunked"
        left = length // 2 if cut else length
        step = length // 12 + 1 if fault == "trickle" else 2**20
        while piece := file.read(min(step, left)):
            left -= len(piece)
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece) if chunked else piece)
            if fault == "trickle":
                time.sleep(0.1)
        if chunked and not cut:
            self.wfile.write(b"0\r\n\r\n")
        self.close_connection |= cut
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            self.connection.close()

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


def relocated(data, folder, url):
    """A loader's data, with the files of `folder` at `url`."""
    return json.loads(json.dumps(data, default=str).replace(str(folder), url))


@contextmanager
def serve(folder):
    """A server whose attributes say how it behaves. It also answers as a proxy would.

    faults: What the requests meet in turn: a status, "drop", "hang" or None.
    body_faults: The same for bodies of over two bytes: "drop" or "reset" halfway, or "trickle".
    ranges, head: Whether it answers requests for ranges, and HEAD requests.
    framing: How a body's end is told: "length", "chunked", or only by a "close".
    validator: "ETag", "Last-Modified" or None.
    before: Called with each request before it is answered.
    gate: The same, but for many requests at a time, so it may wait. It may return a fault.
    asked, sent: The requests so far, and each body's file and length.
    """
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.faults, server.body_faults = folder, iter(()), iter(())
        server.ranges, server.head, server.framing, server.validator = True, True, "length", "ETag"
        server.asked, server.sent, server.before = [], [], lambda request: None
        server.gate = lambda request: None
        server.lock, server.url = threading.Lock(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
