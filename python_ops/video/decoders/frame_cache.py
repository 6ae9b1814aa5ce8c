"""A row's frames in the decoded cache, and the random steps that are left to take on them."""

import math
import mmap
from typing import BinaryIO

import msgspec
import numpy as np

from python_ops.errors import reading
from python_ops.media.video.colour import Scaler
from python_ops.media.video.timing import TimeSpan
from python_ops.storage.cache import Cache
from python_ops.video.framing import Crop, Framing

KIND = "decoded"
RULES = 6
"""Raise it when the same file gives other frames, so that cached ones are not trusted."""


class Facts(msgspec.Struct, array_like=True):
    """What is stored beside the frames."""

    decoder: str
    fallback_reason: str | None
    size: tuple[int, int]
    pixel_aspect: float
    times: list[float]
    span: TimeSpan


def store(cache: Cache, key: object, frames: np.ndarray, facts: Facts) -> None:
    """Keep uint8 frames, if there is room. JSON follows them, and then its length."""

    def write(file: BinaryIO) -> None:
        footer = msgspec.json.encode((frames.shape, {"facts": facts}))
        file.write(np.ascontiguousarray(frames).data)
        file.write(footer + len(footer).to_bytes(8, "little"))

    cache.offer(KIND, key, write)


def load(cache: Cache, key: object) -> tuple[np.ndarray, Facts] | None:
    """The frames are mapped, read-only. They hold a file open until they are dropped."""
    file = cache.get(KIND, key)
    if file is None:
        return None
    try:
        with file, reading(cache.folder):
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        footer = content[-8 - int.from_bytes(content[-8:], "little") : -8]
        shape, notes = msgspec.json.decode(footer, type=tuple[list[int], dict[str, Facts]])
        return np.frombuffer(content, np.uint8, math.prod(shape)).reshape(shape), notes["facts"]
    except (ValueError, msgspec.DecodeError):  # torn by a power cut
        cache.discard(KIND, key)
        return None


def finish(
    frames: np.ndarray, picked: list[int] | None, kept: Framing, drawn: Framing, out: np.ndarray
) -> None:
    """From frames that were made by `kept` to those of `drawn`. `picked` None takes them all."""
    if kept == drawn or (kept.region, kept.scaled) == (drawn.region, drawn.scaled):
        crop = Crop(0, 0, *drawn.crop.size) if kept == drawn else drawn.crop
        for place, number in [(..., ...)] if picked is None else enumerate(picked):
            out[place] = crop.of(frames[number])
        return
    region, scaler = drawn.region.moved(drawn.source, kept.crop.size), Scaler()
    for place, number in enumerate(range(len(frames)) if picked is None else picked):
        out[place] = drawn.crop.of(scaler.resize(region.of(frames[number]), *drawn.crop.size))
