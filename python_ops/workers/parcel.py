"""The data set, pickled once into a file in memory that every worker process maps.

Arrays and tensors lie beside the pickle, so all workers share one copy of their pages until one
writes to them. Catalogs and `np.memmap`s are not copied: workers open the same files.
"""

import bisect
import dataclasses
import io
import mmap
import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from python_ops.plan.catalog import SourceRows
from python_ops.storage.tables import Table
from python_ops.workers import inherit, libc
from python_ops.workers.pickling import Pickler

_ALIGNMENT = 64


class Parcel:
    """A worker process must inherit `descriptors`, and give the first of them to `unpack`."""

    def __init__(self, content: object, shared: Sequence[int] = ()) -> None:
        """`shared` are further descriptors for the workers."""
        self._file = file = open(libc.memory_file(), "w+b")  # noqa: SIM115
        self.descriptors = [file.fileno(), *shared]
        self._opened: dict[str, BinaryIO] = {}
        arrays: list[pickle.PickleBuffer] = []
        try:
            _Pickler(stream := io.BytesIO(), arrays, self).dump(content)
            places = []
            for piece in stream.getbuffer(), *(array.raw() for array in arrays):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                places.append((file.tell(), file.tell() + file.write(piece)))
            footer = pickle.dumps((places, inherit.capture()))
            file.write(footer + len(footer).to_bytes(8, "little"))
            file.flush()
        except BaseException:
            self.close()
            raise

    def open(self, path: str) -> int:
        """Held open, so that a worker that starts later finds the same file."""
        if path not in self._opened:
            self._opened[path] = open(path, "rb")  # noqa: SIM115
            self.descriptors.append(self._opened[path].fileno())
        return self._opened[path].fileno()

    def close(self) -> None:
        for file in self._file, *self._opened.values():
            file.close()


def unpack(descriptor: int) -> Any:
    content = memoryview(mmap.mmap(inherit.descriptor(descriptor), 0, access=mmap.ACCESS_COPY))
    places, settings = pickle.loads(content[-8 - int.from_bytes(content[-8:], "little") : -8])
    inherit.receive(settings)
    stream, *arrays = (content[start:stop] for start, stop in places)
    return pickle.loads(stream, buffers=arrays)


class _Pickler(Pickler):
    def __init__(self, stream: BinaryIO, arrays: list, parcel: Parcel) -> None:
        super().__init__(stream, 5, buffer_callback=arrays.append)
        self._parcel = parcel

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Table) and (descriptor := value.descriptor) is not None:
            self._parcel.descriptors.append(descriptor)
            return _table, (descriptor, value.cache_dir)
        if isinstance(value, SourceRows):  # Only the plan needs these columns.
            return dataclasses.replace(value, durations=None, groups=None, shards=None).__reduce__()
        if isinstance(value, np.memmap) and (place := self._place_in_file(value)):
            return _mapped, (*place, value.shape, value.dtype, value.strides)
        if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
            with suppress(TypeError, RuntimeError):  # NumPy cannot hold every tensor.
                return _tensor, (value.numpy(),)
        return super().reducer_override(value)

    def _place_in_file(self, array: np.memmap) -> tuple[int, int] | None:
        """A descriptor and offset, for an array that its file holds as it is, even a slice."""
        whole: Any = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        in_file = isinstance(whole.base, mmap.mmap) and array.mode != "c" and array.size
        if not in_file or not (path := self._mapped_path(array.ctypes.data)):
            return None
        return self._parcel.open(path), whole.offset + array.ctypes.data - whole.ctypes.data

    def _mapped_path(self, address: int) -> str | None:
        """The present name of the file at an address. None if it has been deleted or replaced."""
        starts, paths = self._mappings
        path = paths[bisect.bisect_right(starts, address) - 1]
        return path if os.path.isfile(path) else None

    @cached_property
    def _mappings(self) -> tuple[list[int], list[str]]:
        lines = [line.split(None, 5) for line in Path("/proc/self/maps").read_bytes().splitlines()]
        starts = [int(line[0].partition(b"-")[0], 16) for line in lines]
        return starts, [os.fsdecode(line[-1]) for line in lines]


def _table(descriptor: int, cache_dir: str) -> Table:
    return Table.inherited(inherit.descriptor(descriptor), cache_dir)


def _tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)


@cache
def _whole_file(descriptor: int) -> mmap.mmap:
    return mmap.mmap(inherit.descriptor(descriptor), 0, access=mmap.ACCESS_READ)


def _mapped(descriptor: int, offset: int, shape: tuple, dtype: Any, strides: tuple) -> np.ndarray:
    return np.ndarray(shape, dtype, _whole_file(descriptor), offset, strides)
