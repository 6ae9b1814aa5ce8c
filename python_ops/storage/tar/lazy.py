"""A table of the samples in indexed shards, which opens a shard when it is first needed."""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from python_ops.errors import Mismatch, blame
from python_ops.storage.files import each_file
from python_ops.storage.lru import LruCache
from python_ops.storage.tables import Table
from python_ops.storage.tar.index import AGAIN, Outline

_BYTES_IN_MEMORY = 64 * 2**20
_OPEN_FILES = 16


def shard_digest(fingerprints: Iterable[str]) -> str:
    return hashlib.sha1(" ".join(fingerprints).encode(), usedforsecurity=False).hexdigest()


@dataclass(eq=False)
class ShardTables:
    """A cached table for each shard. The latest stay open."""

    shards: list[str]
    make: Callable[[int], Table]
    """Given a shard's number."""
    _open: LruCache[Table] = field(default_factory=lambda: LruCache(_BYTES_IN_MEMORY))

    def __getitem__(self, number: int) -> Table:
        if (table := self._open.get(number)) is None:
            with blame(self.shards[number]):
                table = self.make(number)
            self._open.put(number, table, table.bytes_in_memory or _BYTES_IN_MEMORY // _OPEN_FILES)
        return table


class OutlinedTable:
    """Reads like the `Table` that `whole` would make of all the shards."""

    def __init__(
        self, tables: ShardTables, outlines: list[Outline], whole: Callable[[], Table]
    ) -> None:
        self._tables, self.whole = tables, whole
        self._fingerprints = [outline.fingerprint for outline in outlines]
        counts = [outline.count for outline in outlines]
        self._starts = [0, *itertools.accumulate(counts)]
        self.columns = {"shard": np.repeat(np.arange(len(counts), dtype=np.int32), counts)}
        digest = shard_digest(self._fingerprints)
        self.notes: dict[str, Any] = {"digest": digest, "shard_digest": digest}

    def __len__(self) -> int:
        return self._starts[-1]

    def record(self, index: int) -> bytes:
        number = bisect.bisect_right(self._starts, index) - 1
        return self._table(number).record(index - self._starts[number])

    def records(self) -> Iterator[list[bytes]]:
        for table in each_file(self._table, self._tables.shards):
            yield from table.records()

    def _table(self, number: int) -> Table:
        table, count = self._tables[number], self._starts[number + 1] - self._starts[number]
        digest = shard_digest([self._fingerprints[number]])
        if (len(table), table.notes["shard_digest"]) != (count, digest):
            cause = f"no longer has the samples that its index lists: {AGAIN} again"
            raise Mismatch(self._tables.shards[number], "", cause)
        return table


def digest_by(table: Table | OutlinedTable, digest: str, shards: bool) -> str:
    """A source's `digest`, which starts with its table's, by `shards` or else by rows."""
    rest = digest.removeprefix(table.notes["digest"])
    if shards:
        return table.notes.get("shard_digest", table.notes["digest"]) + rest
    return (table.whole() if isinstance(table, OutlinedTable) else table).notes["digest"] + rest
