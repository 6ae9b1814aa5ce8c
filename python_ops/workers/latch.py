"""A one-time signal from one thread to another."""

import ctypes
import time

from python_ops.workers import libc

_SLICE_SECONDS = 0.25  # A signal that went to another thread, such as Ctrl-C, is seen this soon.


class Latch:
    """As a `threading.Event` with one waiter, but `set` wakes it without holding the GIL.

    On busy cores the woken thread takes the waker's core. If that still had the GIL, every thread
    of the training process would stand still until it ran again, for milliseconds.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._semaphore = (ctypes.c_long * 4)()
        libc.sem_init(self._semaphore, 0, 0)

    def set(self) -> None:
        self.is_set = True
        libc.sem_post(self._semaphore)

    def wait(self) -> None:
        while not self.is_set:
            libc.sem_wait(self._semaphore)

    def wait_for(self, seconds: float) -> bool:
        """Returns whether it is set."""
        deadline = time.monotonic() + seconds
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            whole, fraction = divmod(time.time() + min(left, _SLICE_SECONDS), 1)
            until = (ctypes.c_long * 2)(int(whole), int(fraction * 1e9))
            libc.sem_timedwait(self._semaphore, until)
        return self.is_set
