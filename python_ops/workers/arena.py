"""Memory for batches, reused once the caller has let go of them.

A fresh buffer costs a page fault for every 4 KiB, which for video is as much as converting its
colours. The arena is one sparse mapping: only the pages in use take memory.
"""

import bisect
import math
import mmap
import os
import threading
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

_MAP_NORESERVE = 0x4000  # Python names it only from 3.13 on.
_REQUESTS_PER_RELEASE = 128


class Arena:
    """With `shared`, helper processes can map it through `descriptor`. It has no name to leak."""

    def __init__(self, shared: bool) -> None:
        self.size = 2 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self.descriptor = os.memfd_create("dali-pipelines") if shared else -1
        try:
            if shared:
                os.ftruncate(self.descriptor, self.size)
            flags = (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE) | _MAP_NORESERVE
            self._map: mmap.mmap | None = mmap.mmap(self.descriptor, self.size, flags)
        except OSError:  # a limit on address space or file size
            self._close_descriptor()
            self._map = None
        self.address = np.frombuffer(self._map or b"\0", np.uint8).ctypes.data
        self._advice = mmap.MADV_REMOVE if shared else mmap.MADV_DONTNEED
        self._used: list[tuple[int, int]] = []
        # The garbage collector may free a batch on any thread, even one inside `empty`.
        self._freed: deque[tuple[int, int]] = deque()
        self._lock = threading.Lock()
        self._touched = self._lately = self._requests = 0
        self._owner, self._closed = os.getpid(), False

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """An uninitialised array. Its memory is not reused while any view of it lives."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self._map is None or not size:
            return np.empty(shape, dtype)
        pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            self._collect()
            start = 0
            for low, high in self._used:
                if low - start >= pages:
                    break
                start = high
            if start + pages > self.size:
                raise MemoryError(f"no room for a batch of {size} bytes")
            bisect.insort(self._used, (start, start + pages))
            self._touched = max(self._touched, start + pages)
            self._give_back()
            root = np.frombuffer(self._map, np.uint8, size, start)
        weakref.finalize(root, self._free, start, start + pages).atexit = False
        return root.view(dtype).reshape(shape)

    def close(self) -> None:
        """Return all memory to the system, and that of batches still held as they go."""
        with self._lock:
            self._closed = True
            self._collect()
            edges = [0, *(edge for span in self._used for edge in span), self._touched]
            for start, stop in zip(edges[::2], edges[1::2], strict=True):
                self._release(start, stop)
            if not self._used:
                self._map = None
            self._close_descriptor()

    def _free(self, start: int, stop: int) -> None:
        if not self._closed:
            self._freed.append((start, stop))
            return
        self._release(start, stop)
        self._used.remove((start, stop))
        if not self._used:
            self._map = None

    def _collect(self) -> None:
        while self._freed:
            self._used.remove(self._freed.popleft())

    def _give_back(self) -> None:
        """Now and then, release the pages above all that were in use since the last time."""
        self._lately, self._requests = max(self._lately, self._used[-1][1]), self._requests + 1
        if self._requests % _REQUESTS_PER_RELEASE == 0:
            self._release(self._lately, self._touched)
            self._touched, self._lately = self._lately, 0

    def _release(self, start: int, stop: int) -> None:
        # In a forked child this would wipe the parent's batches.
        if self._map is not None and stop > start and os.getpid() == self._owner:
            self._map.madvise(self._advice, start, stop - start)

    def _close_descriptor(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1
