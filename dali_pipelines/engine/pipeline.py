"""A DALI pipeline behind a `DALIGenericIterator`, run one batch at a time."""

import atexit
import ctypes
import os
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from dali_pipelines.engine.lazy_dali import dali

Node = Any
Feeds = Mapping[str, np.ndarray | list[np.ndarray] | list[torch.Tensor]]
"""For each input, one array whose first axis is the batch, or one contiguous array a sample."""


class Inputs:
    """What a graph is given. `gpu` says whether it is being written for CUDA."""

    def __init__(self, gpu: bool) -> None:
        self.gpu = gpu
        self.waiting: dict[str, Any] = {}
        self.page_locked: Collection[str] = ()

    def host(self, name: str, layout: str | None = None) -> Node:
        """An input that stays on the CPU, as arguments of operators must."""
        return dali.fn.external_source(lambda: self._take(name, layout), no_copy=True)

    def device(self, name: str, layout: str | None = None) -> Node:
        node = self.host(name, layout)
        return node.gpu() if self.gpu else node

    def resident(self, name: str, layout: str) -> Node:
        """An input of tensors that are on the device already, and complete."""

        def take() -> list:
            # DALI asks for a torch tensor's CUDA stream, wherever the tensor is.
            return [tensor if self.gpu else tensor.numpy() for tensor in self._next(name)]

        return dali.fn.external_source(take, device="gpu" if self.gpu else "cpu", layout=layout)

    def _next(self, name: str) -> Any:
        # The iterator asks for the next batch before it returns this one. Ending DALI's "epoch"
        # keeps it from waiting for that, and keeps each error with its own batch.
        if name not in self.waiting:
            raise StopIteration
        return self.waiting.pop(name)

    def _take(self, name: str, layout: str | None) -> Any:
        # DALI does not ask the driver. Unless told, it copies an input into locked memory of its
        # own. A layout given to `external_source` would make it forget what it was told.
        feed, locked = self._next(name), name in self.page_locked
        if isinstance(feed, list):
            return [dali.tensors.TensorCPU(array, layout or "", locked) for array in feed]
        return dali.tensors.TensorListCPU(feed, layout or "", locked)


Graph = Callable[[Inputs], dict[str, Node]]
"""Writes operators and names their outputs. Equal graphs share a pipeline."""


@cache
def _stream_ordered() -> "type[dali.Pipeline]":
    class StreamOrdered(dali.Pipeline):
        """The iterator would wait on the host for each batch. Here torch's stream waits instead."""

        @property
        def exec_dynamic(self) -> bool:
            """Only the iterator asks, and then copies outputs into torch's memory. Else it would
            lend DALI's, which is freed only after a wait for all of the GPU's work."""
            return False

        def share_outputs(self, cuda_stream: Any = None) -> Any:
            return super().share_outputs(torch.cuda.current_stream(self.device_id))

    return StreamOrdered


def define(
    graphs: Sequence[Graph], inputs: Inputs, batch_size: int, threads: int, device_id: int | None
) -> "tuple[dali.Pipeline, list[str]]":
    """One pipeline of the graphs side by side, not yet built, and the names of its outputs."""
    base = dali.Pipeline if device_id is None else _stream_ordered()
    pipeline = base(batch_size, threads, device_id, seed=1, prefetch_queue_depth=1)
    with pipeline:
        outputs = {name: node for graph in graphs for name, node in graph(inputs).items()}
        pipeline.set_outputs(*outputs.values())
    return pipeline, list(outputs)


class Pipeline:
    def __init__(
        self, graphs: Sequence[Graph], device: torch.device, batch_size: int, threads: int
    ) -> None:
        self.batch_size = batch_size
        self._inputs, self._started = Inputs(device.type == "cuda"), False
        self._pipeline, names = define(graphs, self._inputs, batch_size, threads, device.index)
        dali.Pipeline._pipes.discard(weakref.ref(self._pipeline))  # See `_close_at_exit`.
        from nvidia.dali.plugin.pytorch import DALIGenericIterator

        self._iterator = DALIGenericIterator(self._pipeline, names, prepare_first_batch=False)
        self._is_busy, self._owner = False, os.getpid()
        _built.add(self)

    def run(self, feeds: Feeds, page_locked: Collection[str] = ()) -> dict[str, torch.Tensor]:
        """One batch. After an exception the pipeline is dead.

        On a GPU the work is only queued, on the current stream. Until it is done, the feeds must
        stay as they are. The outputs are in torch's memory.
        """
        self._inputs.waiting.update(feeds)
        self._inputs.page_locked = page_locked
        if self._started:
            self._iterator.reset()
        self._started = True
        self._is_busy = True
        try:
            ((outputs,),) = self._iterator
        finally:
            self._is_busy = False
        return outputs

    def close(self) -> None:
        # DALI has no public way to stop a pipeline's threads before it is collected.
        self._is_busy = True
        self._pipeline._shutdown()
        self._is_busy = False


_built: "weakref.WeakSet[Pipeline]" = weakref.WeakSet()


@atexit.register
def _close_at_exit() -> None:
    """Close the pipelines that are left once the loaders have been closed.

    DALI's own exit hook is not told of them. It may run while they are still in use, and would wait
    for ever for one that is stuck, or whose threads stayed in the parent of a fork.
    """
    left = list(_built)
    stuck = any(pipeline._is_busy for pipeline in left)  # Then any of its neighbours may be.
    for pipeline in left:
        if stuck or pipeline._owner != os.getpid():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))  # Nor is it collected.
        else:
            pipeline.close()
