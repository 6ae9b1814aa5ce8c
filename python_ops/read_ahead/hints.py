"""Telling the kernel of coming reads of local files."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue

from python_ops.plan.steps import Draw
from python_ops.read_ahead.reads import Read, Reads
from python_ops.storage.files import Storage
from python_ops.storage.paths import is_remote
from python_ops.workers.threads import THREAD_NAME, end_threads

_STEP = 512 * 1024  # The kernel cuts a hint down to one request of the device.
_MOST_BYTES = 64 * 2**20
_IDLE_AFTER, _ONE_IN = 16, 64  # samples


class Hinter:
    """Gives hints on a thread, as opening a file may take long. While they are of no use, it
    looks at only one sample in many, to notice when that changes."""

    def __init__(self, reads: Reads, ahead: int) -> None:
        self._reads, self._ahead = reads, ahead
        self.remote_url: str | None = None
        """The latest remote URL seen."""
        self._queue: SimpleQueue[Sequence[Draw] | None] = SimpleQueue()
        self._needless = self._passed = 0
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name=f"{THREAD_NAME}-hint", daemon=True)
        self._thread.start()

    def add(self, draws: Sequence[Draw]) -> None:
        if self._needless >= _IDLE_AFTER:
            self._passed += len(draws)
            if self._passed < _ONE_IN:
                return
            self._passed, draws = 0, draws[:1]
        self._queue.put(draws)

    def close(self, deadline: float) -> None:
        self._closed = True
        end_threads([self._thread], self._queue, deadline)

    def _serve(self) -> None:
        while draws := self._queue.get():
            # With more behind them than are ever ahead, the workers have overtaken these.
            if self._queue.qsize() <= 2 * self._ahead // len(draws) + 2:
                for draw in draws:
                    self._needless = 0 if self._helps(draw) else self._needless + 1

    def _helps(self, draw: Draw) -> bool:
        helped = False
        with suppress(Exception):  # The worker will meet it too.
            for read in () if self._closed else self._reads.of(draw):
                if is_remote(read.place.path):
                    self.remote_url = read.place.path
                else:
                    helped |= hint(self._reads.storage, read)
        return helped


def hint(storage: Storage, read: Read) -> bool:
    """Have the disk start on a file. False if that was of no use, as when it is in memory."""
    if read.is_cached and read.is_cached():
        return False
    helped = False
    with storage.open(read.place.path) as extent:
        for start, stop in read.within(extent):
            if not _is_in_memory(file := extent.fileno(), (start + stop) // 2):
                helped = True
                for offset in range(start, min(stop, start + _MOST_BYTES), _STEP):
                    os.posix_fadvise(
                        file, offset, min(_STEP, stop - offset), os.POSIX_FADV_WILLNEED
                    )
    return helped


def _is_in_memory(descriptor: int, offset: int) -> bool:
    """False, too, where the file system or this build of Python cannot tell."""
    with suppress(OSError, AttributeError):
        os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
        return True
    return False
