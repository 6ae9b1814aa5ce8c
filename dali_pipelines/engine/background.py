"""Threads for work in the background."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

from python_ops.workers.threads import THREAD_NAME, end_threads

T = TypeVar("T")


class Future(Generic[T]):
    value: T

    def __init__(self) -> None:
        self.done = threading.Event()
        self.error: BaseException | None = None

    def result(self) -> T:
        self.done.wait()
        if self.error:
            raise self.error
        return self.value


class Background:
    """As a `ThreadPoolExecutor`, but a thread that is stuck cannot keep the program from ending."""

    def __init__(self, name: str, count: int) -> None:
        self._queue: SimpleQueue[tuple[Future, Callable[[], object]] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name=f"{THREAD_NAME}-{name}", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._queue.put((future, work))
        return future

    def close(self, seconds: float) -> bool:
        """Wait for what was submitted, but no longer than this. Returns whether all is done."""
        return end_threads(self._threads, self._queue, time.monotonic() + seconds)

    def _serve(self) -> None:
        while task := self._queue.get():
            future, work = task
            try:
                future.value = work()
            except BaseException as error:
                future.error = error
            del task, work  # or a batch would live until the next one is made
            future.done.set()
