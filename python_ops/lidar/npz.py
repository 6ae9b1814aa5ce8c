"""Arrays of an NPZ file, row by row along their first axis. Nothing is unpickled."""

import math
from collections.abc import Iterator

import numpy as np

from python_ops.errors import BadData
from python_ops.lidar.archive import Archive
from python_ops.storage.extents import Extent
from python_ops.storage.npy import read_header

FLAGS = "biuf"
"""The kinds of dtype that a mask or a flag may have."""


class Npz:
    """With `check`, each member that is read is read to its end, and its CRC compared."""

    def __init__(self, extent: Extent, check: bool, max_bytes: int) -> None:
        self.archive, self.check, self.max_bytes = Archive(extent), check, max_bytes
        self.members = {i.filename.removesuffix(".npy"): i for i in self.archive.zip.infolist()}

    def array(self, name: str, check: bool = False) -> "Array":
        if name not in self.members:
            raise BadData(f"has no member {name}")
        return Array(self, name, check or self.check)


class Array:
    """Its header is read on opening. Its data can be read once."""

    def __init__(self, npz: Npz, name: str, check: bool) -> None:
        self.name, self._max_bytes = name, npz.max_bytes
        self._stream = stream = npz.archive.stream(npz.members[name], check)
        self.shape, self._fortran, self.dtype = read_header(stream.read, name)
        self.size = math.prod(self.shape)
        declared = self.size * self.dtype.itemsize
        if declared != stream.remaining or not self.dtype.itemsize:
            raise BadData(
                f"{name} declares shape {self.shape} of {self.dtype}, {declared} bytes, "
                f"but holds {stream.remaining}"
            )

    def expect(self, kinds: str, *shape: int | None) -> "Array":
        """Check the dtype's kind, and the sizes that are not None."""
        fits = len(shape) == len(self.shape) and all(
            wanted in (None, found) for wanted, found in zip(shape, self.shape, strict=True)
        )
        if not fits:
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise BadData(f"{self.name} has shape {self.shape}, but ({wanted}) is needed")
        if self.dtype.kind not in kinds or self.dtype.itemsize > 8:
            wanted = {"f": "floats", "b": "booleans", "i": "integers"}[kinds[0]]
            raise BadData(f"{self.name} has dtype {self.dtype}, but {wanted} are needed")
        return self

    def whole(self) -> np.ndarray:
        array = self._take(self.shape, "F" if self._fortran else "C")
        self._stream.finish()
        return array

    def window(self, rows: range) -> np.ndarray:
        if self._fortran:
            return self.whole()[rows.start : rows.stop : rows.step]
        runs = [self._take((count, *self.shape[1:]), "C") for _, count in self._runs(rows)]
        return runs[0] if len(runs) == 1 else np.concatenate(runs)

    def fill(self, rows: range, out: np.ndarray) -> None:
        """Copy rows into contiguous `out`, in its dtype."""
        if self._fortran:
            self._convert(self.window(rows), out)
            return
        for place, count in self._runs(rows):
            run = out[place : place + count]
            if self.dtype == out.dtype:
                self._stream.read_into(run.reshape(-1).view(np.uint8).data)
            else:
                for row in run:
                    self._convert(self._take(self.shape[1:], "C"), row)

    def _runs(self, rows: range) -> Iterator[tuple[int, int]]:
        """Go to each run of adjacent rows. Yields its place among `rows`, and its length."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._stream.skip(rows.start * row_bytes)
        if rows.step == 1:
            yield 0, len(rows)
        else:
            for place in range(len(rows)):
                self._stream.skip((rows.step - 1) * row_bytes if place else 0)
                yield place, 1
        self._stream.finish()

    def _take(self, shape: tuple[int, ...], order: str) -> np.ndarray:
        size = math.prod(shape) * self.dtype.itemsize
        if size > self._max_bytes:
            raise BadData(
                f"{self.name} would take {size} bytes, but max_sample_bytes is {self._max_bytes}"
            )
        array = np.frombuffer(self._stream.read(size), self.dtype)
        array = array.reshape(shape) if order == "C" else array.reshape(shape[::-1]).T
        return array.astype(self.dtype.newbyteorder("="), copy=False)

    def _convert(self, values: np.ndarray, out: np.ndarray) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            out[:] = as_flags(self.name, values) if out.dtype == bool else values


def as_flags(name: str, values: np.ndarray) -> np.ndarray:
    """Any integer but 0 is true. A float such as 0.5 or NaN could mean either, and is refused."""
    flags = values != 0
    if values.dtype.kind == "f" and (unclear := flags & (values != 1)).any():
        raise BadData(f"{name} holds {values[unclear][0]}, but as floats it must hold 0.0 or 1.0")
    return flags
