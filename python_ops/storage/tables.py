"""Records and NumPy columns in one cached file: an index with no Python object per row.

The file holds the records end to end, the columns, a JSON footer, and the footer's length. Columns
are mapped, so the ranks of a machine share one copy; a record is read when it is asked for.
"""

import itertools
import mmap
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import msgspec
import numpy as np

from python_ops.errors import reading
from python_ops.storage.cache import Cache, reopened
from python_ops.storage.extents import Extent, LocalExtent, MemoryExtent

_SMALL = 256 * 1024  # A table this small is held in memory, and costs no open file.

_RULES = 13
"""Raise it when the same files give another table, so that cached ones are not trusted."""


class TableWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._columns: dict[str, array] = {"lengths": array("q")}
        self.notes: dict[str, Any] = {}
        """Facts about the whole table, stored as JSON."""

    def __len__(self) -> int:
        return len(self._columns["lengths"])

    def column(self, name: str, typecode: str) -> array:
        """A column to append to, with a type code of the `array` module."""
        return self._columns.setdefault(name, array(typecode))

    def add(self, records: Sequence[bytes]) -> None:
        self._file.write(b"".join(records))
        self._columns["lengths"].extend(map(len, records))

    def finish(self) -> None:
        ends = np.cumsum(np.frombuffer(self._columns.pop("lengths"), np.int64))
        columns = {name: np.asarray(values) for name, values in self._columns.items()}
        places = {}
        for name, values in {"ends": ends, **columns}.items():
            self._file.write(bytes(-self._file.tell() % 8))
            places[name] = (values.dtype.str, len(values), self._file.tell())
            self._file.write(values.data)
        footer = msgspec.json.encode((places, self.notes))
        self._file.write(footer + len(footer).to_bytes(8, "little"))


class Table:
    def __init__(self, source: BinaryIO | bytes, cache_dir: str = "") -> None:
        extent = (
            MemoryExtent(source) if isinstance(source, bytes) else LocalExtent(source, cache_dir)
        )
        weakref.finalize(self, extent.close)
        length = int.from_bytes(extent.read(extent.size - 8, 8), "little")
        places, self.notes = msgspec.json.decode(
            extent.read(extent.size - 8 - length, length),
            type=tuple[dict[str, tuple[str, int, int]], dict[str, Any]],
        )
        self._extent: Extent = extent
        if isinstance(extent, LocalExtent) and extent.size > _SMALL:
            with reading(cache_dir):
                content: Any = mmap.mmap(extent.fileno(), 0, access=mmap.ACCESS_READ)
        else:
            content = extent.read(0, extent.size)
            self._extent = MemoryExtent(content)
            extent.close()
        self.columns = {name: np.frombuffer(content, *place) for name, place in places.items()}
        self._ends = self.columns.pop("ends")

    def __reduce__(self) -> tuple:
        return Table, (self._extent.read(0, self._extent.size),)

    def __deepcopy__(self, _: dict) -> "Table":
        return self  # It never changes.

    def __len__(self) -> int:
        return len(self._ends)

    @property
    def bytes_in_memory(self) -> int:
        """0 for a table that holds its file open instead."""
        return self._extent.size if isinstance(self._extent, MemoryExtent) else 0

    def record(self, index: int) -> bytes:
        start = int(self._ends[index - 1]) if index else 0
        return self._extent.read(start, int(self._ends[index]) - start)

    def records(self) -> Iterator[list[bytes]]:
        """All of them, many at a time."""
        for first in range(0, len(self), 4096):
            start = int(self._ends[first - 1]) if first else 0
            ends = (self._ends[first : first + 4096] - start).tolist()
            block = self._extent.read(start, ends[-1])
            yield [block[begin:end] for begin, end in itertools.pairwise([0, *ends])]


def cached_table(
    cache: Cache, kind: str, key: object, fill: Callable[[TableWriter], None]
) -> Table:
    """The table for `key`, which `fill` writes once per machine; or each time, if it is None."""

    def write(file: BinaryIO) -> None:
        writer = TableWriter(file)
        fill(writer)
        writer.finish()

    def read(file: BinaryIO) -> Table:
        return Table(reopened(file), cache.folder)

    if key is not None:
        return cache.load(kind, (_RULES, key), read, write)
    with cache.writing(), cache.temporary() as file:
        write(file)
        file.flush()
        return read(file)
