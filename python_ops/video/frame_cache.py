"""A row's frames in the decoded cache, and the random steps that are left to take on them."""

from typing import Any

import msgspec
import numpy as np

from python_ops.storage import decoded
from python_ops.storage.cache import Cache
from python_ops.video.colour import Scaler
from python_ops.video.framing import Crop, Framing
from python_ops.video.timing import Span

RULES = 4
"""Raise it when the same file gives other frames, so that cached ones are not trusted."""


class Facts(msgspec.Struct, array_like=True):
    """What is stored beside the frames."""

    decoder: str
    fallback_reason: str | None
    size: tuple[int, int]
    times: list[float]
    span: Span
    declared: float | None


def store(cache: Cache, key: object, frames: np.ndarray, facts: Facts) -> None:
    decoded.store(cache, key, frames, facts=facts)


def load(cache: Cache, key: object) -> tuple[np.ndarray, Facts] | None:
    found: Any = decoded.load(cache, key)
    return found and (found[0], msgspec.convert(found[1]["facts"], Facts))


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
