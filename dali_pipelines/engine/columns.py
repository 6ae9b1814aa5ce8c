"""One field of all a batch's samples: how it is stacked or padded into a tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from python_ops import arguments
from python_ops.errors import Mismatch
from python_ops.samples.sample import BFLOAT16, Empty, Sample
from python_ops.samples.values import as_tensor
from python_ops.workers.arena import SMALL_BYTES

Origin = Callable[[int], tuple[str, str]]
"""A row's path and location."""

_NUMBERS = int, float, complex, np.number, np.bool_


class Padding(NamedTuple):
    """For a field that is padded along one axis."""

    lengths: str
    """The key for the lengths."""
    fill: float = 0
    lengths_dtype: str = "int64"
    axis: int = 0
    """Of a sample's array. Its column has this axis first."""


@dataclass
class Column:
    """Arrays that become one of `shape`, where all that they do not cover is `fill`."""

    rows: Sequence[np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype
    fill: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def write(self, out: np.ndarray) -> np.ndarray:
        if isinstance(self.rows, np.ndarray):
            out[...] = self.rows
        elif self.fill is None:
            for index, row in enumerate(self.rows):
                out[index] = row
        else:
            small = out.nbytes < SMALL_BYTES  # Then fewer calls matter more than fewer writes.
            if small:
                out[...] = self.fill
            for index, row in enumerate(self.rows):
                if length := len(row):
                    out[index, :length] = row
                if not small:
                    out[index, length:] = self.fill
        return out

    def on_cpu(self, empty: Empty) -> torch.Tensor:
        if isinstance(self.rows, np.ndarray):
            return as_tensor(self.rows)
        return as_tensor(self.write(empty(self.shape, self.dtype)))

    def from_bytes(self, tensor: torch.Tensor) -> torch.Tensor:
        """Columns pass through DALI as bytes, since it lacks many of torch's dtypes."""
        if not self.nbytes:
            return tensor.new_empty(self.shape, dtype=_torch_dtype(self.dtype))
        return tensor.reshape(-1).view(_torch_dtype(self.dtype)).view(self.shape)


def numbers(values: Sequence[Any], dtype: str | None = None) -> Column:
    array: Any = np.array(values, dtype)
    return Column(array, array.shape, array.dtype)


def column_of(
    name: str, samples: Sequence[Sample], padding: Padding | None, origin: Origin
) -> Column | list[Any]:
    """Arrays and numbers become a column, and anything else a list."""
    values = [sample.fields[name] for sample in samples]
    types = set(map(type, values))
    if types == {str}:
        return values
    if types == {np.ndarray}:
        if padding and padding.axis:
            values = [np.moveaxis(value, padding.axis, 0).copy() for value in values]
        return _arrays(name, values, samples, padding, origin)
    if all(issubclass(each, _NUMBERS) for each in types):
        column = numbers(values)
        too_large = column.dtype.kind in "fO" and types == {int}
        return values if too_large or column.dtype.hasobject else column
    # An array among them is in memory that the workers will reuse.
    return [value.copy() if isinstance(value, np.ndarray) else value for value in values]


def _arrays(
    name: str, rows: list[Any], samples: Sequence[Sample], padding: Padding | None, origin: Origin
) -> Column:
    # An empty list has no dtype or further axes of its own, so it does not count.
    telling = [n for n, row in enumerate(rows) if not padding or len(row)] or [0]
    first, skip = rows[telling[0]], int(padding is not None)
    dtype = first.dtype
    for place in telling:
        row = rows[place]
        mixed = row.dtype != first.dtype
        if row.shape[skip:] != first.shape[skip:] or (mixed and BFLOAT16 in (row.dtype, dtype)):
            other = "{} ({})".format(*origin(samples[telling[0]].draw.row))
            advice = "only the padded axis can differ" if padding else "to pad it, name it in pad="
            raise Mismatch(
                *origin(samples[place].draw.row),
                f"its {name} is {row.dtype} of shape {row.shape}, but that of {other} in the same "
                f"batch is {first.dtype} of shape {first.shape}: {advice}",
            )
        dtype = np.promote_types(dtype, row.dtype) if mixed else dtype
    if padding is None:
        return Column(rows, (len(rows), *first.shape), dtype)
    shape = (len(rows), max(map(len, rows)), *first.shape[1:])
    return Column(rows, shape, dtype, _fill(name, padding.fill, dtype))


@cache
def _fill(name: str, value: float, dtype: np.dtype) -> np.ndarray:
    if dtype == BFLOAT16:
        return torch.tensor(value, dtype=torch.bfloat16).view(torch.int16).numpy().view(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        fill = np.array(value).astype(dtype)
    if dtype.kind in "biu" and fill.item() != value:
        arguments.refuse(f"pad[{name!r}]", value, f"a value that {dtype} can hold")
    return fill


@cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return as_tensor(np.empty(0, dtype)).dtype
