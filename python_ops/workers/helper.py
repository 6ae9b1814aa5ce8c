"""A process that runs functions of `python_ops` for a worker thread, outside the GIL.

It is a fresh interpreter, not a fork, and imports neither torch nor the user's script. Calls travel
as MessagePack, decoded by the function's annotations; arrays in the arena travel by address.
"""

import importlib
import mmap
import os
import socket
import subprocess
import sys
import traceback
import typing
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np

from python_ops.errors import BadData
from python_ops.storage.extents import Content, Span
from python_ops.workers.arena import Arena
from python_ops.workers.resident import Resident

_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; from python_ops.workers.helper import serve; serve()"
)
ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_split = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


class _Channel:
    def __init__(self, connection: socket.socket, memory: mmap.mmap | None, arena: Arena | None):
        self.connection, self._memory, self._arena = connection, memory, arena
        self._residents: dict[int, Resident] = {}
        self._encoder = msgspec.msgpack.Encoder(enc_hook=self._encode_array)
        self._decoder = cache(partial(msgspec.msgpack.Decoder, dec_hook=self._decode_array))

    def send(self, *message: object) -> None:
        data = bytearray(8)
        self._encoder.encode_into(message, data, 8)
        data[:8] = (len(data) - 8).to_bytes(8, "little")
        self.connection.sendall(data, socket.MSG_NOSIGNAL)

    def receive(self) -> list[msgspec.Raw]:
        size = int.from_bytes(self._exactly(8), "little")
        return _split(self._exactly(size))

    def decode(self, raw: msgspec.Raw, kind: Any) -> Any:
        return self._decoder(kind).decode(raw)

    def argument(self, raw: msgspec.Raw, kind: Any) -> Any:
        if Resident not in getattr(kind, "__mro__", ()):
            return self.decode(raw, kind)
        key, value = self.decode(raw, tuple[int, kind | None])
        return self._residents.setdefault(key, value)

    def _exactly(self, size: int) -> bytearray:
        data, done = bytearray(size), 0
        while done < size:
            count = self.connection.recv_into(memoryview(data)[done:], 0, socket.MSG_WAITALL)
            if not count:
                raise EOFError
            done += count
        return data

    def _encode_array(self, array: np.ndarray) -> object:
        offset = array.ctypes.data - self._arena.address if self._arena else -1
        if self._arena and 0 <= offset < self._arena.size:
            return array.shape, array.dtype.str, offset, array.strides
        return array.shape, array.dtype.str, array.tobytes(), None

    def _decode_array(self, _: type, fields: Any) -> np.ndarray:
        shape, dtype, place, strides = fields
        if isinstance(place, bytes):  # read-only, so that a write cannot go astray unnoticed
            return np.ndarray(shape, dtype, place)
        return np.ndarray(shape, dtype, self._memory, place, strides)


class Helper:
    """One process, serving one call at a time. It ends when its parent does."""

    def __init__(self, arena: Arena) -> None:
        ours, theirs = socket.socketpair()
        ours.settimeout(None)
        descriptors = [theirs.fileno(), arena.descriptor]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *map(str, descriptors), *map(str, sys.path)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                env={**os.environ, **ENVIRONMENT},
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )
        self._channel = _Channel(ours, None, arena)
        self._residents: dict[int, Resident] = {}

    def call(self, function: Callable[..., Any], *args: object) -> Any:
        try:
            self._channel.send(function.__module__, function.__name__, *map(self._once, args))
            outcome, value = self._channel.receive()
        except (EOFError, OSError):
            self.stop()
            raise RuntimeError(
                f"a worker process ended with status {self._process.returncode} in "
                f"{function.__name__}; status -9 usually means that memory ran out"
            ) from None
        match self._channel.decode(outcome, str):
            case "returned":
                return self._channel.decode(value, _annotations(function)[-1])
            case "bad data":
                raise BadData(self._channel.decode(value, str))
        raise RuntimeError(f"in a worker process:\n{self._channel.decode(value, str)}")

    def _once(self, value: object) -> object:
        if not isinstance(value, Resident):
            return value
        known = id(value) in self._residents
        self._residents[id(value)] = value
        return id(value), None if known else value

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.stop()
        self._channel.connection.close()


@cache
def _annotations(function: Callable[..., Any]) -> list[Any]:
    """The types of the arguments, then of the result."""
    hints = typing.get_type_hints(function).values()
    return [Span | bytes if hint == Content else hint for hint in hints]


def serve() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.settimeout(None)
    channel = _Channel(connection, mmap.mmap(int(sys.argv[2]), 0), None)
    try:
        while True:
            channel.send(*_answer(channel, *channel.receive()))
    except (EOFError, ConnectionError):
        pass


def _answer(channel: _Channel, module: msgspec.Raw, name: msgspec.Raw, *raw: msgspec.Raw) -> tuple:
    try:
        home = importlib.import_module(channel.decode(module, str))
        function = getattr(home, channel.decode(name, str))
        return "returned", function(*map(channel.argument, raw, _annotations(function)))
    except BadData as error:
        return "bad data", str(error)
    except Exception:
        return "failed", traceback.format_exc()
