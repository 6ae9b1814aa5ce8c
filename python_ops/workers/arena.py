"""Memory for samples and batches, which is reused once their arrays have been dropped.

Fresh memory costs a page fault for every 4 KiB, which for video is as much as converting its
colours.
"""

import math
import mmap
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from python_ops.workers import libc

SMALL_BYTES = 64 * 1024
"""A smaller array is quicker to allocate and to copy than to keep track of."""
_LEAST_PATIENCE = 128  # requests, for which a block is kept though nothing takes it


class Block:
    """Mapped memory for one array at a time. Only the pages that have been written take memory."""

    address = 0

    def __init__(self, size: int, descriptor: int = -1, offset: int = 0) -> None:
        self.size, self.offset, self.is_shared = size, offset, descriptor >= 0
        self.touched = 0
        """The size of the largest array that it has held."""
        self._only_in: int | None = None
        self.address = libc.map_memory(size, descriptor, offset)

    def hide_from_forks(self) -> None:
        """A forked child then neither keeps this memory alive nor makes us copy it on a write."""
        libc.madvise(self.address, self.size, mmap.MADV_DONTFORK)
        self._only_in = os.getpid()

    def array(self, shape: tuple[int, ...], dtype: str, release: "Release") -> np.ndarray:
        """An array at the start. `release` is called when it and all its views are gone."""
        array = np.asarray(_Lease(self, shape, dtype, release))
        self.touched = max(self.touched, array.nbytes)
        return array

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.address and not exiting() and self._only_in in (None, os.getpid()):
            libc.munmap(self.address, self.size)


Release = Callable[[Block], object]


class _Lease:
    """The `base` of an array in a block. NumPy keeps it alive for as long as any view lives."""

    __slots__ = ("__array_interface__", "_release", "block")

    def __init__(self, block: Block, shape: tuple[int, ...], dtype: str, release: Release) -> None:
        self.block, self._release = block, release
        data = block.address, False
        self.__array_interface__ = {"version": 3, "data": data, "shape": shape, "typestr": dtype}

    def __del__(self) -> None:
        self._release(self.block)


def block_of(array: np.ndarray) -> Block | None:
    """The block that holds an array, if one does."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base.block if isinstance(base, _Lease) else None


class Arena:
    """Blocks of private memory. A forked child keeps only those whose arrays are alive."""

    def __init__(self) -> None:
        self._idle: dict[Block, int] = {}
        """With the number of the request that found each free, oldest first."""
        # The garbage collector may free an array on any thread, even one inside `empty`.
        self._freed: deque[Block] = deque()
        self._lock, self._closed = threading.Lock(), False
        self._requests = self._in_use = 0
        self.most_blocks = math.inf
        """It keeps no idle block while it has more than this many in all."""
        _arenas.add(self)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """An uninitialised array. Its memory is not reused while any view of it lives."""
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        if size < SMALL_BYTES:
            return np.empty(shape, dtype)
        pages = size + -size % mmap.PAGESIZE
        with self._lock:
            while self._freed:
                self._idle[self._freed.popleft()] = self._requests
                self._in_use -= 1
            # Twice the size, so that a larger array can later take over this one's pages.
            block = self._reuse(size, 4 * pages) or self._new_block(2 * pages)
            self._requests, self._in_use = self._requests + 1, self._in_use + 1
            stale = self._requests - max(_LEAST_PATIENCE, 4 * self._in_use)
            while self._idle and (
                self._idle[oldest := next(iter(self._idle))] <= stale
                or len(self._idle) + self._in_use > self.most_blocks
            ):
                self._give_back(oldest)
        return block.array(shape, dtype.str, self._free)

    def close(self) -> None:
        """Return idle memory to the system now, and that of arrays still held as they go."""
        with self._lock:
            self._closed = True
            self._idle.clear()
            self._freed.clear()

    def _forget_idle(self) -> None:
        """In a forked child, whose copy of the lock may be held."""
        self._lock, self._idle = threading.Lock(), {}
        self._freed.clear()

    def _reuse(self, least: int, most: int) -> Block | None:
        """The idle block that needs the fewest fresh pages, and then leaves the fewest unused.

        Of equal ones, the last freed, so that those to spare stay idle and are given back.
        """
        fitting = [block for block in reversed(self._idle) if least <= block.size <= most]
        if not fitting:
            return None
        block = min(fitting, key=lambda block: (max(0, least - block.touched), block.touched))
        del self._idle[block]
        return block

    def _new_block(self, size: int) -> Block:
        return Block(size)

    def _give_back(self, block: Block) -> None:
        del self._idle[block]

    def _free(self, block: Block) -> None:
        if not self._closed:
            self._freed.append(block)


class SharedArena(Arena):
    """A worker process's arena. Its blocks are parts of a file that the training process maps."""

    def __init__(self, descriptor: int, start: int = 0) -> None:
        super().__init__()
        self._descriptor, self._end = descriptor, start
        self.given_back: list[int] = []
        """The offsets of blocks that have ended. No later block has the same offset."""

    def _new_block(self, size: int) -> Block:
        os.ftruncate(self._descriptor, self._end + size)
        self._end += size
        return Block(size, self._descriptor, self._end - size)

    def _give_back(self, block: Block) -> None:
        super()._give_back(block)
        libc.madvise(block.address, block.size, mmap.MADV_REMOVE)
        self.given_back.append(block.offset)


def _after_fork() -> None:
    for arena in list(_arenas):
        arena._forget_idle()


_arenas: "weakref.WeakSet[Arena]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
