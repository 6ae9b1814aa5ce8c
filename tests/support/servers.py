"""An HTTP file server on loopback that can be told to misbehave."""

import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        path = server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        with server.lock:
            fault = next(server.faults, None)
        if fault == "hang":
            time.sleep(1)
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
        self.send_response(206 if ranged else 200)
        if ranged:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
        self.send_header("Content-Length", str(stop - start))
        self.send_header("ETag", f'"{status.st_mtime_ns}"')
        self.end_headers()
        if self.command == "GET":
            self.close_connection = fault == "drop"
            server.sent.append((path.name, stop - start))
            with path.open("rb") as file:
                file.seek(start)
                self.wfile.write(file.read((stop - start) // (1 + self.close_connection)))

    do_HEAD = do_GET

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


@contextmanager
def serve(folder):
    """Requests meet `faults` in turn: a status, "drop", "hang" or None. `sent` lists the bodies."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.faults, server.ranges, server.sent = folder, iter(()), True, []
        server.lock, server.url = threading.Lock(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
