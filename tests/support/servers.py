"""File servers on loopback that can be told to misbehave: plain HTTP, GCS and the Hub."""

import hashlib
import json
import re
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

_RESET = struct.pack("ii", 1, 0)  # Lingering for no time makes a close a reset.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        if server.is_down:  # A connection that was kept open must not outlive the server.
            self.close_connection = True
            return
        with server.lock:
            server.asked.append((self.command, self.path))
            fault = next(server.faults, None)
            server.before(self)
        fault = server.gate(self) or fault
        if fault == "hang":
            time.sleep(1)
        if self.command == "HEAD" and not server.head:
            fault = 403
        if isinstance(fault, int):
            self.send_error(fault)
        elif isinstance(fault, tuple):
            self._reply(*fault)
        else:
            self._route(unquote(urlsplit(self.path).path).lstrip("/"), fault)

    def _route(self, name, fault):
        path = self.server.folder / name
        if path.is_dir():
            self._list(path, fault)
        else:
            self._send_file(path, fault)

    def _reply(self, status, headers, body=""):
        body = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def _send_file(self, path, fault, headers=()):
        server = self.server
        if not path.is_file():
            self.send_error(404)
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
        for header in headers:
            self.send_header(*header)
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


class GcsHandler(_Handler):
    """The JSON API, with the folder as "bucket". A file's generation is its modification time."""

    def _route(self, name, fault):
        query, folder = parse_qs(urlsplit(self.path).query), self.server.folder
        bucket, _, key = name.partition("storage/v1/b/")[2].partition("/o")
        if bucket != "bucket":
            self._reply(404, {}, {"error": {"message": "The specified bucket does not exist."}})
        elif not key:
            files = [self._object(path) for path in sorted(folder.rglob("*")) if path.is_file()]
            items = [
                each for each in files if each["name"].startswith(query.get("prefix", [""])[0])
            ]
            self._reply(200, {}, {"kind": "storage#objects", "items": items})
        elif not (path := folder / key[1:]).is_file() or query.get("generation") not in (
            None,
            [self._object(path)["generation"]],
        ):
            self._reply(404, {}, {"error": {"message": f"No such object: bucket{key}"}})
        elif query.get("alt") == ["media"]:
            self._send_file(path, fault, [("x-goog-generation", self._object(path)["generation"])])
        else:
            self._reply(200, {}, self._object(path))

    def _object(self, path):
        name, status = str(path.relative_to(self.server.folder)), path.stat()
        return {"name": name, "size": str(status.st_size), "generation": str(status.st_mtime_ns)}


class HubHandler(_Handler):
    """The folder as the data set "me/data". Tars are in Git LFS, and come from `server.cdn`.

    With `server.hashes` off it is a mirror that gives hashes in its listings alone.
    """

    def _route(self, name, fault):
        folder, hashes = self.server.folder, getattr(self.server, "hashes", True)
        if "datasets/me/data" not in name:
            self._reply(404, {"X-Error-Code": "RepoNotFound"})
        elif "/tree/main" in name:
            files = (folder / name.partition("/tree/main")[2].lstrip("/")).iterdir()
            self._reply(200, {}, [self._entry(path) for path in files if path.is_file()])
        elif name.startswith("api/"):
            self._reply(200, {}, {"id": "me/data"})
        elif not (path := folder / (name := name.partition("/resolve/main/")[2])).is_file():
            self._reply(404, {"X-Error-Code": "EntryNotFound"})
        elif path.suffix == ".tar":
            linked = {"X-Linked-Etag": f'"{hashlib.sha256(path.read_bytes()).hexdigest()}"'}
            location = f"{self.server.cdn.url}/{quote(name)}?Signature=a%2Fb%3D"
            self._reply(302, {"Location": location} | (linked if hashes else {}))
        else:
            self._send_file(path, fault, [("ETag", f'"{blob_id(path)}"')] * hashes)

    def _entry(self, path):
        name = str(path.relative_to(self.server.folder))
        return {"type": "file", "path": name, "size": path.stat().st_size, "oid": blob_id(path)}


def blob_id(path):
    """As Git computes it. For a tar, Git holds the pointer of Git LFS."""
    content = path.read_bytes()
    if path.suffix == ".tar":
        lines = [
            "version https://git-lfs.github.com/spec/v1",
            f"oid sha256:{hashlib.sha256(content).hexdigest()}",
            f"size {len(content)}\n",
        ]
        content = "\n".join(lines).encode()
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


class _Server(ThreadingHTTPServer):
    request_queue_size, is_down = 128, False


def relocated(data, folder, url):
    """A loader's data, with the files of `folder` at `url`."""
    return json.loads(json.dumps(data, default=str).replace(str(folder), url))


@contextmanager
def serve(folder, handler=_Handler, port=0):
    """A server whose attributes say how it behaves. It also answers as a proxy would.

    faults: What the requests meet in turn: a status, or one with headers and a body; "drop",
        "hang" or None.
    body_faults: The same for bodies of over two bytes: "drop" or "reset" halfway, or "trickle".
    ranges, head: Whether it answers requests for ranges, and HEAD requests.
    framing: How a body's end is told: "length", "chunked", or only by a "close".
    validator: "ETag", "Last-Modified" or None.
    before: Called with each request before it is answered.
    gate: The same, but for many requests at a time, so it may wait. It may return a fault.
    asked, sent: The requests so far, and each body's file and length.
    """
    with _Server(("127.0.0.1", port), handler) as server:
        server.folder, server.faults, server.body_faults = folder, iter(()), iter(())
        server.ranges, server.head, server.framing, server.validator = True, True, "length", "ETag"
        server.asked, server.sent, server.before = [], [], lambda request: None
        server.gate = lambda request: None
        server.lock, server.url = threading.Lock(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.is_down = True
            server.shutdown()
