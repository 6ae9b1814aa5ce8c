"""A DALI pipeline behind a `DALIGenericIterator`, run one batch at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.plugin.pytorch import DALIGenericIterator

Node = Any
Feeds = Mapping[str, np.ndarray | list[np.ndarray]]
"""For each input, one array whose first axis is the batch, or one contiguous array a sample."""


class Inputs:
    """What a graph's definition is given. `gpu` says whether it is being written for CUDA."""

    def __init__(self, gpu: bool) -> None:
        self.gpu = gpu
        self.waiting: dict[str, Any] = {}

    def host(self, name: str, layout: str | None = None) -> Node:
        """An input that stays on the CPU, as arguments of operators must."""
        return fn.external_source(lambda: self._take(name), no_copy=True, layout=layout)

    def device(self, name: str, layout: str | None = None) -> Node:
        node = self.host(name, layout)
        return node.gpu() if self.gpu else node

    def _take(self, name: str) -> Any:
        # The iterator asks for the next batch before it returns this one. Ending DALI's "epoch"
        # keeps it from waiting for that, and keeps each error with its own batch.
        if name not in self.waiting:
            raise StopIteration
        return self.waiting.pop(name)


Definition = Callable[[Inputs], dict[str, Node]]
"""Writes a graph and names its outputs. Equal definitions share a pipeline."""


@dataclass(frozen=True)
class Carry:
    """Moves arrays to the device, padding those in `padded` (name, fill value) to one length."""

    plain: tuple[str, ...] = ()
    padded: tuple[tuple[str, int], ...] = ()

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        outputs = {name: inputs.device(name) for name in self.plain}
        for name, fill in self.padded:
            outputs[name] = fn.pad(inputs.device(name), fill_value=fill)
        return outputs


def define(
    definition: Definition, inputs: Inputs, batch_size: int, threads: int, device_id: int | None
) -> tuple[Pipeline, list[str]]:
    """The pipeline, not yet built, and the names of its outputs."""
    pipeline = Pipeline(batch_size, threads, device_id, seed=1, prefetch_queue_depth=1)
    with pipeline:
        outputs = definition(inputs)
        pipeline.set_outputs(*outputs.values())
    return pipeline, list(outputs)


class Graph:
    def __init__(
        self, definition: Definition, device: torch.device, batch_size: int, threads: int
    ) -> None:
        self.batch_size = batch_size
        self._inputs, self._started = Inputs(device.type == "cuda"), False
        self._pipeline, names = define(definition, self._inputs, batch_size, threads, device.index)
        self._iterator = DALIGenericIterator(self._pipeline, names, prepare_first_batch=False)

    def run(self, feeds: Feeds) -> dict[str, torch.Tensor]:
        """One batch. After an exception the graph is dead."""
        self._inputs.waiting.update(feeds)
        if self._started:
            self._iterator.reset()
        self._started = True
        ((outputs,),) = self._iterator
        if self._inputs.gpu:
            # DALI would reuse its memory without waiting for the caller's stream; torch's
            # allocator can be told to wait.
            owned = {name: tensor.clone() for name, tensor in outputs.items()}
            torch.cuda.current_stream().synchronize()
            return owned
        return outputs

    def close(self) -> None:
        # DALI has no public way to stop a pipeline's threads before it is collected.
        self._pipeline._shutdown()
