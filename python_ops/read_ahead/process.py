"""A `Fetcher` in a process of its own, so that transfers leave the GIL to the training loop."""

import socket
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, BinaryIO

from python_ops.errors import summary
from python_ops.plan.steps import Draw
from python_ops.read_ahead.fetcher import Fetcher, Report
from python_ops.read_ahead.reads import Reads
from python_ops.workers.interpreter import Interpreter, settle
from python_ops.workers.parcel import Parcel, unpack
from python_ops.workers.process import ENVIRONMENT, Warn
from python_ops.workers.threads import THREAD_NAME


class _Line:
    """Messages both ways. One thread receives, and any may send."""

    def __init__(self, descriptor: int) -> None:
        self._connection, self._lock = Connection(descriptor), threading.Lock()
        self.receive = self._connection.recv

    def send(self, *message: Any) -> None:
        """The receiving thread learns of it if the other end is gone."""
        with self._lock, suppress(OSError):
            self._connection.send(message)

    def close(self) -> None:
        with self._lock:
            self._connection.close()


class FetcherProcess:
    """As a `Fetcher`. `ended` is told why, if the process ends before it is closed."""

    def __init__(
        self,
        reads: Reads,
        memory: BinaryIO,
        report: Report,
        warn: Warn,
        ended: Callable[[str], None],
    ) -> None:
        self._report, self._warn, self._ended = report, warn, ended
        self._process: Interpreter | None = None
        self._closed = False
        parcel = Parcel(reads)
        ours, theirs = socket.socketpair()
        for end in ours, theirs:
            end.setblocking(True)  # The program may have set a default time-out.
        self._line = _Line(ours.detach())
        # The process ends with the thread that starts it, so that must be one of ours.
        self._thread = threading.Thread(
            target=self._run,
            args=(parcel, theirs, memory),
            name=f"{THREAD_NAME}-fetch",
            daemon=True,
        )
        self._thread.start()

    def want(self, draws: Iterable[tuple[int, Draw]]) -> None:
        self._line.send("want", list(draws))

    def release(self, numbers: Iterable[int]) -> None:
        self._line.send("release", list(numbers))

    def close(self, deadline: float) -> bool:
        self._closed = True
        if self._process:
            self._process.kill()
        self._thread.join(5.0)
        return True

    def _run(self, parcel: Parcel, theirs: socket.socket, memory: BinaryIO) -> None:
        why = "its process has ended"
        try:
            with closing(parcel), theirs:
                descriptors = theirs.fileno(), memory.fileno(), *parcel.descriptors
                self._process = Interpreter(__name__, descriptors[:3], descriptors, ENVIRONMENT)
            while not self._closed:
                name, *content = self._line.receive()
                if name == "failed":
                    (why,) = content
                else:
                    (self._report if name == "held" else self._warn)(*content)
        except (EOFError, OSError) as error:
            why = why if self._process else f"its process cannot be started: {error}"
        finally:
            if self._process:
                self._process.kill()
                self._process.wait()
            self._line.close()
            if not self._closed:
                self._ended(why)


def main(connection: int, memory: int, parcel: int) -> None:
    settle()
    line = _Line(connection)
    warnings.showwarning = lambda text, category, *_: line.send("warning", str(text), category)
    try:
        reads = unpack(parcel)
    except Exception as error:  # Unpickling imports and runs the user's code.
        line.send("failed", f"its process cannot unpickle the data set: {summary(error)}")
        return
    with open(memory, "wb", buffering=0) as file, suppress(EOFError, ConnectionError):
        fetcher = Fetcher(reads, file, lambda number, held: line.send("held", number, held))
        while True:
            name, content = line.receive()
            (fetcher.want if name == "want" else fetcher.release)(content)
