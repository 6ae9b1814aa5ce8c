"""A `Fetcher` in a process of its own, so that transfers leave the GIL to the training loop."""

import pickle
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, BinaryIO

from python_ops.plan.steps import Draw
from python_ops.read_ahead.fetcher import Fetcher, Limits, Report
from python_ops.read_ahead.reads import Reads
from python_ops.storage.remote.hosts import HostNews
from python_ops.workers.channel import Channel
from python_ops.workers.forks import Child, ForkServer
from python_ops.workers.process import Warn
from python_ops.workers.threads import THREAD_NAME
from python_ops.workers.waiting import wait_awake

STALL_SECONDS = 15.0
"""Each end sends something every second. A fetcher that is silent for this long is stuck."""
_NAME = f"{THREAD_NAME}-fetch"


class _Line:
    """Messages both ways. One thread receives. Any may send, and none waits for the other end."""

    def __init__(self) -> None:
        self._hosts, self._unsent = HostNews(), SimpleQueue[tuple | None]()

    def send(self, *message: Any) -> None:
        self._unsent.put(message)

    def connect(self, channel: Channel) -> None:
        self._channel = channel
        self._sender = threading.Thread(target=self._send, name=_NAME, daemon=True)
        self._sender.start()

    def receive(self) -> list[tuple]:
        hosts, messages = pickle.loads(self._channel.receive())
        self._hosts.receive(hosts)
        return messages

    def close(self) -> None:
        """After the other end is gone."""
        self._unsent.put(None)
        self._sender.join()

    def _send(self) -> None:
        waiting: list[tuple | None] = []
        while None not in waiting:
            waiting = []
            with suppress(Empty):
                waiting = [self._unsent.get(timeout=min(1.0, STALL_SECONDS / 4))]
            waiting += [self._unsent.get() for _ in range(self._unsent.qsize())]
            with suppress(OSError):
                self._channel.send(
                    pickle.dumps((self._hosts.to_send(), list(filter(None, waiting))))
                )


class FetcherProcess:
    """As a `Fetcher`. `ended` is told why, if the process ends or stalls before it is closed."""

    def __init__(
        self,
        server: ForkServer,
        limits: Limits,
        memory: BinaryIO,
        report: Report,
        warn: Warn,
        ended: Callable[[str], None],
    ) -> None:
        """`server` must have `serve` as its program "fetcher"."""
        self._report, self._warn, self._ended = report, warn, ended
        self._line, self._closed = _Line(), False
        self._child: Child | None = None
        start = partial(server.start, "fetcher", [memory.fileno()], limits)
        self._thread = threading.Thread(target=self._run, args=(start,), name=_NAME, daemon=True)
        self._thread.start()

    def want(self, draws: Iterable[tuple[int, Draw]]) -> None:
        self._line.send("want", list(draws))

    def release(self, numbers: Iterable[int]) -> None:
        self._line.send("release", list(numbers))

    def close(self, deadline: float) -> bool:
        self._closed = True
        if self._child:
            self._child.kill()
        self._thread.join(5.0)
        return True

    def _run(self, start: Callable[[], Child]) -> None:
        try:
            self._child = child = start()
        except OSError as error:
            why = f"its process cannot be started: {error}"
        else:
            self._line.connect(child.channel)
            why = self._listen(child.channel)
            child.kill()
            self._line.close()
            child.close()
        if not self._closed:
            self._ended(why)

    def _listen(self, channel: Channel) -> str:
        try:
            while not self._closed and wait_awake(channel.wait, STALL_SECONDS):
                for name, *content in self._line.receive():
                    (self._report if name == "held" else self._warn)(*content)
        except (EOFError, OSError):
            return "its process has ended"
        return f"its process was silent for {STALL_SECONDS:g} s"


def serve(reads: Reads, channel: Channel, descriptors: list[int], limits: Limits) -> None:
    """The program of the process."""
    (line := _Line()).connect(channel)
    warnings.showwarning = lambda text, category, *_: line.send("warning", str(text), category)
    with open(descriptors[0], "wb", buffering=0) as file:
        fetcher = Fetcher(
            reads, limits, file, partial(line.send, "held"), partial(line.send, "warning")
        )
        while True:
            for name, content in line.receive():
                (fetcher.want if name == "want" else fetcher.release)(content)
