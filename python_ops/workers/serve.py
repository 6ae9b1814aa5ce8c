"""The program of a worker process: it unpacks the data set, and loads each sample that is asked.

`process.py` is the other end.
"""

import importlib
import os
import pickle
import socket
import traceback
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from python_ops.errors import DataError, NotPortable, bare, summary
from python_ops.plan.randomness import KeyedRandom
from python_ops.plan.steps import Draw
from python_ops.samples.loading import SampleLoader
from python_ops.samples.sample import Sample
from python_ops.storage.held import NOTHING, holding
from python_ops.storage.remote.hosts import HostNews
from python_ops.workers import inherit
from python_ops.workers.arena import Arena, SharedArena, block_of
from python_ops.workers.channel import Channel
from python_ops.workers.interpreter import settle
from python_ops.workers.parcel import unpack
from python_ops.workers.pickling import dumps


class _Server:
    def __init__(self, channel: Channel, memory: int) -> None:
        self._channel, self._arena, self._scratch = channel, SharedArena(memory), Arena()
        self._lent: dict[int, np.ndarray] = {}
        """By their block's offset, the arrays that the training process still uses."""
        self._warnings: list[tuple[str, type[Warning]]] = []
        self._hosts = HostNews()
        warnings.showwarning = self._keep_warning

    def run(self, parcel: int) -> None:
        try:
            loader = unpack(parcel)
        except Exception as error:  # Unpickling imports and runs the user's code.
            self._send("not portable", f"a worker process cannot unpickle it: {summary(error)}")
            return
        self._send("ready", None)
        while True:
            row, key, lap, given, held, returned, hosts = pickle.loads(self._channel.receive())
            self._hosts.receive(hosts)
            for offset in returned:
                del self._lent[offset]
            with holding(held or NOTHING):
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
        self._channel.send(dumps((outcome, content, *news, self._hosts.to_send())))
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
        return bare(error)
    return RuntimeError(str(error))


def main(connection: int, memory: int, parcel: int | str) -> None:
    """In place of a parcel that is not ready yet, it is given a module to import meanwhile."""
    settle()
    channel = Channel(socket.socket(fileno=connection))
    # The end of the connection tells that this process has died, so no child may hold it open.
    os.set_inheritable(connection, False)
    os.register_at_fork(after_in_child=channel.close)
    with suppress(EOFError, ConnectionError):
        server = _Server(channel, memory)
        if isinstance(parcel, str):
            importlib.import_module(parcel)
            inherit.renumber(dict(descriptors := channel.receive_descriptors()))
            parcel = descriptors[0][0]
        server.run(parcel)
