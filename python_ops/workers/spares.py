"""Worker processes that start while a loader is still reading its catalog."""

import os
import sys
import threading
from contextlib import suppress

from python_ops.workers.channel import MOST_DESCRIPTORS
from python_ops.workers.parcel import Parcel
from python_ops.workers.process import WorkerProcess
from python_ops.workers.threads import THREAD_NAME

AFTER_SECONDS = 0.25
"""A catalog that takes less time could hide little of a start, and is often too small for one."""
_MOST = 32  # This process may not know yet how many ranks share the cores.


class Spares:
    """They import `module`, and then wait. Those that are taken end when this is closed."""

    def __init__(self, count: int, module: str) -> None:
        self.count, self._module, self._owner = count, module, os.getpid()
        self._processes: list[WorkerProcess] = []
        self._surroundings: tuple = ()
        self._no_more, self._started, self._closed = (threading.Event() for _ in range(3))
        self._thread = threading.Thread(target=self._run, name=f"{THREAD_NAME}-spares", daemon=True)
        self._thread.start()

    def start_no_more(self) -> None:
        self._no_more.set()

    def take(self, count: int, parcel: Parcel | None) -> list[WorkerProcess]:
        """Up to `count`, if they are as good as new ones for this parcel. The rest are ended."""
        if os.getpid() != self._owner:
            return []
        self._no_more.set()
        self._started.wait()
        fits = parcel is not None and len(parcel.descriptors) <= MOST_DESCRIPTORS
        kept = count if self._processes and fits and self._surroundings == _surroundings() else 0
        processes, self._processes = self._processes, []
        for process in processes[kept:]:
            process.close()
        return processes[:kept]

    def abandon(self) -> None:
        """Close without waiting, for the garbage collector, which may run on any thread."""
        if os.getpid() == self._owner:
            self._no_more.set()
            self._closed.set()

    def close(self) -> None:
        self.abandon()
        if os.getpid() == self._owner:
            self._thread.join()

    def _run(self) -> None:
        try:
            self._no_more.wait(AFTER_SECONDS)
            with suppress(OSError):  # The pool tries again, and tells.
                self._surroundings = _surroundings()
                while len(self._processes) < min(self.count, _MOST) and not self._no_more.is_set():
                    self._processes.append(WorkerProcess(None, self._module))
        finally:
            any_started = bool(self._processes)
            self._started.set()
        if any_started:
            self._closed.wait()  # A process ends with the thread that started it.
        while self._processes:
            self._processes.pop().close()


def _surroundings() -> tuple:
    """What a process inherits, and the user's script may change before the first batch."""
    folder = os.stat(".")
    return dict(os.environ), list(sys.path), folder.st_dev, folder.st_ino, os.sched_getaffinity(0)
