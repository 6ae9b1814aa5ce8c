"""The parts that a batch's DALI graph is put together from, and the two that every kind uses."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch

from dali_pipelines.engine.columns import Column
from dali_pipelines.engine.lazy_dali import fn, types
from dali_pipelines.engine.pipeline import Feeds, Graph, Inputs, Node
from python_ops.samples.sample import Empty
from python_ops.workers.arena import block_of

Tensors = dict[str, torch.Tensor]
_ALIGNMENT = 16  # the widest dtype


class GraphStep(ABC):
    """Some fields of `size` samples, and the operators that make tensors of them."""

    size: int
    graph: Graph
    tolerance = 0.0
    """How far the graph's values may be from those of `on_cpu`."""

    @abstractmethod
    def feeds(self) -> Feeds: ...

    def finish(self, outputs: Tensors) -> Tensors:
        """Take this step's own from the pipeline's outputs, and return its tensors."""
        return dict(outputs)

    def on_cpu(self, empty: Empty) -> Tensors:
        """The same tensors without DALI. A kind's own step needs this; columns have theirs."""
        raise NotImplementedError


@dataclass(frozen=True)
class Pad:
    """Pads samples to one length. DALI pads an element at a time, whatever its width, so this has
    it take the samples' bytes as words of up to 8. The result is to be viewed as its dtype again.
    """

    word_bytes: int
    fill: int
    """A word's value."""
    planes: int
    """A sample's parts, each of which is padded at its own end."""

    @classmethod
    def of(cls, step_bytes: int, fill_byte: int = 0, planes: int = 1) -> "Pad":
        """For planes whose sizes are multiples of `step_bytes`."""
        # DALI takes the fill as a float32, which holds no other word of one repeated byte.
        word_bytes = math.gcd(step_bytes, 8) if fill_byte in (0, 255) else 1
        return cls(word_bytes, int.from_bytes([fill_byte], "little", signed=True), planes)

    def __call__(self, samples: Node) -> Node:
        dtype = getattr(types, f"INT{8 * self.word_bytes}")
        words = fn.reinterpret(samples, shape=[self.planes, -1], dtype=dtype)
        return fn.pad(words, axes=[1], fill_value=self.fill)


@dataclass(frozen=True)
class Move:
    """Moves rows of bytes to the device, and may pad them there."""

    name: str
    pad: Pad | None = None

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        rows = inputs.device(self.name)
        return {self.name: self.pad(rows) if self.pad else rows}


class Upload(GraphStep):
    """A large column, uploaded sample by sample, so that no padding crosses the bus."""

    def __init__(self, key: str, column: Column) -> None:
        self._key, self._column, self.size = key, column, len(column.rows)
        step_bytes = math.prod(column.shape[2:]) * column.dtype.itemsize
        pad = None if column.fill is None else Pad.of(step_bytes, column.fill.tobytes()[0])
        self.graph: Move = Move(f"field {key}", pad)

    @staticmethod
    def takes(column: Column) -> bool:
        """The fill must be one byte repeated, as 0 is in every dtype and -1 is in integers."""
        return (
            isinstance(column.rows, list)
            and any(map(block_of, column.rows))
            and all(row.dtype == column.dtype for row in column.rows)
            and (column.fill is None or len(set(column.fill.tobytes())) == 1)
        )

    def feeds(self) -> Feeds:
        return {self.graph.name: [row.reshape(-1).view(np.uint8) for row in self._column.rows]}

    def finish(self, outputs: Tensors) -> Tensors:
        return {self._key: self._column.from_bytes(outputs.pop(self.graph.name))}


class Bundle(GraphStep):
    """All other columns, collated on the host into one buffer that crosses the bus at once.

    A pipeline's inputs must agree on the batch size, so the buffer is cut into `size` equal rows.
    """

    graph: Move = Move("bundle")

    def __init__(self, columns: dict[str, Column], size: int, empty: Empty) -> None:
        self._columns, self.size, self._empty = columns, size, empty
        self._places, self._end = {}, 0
        for key, column in columns.items():
            self._places[key] = slice(self._end, self._end + column.nbytes)
            self._end += column.nbytes + -column.nbytes % _ALIGNMENT

    def feeds(self) -> Feeds:
        buffer = self._empty((self.size * (self._end // self.size + 1),), np.uint8)
        for key, column in self._columns.items():
            column.write(np.ndarray(column.shape, column.dtype, buffer, self._places[key].start))
        return {self.graph.name: buffer.reshape(self.size, -1)}

    def finish(self, outputs: Tensors) -> Tensors:
        buffer = outputs.pop(self.graph.name).view(-1)
        return {
            key: column.from_bytes(buffer[self._places[key]]).clone()
            for key, column in self._columns.items()
        }
