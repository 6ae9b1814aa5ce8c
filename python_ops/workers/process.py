"""A worker process, as the training process sees it. `serve.py` is the other end."""

import os
import pickle
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from python_ops.errors import NotPortable
from python_ops.plan.steps import Draw
from python_ops.samples.sample import Sample
from python_ops.storage.held import Held
from python_ops.storage.remote.hosts import HostNews
from python_ops.workers import libc
from python_ops.workers.arena import Block
from python_ops.workers.channel import Channel
from python_ops.workers.interpreter import Interpreter
from python_ops.workers.parcel import Parcel

ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "TOKENIZERS_PARALLELISM": "false",
    # Else glibc gives a decoder's memory back after each sample, and faults it in for the next.
    **dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(32 * 2**20)),
}

# What a damaged file can do to a decoder. Other signals come from the machine or its users.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)

Warn = Callable[[str, type[Warning]], None]


class WorkerDied(Exception):
    """The message says how the process ended, and `at_work` whether it was loading a sample."""

    def __init__(self, status: int, at_work: bool) -> None:
        how = f"exit status {status}"
        if status < 0:
            hint = ", which usually means that memory ran out" * (-status == signal.SIGKILL)
            how = f"signal {-status} ({signal.strsignal(-status)}){hint}"
        super().__init__(how)
        self.at_work, self.crashed = at_work, -status in _CRASHES


class WorkerTraceback(Exception):
    """Shows, as the cause of an error, where in a worker process it was raised."""


@dataclass(slots=True)
class Reply:
    """A sample that is still pickled. A batch's are unpickled together, while that code is in the
    CPU's cache, which holds the GIL for less."""

    draw: Draw
    pickled: bytes
    large: dict[str, np.ndarray]

    def sample(self) -> Sample:
        fields, small, *notes = pickle.loads(self.pickled)
        for name, shape, dtype, content in small:
            fields[name] = np.ndarray(shape, dtype, content)
        fields.update(self.large)
        return Sample(self.draw, fields, *notes)


class WorkerProcess:
    """It ends if the thread that started it does. One thread uses it, and any may `kill` it."""

    def __init__(self, parcel: Parcel | None, module: str = "") -> None:
        """Without a parcel it imports `module`, and is sent the parcel by `begin`."""
        self._is_early, self._hosts = parcel is None, HostNews()
        self._blocks: dict[int, Block] = {}
        self._returned: deque[Block] = deque()
        """Blocks whose arrays have been dropped here, which the worker has yet to be told."""
        with ExitStack() as opened:
            self._memory = libc.memory_file()
            opened.callback(os.close, self._memory)
            ours, theirs = socket.socketpair()
            self._channel = Channel(opened.enter_context(ours))
            with theirs:
                own, inherited = (
                    (theirs.fileno(), self._memory),
                    parcel.descriptors if parcel else [],
                )
                arguments = *own, inherited[0] if parcel else module
                self._process = Interpreter(
                    "python_ops.workers.serve", arguments, [*own, *inherited], ENVIRONMENT
                )
            self._opened = opened.pop_all()

    def begin(self, parcel: Parcel, warn: Warn) -> None:
        """Returns once it has unpacked the parcel."""
        self._warn = warn
        if self._is_early:
            self._channel.send_descriptors(parcel.descriptors)
        self._exchange(None)

    def load(self, draw: Draw, given: Any, held: Held) -> Reply:
        returned = [self._returned.popleft().offset for _ in range(len(self._returned))]
        request = draw.row, draw.rng.key, draw.lap, given, held if held.files else None
        pickled, lent = self._exchange((*request, returned, self._hosts.to_send()))
        large = {
            name: self._block(offset, size).array(shape, dtype, self._returned.append)
            for name, shape, dtype, offset, size in lent
        }
        return Reply(draw, pickled, large)

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._opened.close()

    def _exchange(self, request: tuple | None) -> Any:
        try:
            if request:
                self._channel.send(pickle.dumps(request))
            message = self._channel.receive()
        except (EOFError, OSError) as error:
            # Only a process that had read the request leaves a plain end of file.
            raise WorkerDied(self._exit_status(), at_work=isinstance(error, EOFError)) from None
        outcome, content, given_back, warned, hosts = pickle.loads(message)
        self._hosts.receive(hosts)
        for offset in given_back:
            self._blocks.pop(offset, None)
        for text, category in warned:
            self._warn(text, category)
        if outcome == "not portable":
            raise NotPortable(content)
        if outcome == "error":
            raise content[0] from WorkerTraceback(f"\n{content[1]}") if content[1] else None
        return content

    def _block(self, offset: int, size: int) -> Block:
        if offset not in self._blocks:
            self._blocks[offset] = Block(size, self._memory, offset)
            self._blocks[offset].hide_from_forks()
        return self._blocks[offset]

    def _exit_status(self) -> int:
        with suppress(subprocess.TimeoutExpired):  # An interpreter takes a moment to exit.
            self._process.wait(1)
        self.kill()
        return self._process.wait()
