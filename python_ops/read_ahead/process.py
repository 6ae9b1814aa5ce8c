"""A `Fetcher` in a process of its own, so that transfers leave the GIL to the training loop."""

import signal
import socket
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, BinaryIO

from python_ops.errors import summary
from python_ops.plan.steps import Draw
from python_ops.read_ahead.fetcher import Fetcher, Limits, Report
from python_ops.read_ahead.reads import Reads
from python_ops.storage.remote.hosts import HostNews
from python_ops.workers.interpreter import Interpreter, settle
from python_ops.workers.parcel import Parcel, unpack
from python_ops.workers.process import ENVIRONMENT, Warn
from python_ops.workers.threads import THREAD_NAME

_NAME = f"{THREAD_NAME}-fetch"


class _Line:
    """Messages both ways. One thread receives. Any may send, and none waits for the other end."""

    def __init__(self, descriptor: int) -> None:
        self._connection, self._hosts = Connection(descriptor), HostNews()
        self._unsent: SimpleQueue[tuple | None] = SimpleQueue()
        self._sender = threading.Thread(target=self._send, name=_NAME, daemon=True)
        self._sender.start()

    def send(self, *message: Any) -> None:
        self._unsent.put(message)

    def messages(self) -> Iterator[tuple]:
        """Until the other end is gone."""
        with suppress(EOFError, OSError):
            while True:
                hosts, messages = self._connection.recv()
                self._hosts.receive(hosts)
                yield from messages

    def close(self) -> None:
        """After all has been sent, or the other end is gone."""
        self._unsent.put(None)
        self._sender.join()
        self._connection.close()

    def _send(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        waiting: list[tuple | None] = []
        while None not in waiting:
            waiting = [self._unsent.get()]
            waiting += [self._unsent.get() for _ in range(self._unsent.qsize())]
            with suppress(OSError):
                self._connection.send((self._hosts.to_send(), list(filter(None, waiting))))


class FetcherProcess:
    """As a `Fetcher`. `ended` is told why, if the process ends before it is closed."""

    def __init__(
        self,
        reads: Reads,
        limits: Limits,
        memory: BinaryIO,
        report: Report,
        warn: Warn,
        ended: Callable[[str], None],
    ) -> None:
        self._report, self._warn, self._ended = report, warn, ended
        self._process: Interpreter | None = None
        self._closed = False
        parcel = Parcel((reads, limits))
        ours, theirs = socket.socketpair()
        for end in ours, theirs:
            end.setblocking(True)  # The program may have set a default time-out.
        self._line = _Line(ours.detach())
        # The process ends with the thread that starts it, so that must be one of ours.
        self._thread = threading.Thread(
            target=self._run,
            args=(parcel, theirs, memory),
            name=_NAME,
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
            for name, *content in () if self._closed else self._line.messages():
                if name == "failed":
                    (why,) = content
                else:
                    (self._report if name == "held" else self._warn)(*content)
        except OSError as error:
            why = f"its process cannot be started: {error}"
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
        reads, limits = unpack(parcel)
    except Exception as error:  # Unpickling imports and runs the user's code.
        line.send("failed", f"its process cannot unpickle the data set: {summary(error)}")
        line.close()
        return
    with open(memory, "wb", buffering=0) as file:
        fetcher = Fetcher(
            reads, limits, file, partial(line.send, "held"), partial(line.send, "warning")
        )
        for name, content in line.messages():
            (fetcher.want if name == "want" else fetcher.release)(content)
