"""Ending transfers and waits that nobody needs any longer, as when a loader is closed."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

from python_ops.errors import StorageError

POLL_SECONDS = 0.05

still_wanted: ContextVar[Callable[[], bool]] = ContextVar("still_wanted", default=lambda: True)
"""A background thread sets it. Its transfers and waits end soon after it says no."""


class Unwanted(StorageError):
    def __init__(self, message: str = "the transfer is no longer wanted") -> None:
        super().__init__(message)


def pause(seconds: float) -> None:
    """Sleep, or raise `Unwanted`."""
    is_wanted, end = still_wanted.get(), time.monotonic() + seconds
    while is_wanted():
        if (left := end - time.monotonic()) <= 0:
            return
        time.sleep(min(left, POLL_SECONDS))
    raise Unwanted


@contextmanager
def thread_pool(count: int) -> Iterator[ThreadPoolExecutor]:
    """Leaving the block, as on an error or a Ctrl-C, ends its threads' transfers and waits."""
    left, is_wanted = threading.Event(), still_wanted.get()

    def begin() -> None:
        still_wanted.set(lambda: is_wanted() and not left.is_set())

    with ThreadPoolExecutor(count, initializer=begin) as pool:
        try:
            yield pool
        finally:
            left.set()
