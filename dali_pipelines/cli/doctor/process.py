"""The process in which `doctor` runs its routes, so that it outlives one that crashes or hangs."""

import faulthandler
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from python_ops.workers import libc

T = TypeVar("T")
_START_SECONDS = 120.0  # Importing PyTorch and DALI from a network disk is slow.
_CONTEXT = multiprocessing.get_context("spawn")  # A fork could not use CUDA.


class Lost(Exception):
    """The call gave no answer. Why is in the process's output."""


class Process:
    """Runs one call at a time. It starts with the first call, and again after it was stopped."""

    def __init__(self, log: Path) -> None:
        self._log, self._read = log, 0
        self._process: Any = None
        log.touch()

    def call(self, work: Callable[[], T], seconds: float) -> T:
        if self._process is None:
            self._pipe, theirs = _CONTEXT.Pipe()
            self._process = _CONTEXT.Process(target=_serve, args=(theirs, self._log), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((work, seconds))
            if self._pipe.poll(seconds + _START_SECONDS):
                return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(5)
        status = self._process.exitcode
        self.stop()
        if status is None or b"Timeout (" in self._log.read_bytes()[self._read :]:
            raise Lost(f"hung for {seconds:g} s")
        raise Lost(f"crashed: {signal.strsignal(-status) if status < 0 else f'status {status}'}")

    def output(self) -> str:
        """What it has printed since this was last asked: DALI's messages, or where it ended."""
        new = self._log.read_bytes()[self._read :]
        self._read += len(new)
        return new.decode(errors="replace")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.join(5)
            self._pipe.close()


def _serve(pipe: Connection, log: Path) -> None:
    libc.end_with_parent()
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in 1, 2:
        os.dup2(descriptor, stream)
    faulthandler.enable(descriptor)
    while True:
        try:
            work, seconds = pipe.recv()
            # This prints every thread's stack and ends the process, even if one holds the GIL.
            faulthandler.dump_traceback_later(seconds, exit=True, file=descriptor)
            answer = work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # An ordinary exit would wait for whatever is stuck.
        faulthandler.cancel_dump_traceback_later()
        pipe.send(answer)
