"""The program of a worker process: it unpacks the data set, and loads each sample that is asked.

It is a fresh interpreter and no fork, so it is safe beside CUDA and threads, and it does not import
the user's script. `process.py` is the other end.
"""

import os
import pickle
import socket
import sys
import traceback
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from python_ops.errors import DataError, NotPortable, summary
from python_ops.plan.randomness import KeyedRandom
from python_ops.plan.steps import Draw
from python_ops.samples.loading import SampleLoader
from python_ops.samples.sample import Sample
from python_ops.workers import libc
from python_ops.workers.arena import Arena, SharedArena, block_of
from python_ops.workers.channel import Channel
from python_ops.workers.parcel import unpack
from python_ops.workers.pickling import dumps

_NICENESS = 5


class _Server:
    def __init__(self, channel: Channel, memory: int) -> None:
        self._channel, self._arena, self._scratch = channel, SharedArena(memory), Arena()
        self._lent: dict[int, np.ndarray] = {}
        """By their block's offset, the arrays that the training process still uses."""
        self._warnings: list[tuple[str, type[Warning]]] = []
        warnings.showwarning = self._keep_warning

    def run(self, parcel: int) -> None:
        try:
            loader = unpack(parcel)
        except Exception as error:  # Unpickling imports and runs the user's code.
            self._send("not portable", f"a worker process cannot unpickle it: {summary(error)}")
            return
        self._send("ready", None)
        while True:
            row, key, lap, given, returned = pickle.loads(self._channel.receive())
            for offset in returned:
                del self._lent[offset]
            self._send(*self._load(loader, Draw(row, KeyedRandom(key), lap), given))

    def _load(self, loader: SampleLoader, draw: Draw, given: Any) -> tuple[str, Any]:
        try:
            sample = loader.load(draw, given, self._arena, self._scratch)
        except NotPortable as error:
            return "not portable", str(error)
        except DataError as error:
            return "error", (_portable(error), None)
        except Exception as error:
            return "error", (_portable(error), "".join(traceback.format_exception(error)))
        return self._packed(sample)

    def _packed(self, sample: Sample) -> tuple[str, Any]:
        """Large arrays go by their block's place in the shared file, and all else is pickled."""
        small, large = [], []
        for name, value in sample.fields.items():
            if isinstance(value, np.ndarray):
                sample.fields[name], described = None, (name, value.shape, value.dtype.str)
                if block := block_of(value):
                    self._lent[block.offset] = value
                    large.append((*described, block.offset, block.size))
                else:
                    small.append((*described, value.tobytes()))
        notes = sample.part, sample.counts, sample.notes, sample.seconds
        try:
            return "sample", (dumps((sample.fields, small, *notes)), large)
        except Exception as error:
            return "not portable", f"a sample cannot be pickled: {summary(error)}"

    def _send(self, outcome: str, content: Any) -> None:
        news = self._arena.given_back, self._warnings
        self._channel.send(dumps((outcome, content, *news)))
        for items in news:
            items.clear()

    def _keep_warning(self, message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        self._warnings.append((str(message), category))


def _portable(error: Exception) -> Exception:
    """The error, or one with its message if it would not survive pickling."""
    try:
        if str(pickle.loads(dumps(error))) == str(error):
            return error
    except Exception:
        pass
    if isinstance(error, DataError):
        return DataError(error.path, error.location, error.cause)
    return RuntimeError(str(error))


def main() -> None:
    descriptor, memory, parcel = map(int, sys.argv[1:4])
    libc.end_with_parent()
    # Workers may fill every core. A thread of the training process should not then have to wait for
    # one, least of all while it holds the GIL. A sandbox may refuse this.
    with suppress(OSError):
        os.nice(_NICENESS)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    channel = Channel(socket.socket(fileno=descriptor))
    # The end of the connection tells that this process has died, so no child may hold it open.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=channel.close)
    try:
        _Server(channel, memory).run(parcel)
    except (EOFError, ConnectionError):
        return
