"""A cache in memory with a limit in bytes, shared by a process's threads."""

from collections import OrderedDict
from typing import Generic, TypeVar

from python_ops.workers.lock import Lock

T = TypeVar("T")


class LruCache(Generic[T]):
    """Drops the least recently used values beyond `max_bytes`, but never the newest one."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._bytes, self._lock = max_bytes, 0, Lock()
        self._entries: OrderedDict[object, tuple[T, int]] = OrderedDict()

    def __reduce__(self) -> tuple:
        return LruCache, (self._max_bytes,)  # A worker process's copy starts empty.

    def get(self, key: object) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: object, value: T, size: int) -> None:
        with self._lock:
            self._bytes += size - self._entries.pop(key, (value, 0))[1]
            self._entries[key] = value, size
            while self._bytes > self._max_bytes and len(self._entries) > 1:
                self._bytes -= self._entries.popitem(last=False)[1][1]
