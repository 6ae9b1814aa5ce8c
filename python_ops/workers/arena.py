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
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

_MAP_NORESERVE = 0x4000  # Python names it only from 3.13 on.
_LEAST_PATIENCE = 128  # requests, for which a lane is kept though nothing takes it


@dataclass(eq=False)
class _Lane:
    """Addresses for one array at a time, with room for a larger one to take over its pages."""

    start: int
    room: int
    touched: int = 0


class Arena:
    """With `shared`, helper processes can map it through `descriptor`. It has no name to leak."""

    def __init__(self, shared: bool) -> None:
        memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self.size = max(2 * memory, min(8 * memory, 2**41))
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
        self._lanes: list[_Lane] = []
        self._idle: dict[_Lane, int] = {}
        """With the number of the request that found each free, oldest first."""
        # The garbage collector may free a batch on any thread, even one inside `empty`.
        self._freed: deque[_Lane] = deque()
        self._lock = threading.Lock()
        self._requests = 0
        self._owner, self._closed = os.getpid(), False

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """An uninitialised array. Its memory is not reused while any view of it lives."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self._map is None or not size:
            return np.empty(shape, dtype)
        with self._lock:
            self._collect()
            lane = self._reuse(size) or self._new_lane(size)
            lane.touched, self._requests = max(lane.touched, size), self._requests + 1
            patience = max(_LEAST_PATIENCE, 4 * (len(self._lanes) - len(self._idle)))
            self._give_back(self._requests - patience)
            root = np.frombuffer(self._map, np.uint8, size, lane.start)
        weakref.finalize(root, self._free, lane).atexit = False
        return root.view(dtype).reshape(shape)

    def close(self) -> None:
        """Return all memory to the system, and that of batches still held as they go."""
        with self._lock:
            self._closed = True
            self._collect()
            self._give_back(math.inf)
            if not self._lanes:
                self._map = None
            self._close_descriptor()

    def _reuse(self, size: int) -> _Lane | None:
        """The idle lane that needs the fewest fresh pages, and then leaves the fewest unused.

        Of equal ones, the last freed, so that those to spare stay idle and are given back.
        """
        most = 4 * _whole_pages(size)
        fitting = [lane for lane in reversed(self._idle) if size <= lane.room <= most]
        if not fitting:
            return None
        lane = min(fitting, key=lambda lane: (max(0, size - lane.touched), lane.touched))
        del self._idle[lane]
        return lane

    def _new_lane(self, size: int) -> _Lane:
        lane = _Lane(0, 2 * _whole_pages(size))
        for other in self._lanes:
            if other.start - lane.start >= lane.room:
                break
            lane.start = other.start + other.room
        if lane.start + lane.room > self.size:
            raise MemoryError(f"no room for a batch of {size} bytes")
        bisect.insort(self._lanes, lane, key=lambda lane: lane.start)
        return lane

    def _free(self, lane: _Lane) -> None:
        if self._closed:
            self._release(lane)
        else:
            self._freed.append(lane)

    def _collect(self) -> None:
        while self._freed:
            self._idle[self._freed.popleft()] = self._requests

    def _give_back(self, idle_since: float) -> None:
        for lane in [lane for lane, since in self._idle.items() if since <= idle_since]:
            del self._idle[lane]
            self._release(lane)

    def _release(self, lane: _Lane) -> None:
        # In a forked child this would wipe the parent's batches.
        if self._map is not None and os.getpid() == self._owner:
            self._map.madvise(self._advice, lane.start, _whole_pages(lane.touched))
        self._lanes.remove(lane)
        if self._closed and not self._lanes:
            self._map = None

    def _close_descriptor(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1


def _whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE
