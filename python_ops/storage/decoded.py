"""A clip's decoded frames in the cache, which are mapped and not read."""

import math
import mmap
from typing import Any, BinaryIO

import msgspec
import numpy as np

from python_ops.errors import reading
from python_ops.storage.cache import Cache

_KIND = "decoded"


def store(cache: Cache, key: object, frames: np.ndarray, **notes: Any) -> None:
    """Keep uint8 frames, and some JSON notes, if there is room."""

    def write(file: BinaryIO) -> None:
        footer = msgspec.json.encode((frames.shape, notes))
        file.write(np.ascontiguousarray(frames).data)
        file.write(footer + len(footer).to_bytes(8, "little"))

    cache.offer(_KIND, key, write)


def load(cache: Cache, key: object) -> tuple[np.ndarray, dict[str, Any]] | None:
    """Read-only frames and their notes. They hold a file open until they are dropped."""
    file = cache.get(_KIND, key)
    if file is None:
        return None
    try:
        with file, reading(cache.folder):
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        footer = content[-8 - int.from_bytes(content[-8:], "little") : -8]
        shape, notes = msgspec.json.decode(footer, type=tuple[list[int], dict[str, Any]])
        return np.frombuffer(content, np.uint8, math.prod(shape)).reshape(shape), notes
    except (ValueError, msgspec.DecodeError):  # torn by a power cut
        cache.discard(_KIND, key)
        return None
