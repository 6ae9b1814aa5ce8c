"""Where a worker thread runs its heavy calls: on itself, or in a helper process."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from python_ops.storage.extents import Extent
from python_ops.workers.arena import Arena
from python_ops.workers.helper import Helper

T = TypeVar("T")
Call = Callable[..., Any]
"""`Pool.call`, or `call_here`."""


def call_here(function: Callable[..., T], *args: Any) -> T:
    return function(*args)


class Pool:
    """Helpers start on demand, one for each thread that is calling at the same time."""

    def __init__(self, processes: bool) -> None:
        self.arena = Arena(shared=processes)
        self.uses_processes = self.arena.descriptor >= 0
        self._helpers: list[Helper] = []
        self._idle: list[Helper] = []
        self._lock, self._closed = threading.Lock(), False

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """`function(*args)`. Arrays that it writes to must come from `arena`."""
        args = tuple(map(_portable, args))
        if not self.uses_processes or any(isinstance(arg, Extent) for arg in args):
            return function(*args)
        with self._lock:
            if self._closed:
                raise RuntimeError("the loader is closed")
            if not self._idle:
                self._helpers.append(Helper(self.arena))
                self._idle.append(self._helpers[-1])
            helper = self._idle.pop()
        try:
            return helper.call(function, *args)
        except RuntimeError:
            helper.close()
            raise
        finally:
            with self._lock:
                if helper.alive:
                    self._idle.append(helper)

    def interrupt(self) -> None:
        """End the calls in progress, so that their threads can be joined at once."""
        with self._lock:
            self._closed = True
            for helper in self._helpers:
                helper.stop()

    def close(self) -> None:
        self.interrupt()
        for helper in self._helpers:
            helper.close()
        self.arena.close()


def _portable(value: Any) -> Any:
    portable = value.portable() if isinstance(value, Extent) else None
    return value if portable is None else portable
