"""A lock for objects that are copied, or inherited by worker processes."""

import os
import threading
import weakref
from collections.abc import Collection

_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """Each copy, made by pickling, by `copy.deepcopy` or by a fork, is a new lock of its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[int, threading.Lock] = {}
        _locks.add(self)

    def __enter__(self) -> None:
        (lock := self._lock).acquire()
        self._held[threading.get_ident()] = lock

    def __exit__(self, *_: object) -> None:
        self._held.pop(threading.get_ident()).release()

    def __reduce__(self) -> tuple:
        return Lock, ()


def take_locks_from(threads: Collection[int | None] | None = None) -> None:
    """Free the locks that these threads, or any, hold and may never release."""
    for lock in list(_locks):
        if threads is None or any(holder in threads for holder in list(lock._held)):
            lock._lock = threading.Lock()


os.register_at_fork(after_in_child=take_locks_from)
