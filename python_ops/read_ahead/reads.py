"""What a kind of data tells of the files that a sample will read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from python_ops.plan.steps import Draw
from python_ops.storage.extents import RemoteExtent
from python_ops.storage.files import Storage
from python_ops.storage.tar.reading import ONE_REQUEST, FileRef

ByteRange = tuple[int, int]
"""The first of some bytes, and the one after the last."""
_GAP_BYTES = 64 * 1024


def joined(spans: Iterable[ByteRange], gap: int = _GAP_BYTES) -> list[ByteRange]:
    """In order, and those that lie close together as one."""
    runs: list[ByteRange] = []
    for start, stop in sorted(span for span in spans if span[0] < span[1]):
        if runs and start <= runs[-1][1] + gap:
            runs[-1] = runs[-1][0], max(runs[-1][1], stop)
        else:
            runs.append((start, stop))
    return runs


class Read(NamedTuple):
    """A guess that is wrong costs time, but changes no sample."""

    place: FileRef
    whole_up_to: float = math.inf
    """Of a larger file, the sample uses only a part."""
    spans: Callable[[RemoteExtent], Iterable[ByteRange]] | None = None
    """Finds that part, by reading as little as it can. What it reads is held too."""
    is_cached: Callable[[], bool] | None = None
    """Whether the decoded cache makes the read needless."""

    def within(self, extent: RemoteExtent) -> list[ByteRange]:
        """What will be read of the file at `place.path`, which `extent` is until it is narrowed."""
        member = self.place.member
        header, first = (member.header, member.start) if member else (0, 0)
        size = member.size if member else extent.size
        if size <= max(self.whole_up_to, ONE_REQUEST):
            return [(header, first + size)]
        extent.narrow(first, size)
        found = self.spans(extent) if self.spans else ()
        inside = [(first + max(0, start), first + min(size, stop)) for start, stop in found]
        return joined([(header, first), *inside])


@dataclass(eq=False)
class Reads(ABC):
    storage: Storage

    @abstractmethod
    def of(self, draw: Draw) -> Iterable[Read]:
        """From the catalog alone. An error is left for the worker to meet and report."""
