"""Which decoder a loader uses, and whether files qualify for DALI's reader."""

import threading
import warnings
from collections import OrderedDict
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dali_pipelines.engine.runtime import Runtime
from python_ops.errors import BadData, DataError, Mismatch
from python_ops.plan.catalog import Catalog
from python_ops.storage.files import Storage
from python_ops.storage.paths import is_remote
from python_ops.video.catalog import Entry, VideoPart
from python_ops.video.fragment import survey

DECODERS = ("auto", "dali_reader", "dali_decoder", "pyav")
TOLERANCE = 3.0
"""The mean absolute difference from PyAV that a frame may have, of 255."""

_MOST_READER_FILES = 2000
_MOST_READER_ROWS = 100_000


class FileFacts(NamedTuple):
    codec: str
    size: tuple[int, int]
    times: np.ndarray
    end: float
    obstacle: str | None


class Router:
    def __init__(
        self, asked: str, reader_possible: bool, catalog: Catalog[VideoPart], storage: Storage
    ) -> None:
        self.asked, self._reader_possible = asked, reader_possible
        self._catalog, self._storage = catalog, storage
        self._chosen = None if asked == "auto" else asked
        self._facts: OrderedDict[tuple, FileFacts] = OrderedDict()
        self._first: tuple[FileFacts, str] | None = None
        self._lock = threading.Lock()
        self.unproven = {"dali_reader", "dali_decoder"} if asked == "auto" else set()
        """Decoders whose first batch has yet to be compared with PyAV's."""
        self.abandoned: str | None = None
        """Why everything now goes through PyAV."""

    def decoder(self, runtime: Runtime) -> str:
        with self._lock:
            if self._chosen is None:
                self._chosen = "pyav"
                if runtime.as_on_gpu:
                    self._chosen = "dali_reader" if self._all_qualify(runtime) else "dali_decoder"
            return self._chosen

    def abandon(self, reason: str, detail: str) -> None:
        self._chosen, self.abandoned = "pyav", reason
        warnings.warn(f"{reason} ({detail}); decoding with PyAV from now on", stacklevel=2)

    def reader_facts(self, entry: Entry, runtime: Runtime) -> FileFacts:
        """What the reader needs to know of a file, or why it cannot read it."""
        path = entry.video.path
        facts = None if is_remote(path) else self._survey(entry, runtime)
        obstacle = facts.obstacle if facts else "not a local file"
        if facts and not obstacle:
            first, other = self._first = self._first or (facts, path)
            if facts.codec != first.codec:
                obstacle = f"codec {facts.codec}, while {other} has {first.codec}"
            elif facts.size != first.size:
                obstacle = f"size {facts.size}, while {other} has {first.size}"
            else:
                return facts
        cause = f"decoder='dali_reader' cannot take it ({obstacle}): use decoder='dali_decoder'"
        raise Mismatch(path, entry.location, cause)

    def _survey(self, entry: Entry, runtime: Runtime) -> FileFacts:
        key = entry.video.identity(self._storage)
        if key not in self._facts:
            with entry.video.open(self._storage) as extent:
                found = runtime.call(survey, extent, runtime.device.type == "cuda")
            self._facts[key] = FileFacts(
                found.picture.codec,
                found.picture.upright_size,
                np.array(found.times),
                found.end,
                found.obstacle,
            )
            if len(self._facts) > _MOST_READER_FILES:
                self._facts.popitem(last=False)
        return self._facts[key]

    def _all_qualify(self, runtime: Runtime) -> bool:
        if not self._reader_possible or len(self._catalog) > _MOST_READER_ROWS:
            return False
        entries: dict[str, Entry] = {}
        for row in range(len(self._catalog)):
            part, index = self._catalog.locate(row)
            with suppress(DataError):  # A bad sample is reported by its batch, whatever the route.
                entry = part.entry(index)
                entries[entry.video.path] = entry
            if len(entries) > _MOST_READER_FILES:
                return False
        for entry in entries.values():
            try:
                self.reader_facts(entry, runtime)
            except Mismatch:
                return False
            except BadData:
                continue
        return True
