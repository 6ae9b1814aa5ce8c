"""A stock DALI pipeline behind a `DALIGenericIterator`, run one batch at a time.

This file has the only two private names of DALI that we use, `_pipes` and `_shutdown`.
"""

import ctypes
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dali_pipelines.engine.cuda import wait_for_gpu
from dali_pipelines.engine.lazy_dali import dali

Node = Any
Feeds = Mapping[str, np.ndarray | list[np.ndarray] | list[torch.Tensor]]
"""For each input, one array whose first axis is the batch, or one contiguous array a sample."""


class Inputs:
    """What a graph is given. `gpu` says whether it is being written for CUDA."""

    def __init__(self, gpu: bool) -> None:
        self.gpu = gpu
        self.waiting: dict[str, Any] = {}

    def host(self, name: str, layout: str | None = None) -> Node:
        """An input that stays on the CPU, as arguments of operators must."""
        return dali.fn.external_source(lambda: self._next(name), layout=layout, no_copy=True)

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


Graph = Callable[[Inputs], dict[str, Node]]
"""Writes operators and names their outputs. Equal graphs share a pipeline."""


def define(
    graphs: Sequence[Graph], inputs: Inputs, batch_size: int, threads: int, device_id: int | None
) -> "tuple[dali.Pipeline, list[str]]":
    """One pipeline of the graphs side by side, not yet built, and the names of its outputs."""
    # With this executor the iterator copies outputs into torch's memory. The dynamic one would
    # lend DALI's, which is freed only after a wait for all of the GPU's work.
    pipeline = dali.Pipeline(
        batch_size, threads, device_id, seed=1, prefetch_queue_depth=1, exec_dynamic=False
    )
    with pipeline:
        outputs = {name: node for graph in graphs for name, node in graph(inputs).items()}
        pipeline.set_outputs(*outputs.values())
    return pipeline, list(outputs)


class Pipeline:
    """It ends by `close` and in no other way.

    Freeing a DALI pipeline waits for its threads, partly with the GIL held. That is for ever if one
    is stuck, or if they stayed in the parent of a fork. So neither the garbage collector nor DALI's
    exit hook may do it.
    """

    def __init__(
        self, graphs: Sequence[Graph], device: torch.device, batch_size: int, threads: int
    ) -> None:
        from nvidia.dali.plugin.pytorch import DALIGenericIterator

        self.batch_size, self._device = batch_size, device
        self._inputs, self._started = Inputs(device.type == "cuda"), False
        self._pipeline, names = define(graphs, self._inputs, batch_size, threads, device.index)
        self._iterator = DALIGenericIterator(self._pipeline, names, prepare_first_batch=False)
        dali.Pipeline._pipes.discard(weakref.ref(self._pipeline))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # A list of ours would be freed at exit.
        self._is_open = True

    def run(self, feeds: Feeds) -> dict[str, torch.Tensor]:
        """One batch, complete and in torch's memory. After an exception the pipeline is dead."""
        self._inputs.waiting.update(feeds)
        if self._started:
            self._iterator.reset()
        self._started = True
        ((outputs,),) = self._iterator
        # DALI uploads small samples through one staging buffer, which the next run would write to
        # without waiting. Nor may the feeds be freed any sooner.
        wait_for_gpu(self._device)
        return outputs

    def skip(self, feeds: Feeds) -> None:
        """Run without copying the outputs. That also works after torch has had no memory for
        them. Only `skip` and `close` may follow."""
        self._inputs.waiting.update(feeds)
        self._pipeline.enable_api_check(False)
        self._pipeline.release_outputs()
        self._pipeline.reset()
        self._pipeline.schedule_run()
        self._pipeline.share_outputs()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            # Dropping it would not do: the traceback of its error keeps it, and its GPU memory.
            self._pipeline._shutdown()
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))
