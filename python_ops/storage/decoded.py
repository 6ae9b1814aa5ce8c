"""Decoded samples in the cache: arrays that are mapped, not read."""

import math
import mmap
from collections.abc import Mapping
from typing import Any, BinaryIO

import msgspec
import numpy as np

from python_ops.storage.cache import Cache

_KIND = "decoded"
_ALIGNMENT = 64
_Header = tuple[dict[str, tuple[str, list[int], int]], dict[str, Any]]


def store(cache: Cache, key: object, arrays: Mapping[str, np.ndarray], **notes: Any) -> None:
    """Keep the arrays, and some JSON notes, if there is room."""

    def write(file: BinaryIO) -> None:
        places = {}
        for name, array in arrays.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            places[name] = (array.dtype.str, array.shape, file.tell())
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        header = msgspec.json.encode((places, notes))
        file.write(header + len(header).to_bytes(8, "little"))

    cache.offer(_KIND, key, write)


def load(cache: Cache, key: object) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
    """Read-only arrays and their notes. They hold a file open until they are dropped."""
    file = cache.get(_KIND, key)
    if file is None:
        return None
    try:
        with file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        length = int.from_bytes(content[-8:], "little")
        places, notes = msgspec.json.decode(content[-8 - length : -8], type=_Header)
        return {
            name: np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape)
            for name, (dtype, shape, offset) in places.items()
        }, notes
    except (ValueError, msgspec.DecodeError):  # torn by a power cut
        cache.discard(_KIND, key)
        return None
