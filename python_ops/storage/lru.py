"""cachetools' LRU, for an object that threads share and worker processes copy."""

from typing import Generic, TypeVar

from cachetools import LRUCache

from python_ops.workers.lock import Lock

T = TypeVar("T")


class LruCache(Generic[T]):
    """Drops the least recently used values beyond `max_bytes`, but never the newest one."""

    def __init__(self, max_bytes: int) -> None:
        self._lock = Lock()
        self._entries = LRUCache[object, tuple[T, int]](max_bytes, lambda entry: entry[1])

    def __reduce__(self) -> tuple:
        return LruCache, (self._entries.maxsize,)  # A worker process's copy starts empty.

    def get(self, key: object) -> T | None:
        with self._lock:
            return self._entries.get(key, (None,))[0]

    def put(self, key: object, value: T, size: int) -> None:
        with self._lock:
            self._entries[key] = value, min(size, int(self._entries.maxsize))
