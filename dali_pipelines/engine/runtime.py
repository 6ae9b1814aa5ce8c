"""What a running loader owns: its device, memory, helper processes and graphs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from dali_pipelines.engine.graph import Carry, Definition, Feeds, Graph
from python_ops.workers.pool import Pool

_MOST_GRAPHS = 12


class Runtime:
    def __init__(self, device: torch.device, workers: int, processes: bool, rehearse: bool) -> None:
        self.device, self.workers = device, workers
        self.as_on_gpu = rehearse or device.type == "cuda"
        """False where shortcuts for the CPU may be taken. A rehearsal takes none."""
        self.pool = Pool(processes)
        self.call, self.empty = self.pool.call, self.pool.arena.empty
        self.graph_threads = min(workers, 4) if device.type == "cuda" else workers
        self._graphs: dict[Definition, Graph] = {}
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def run(self, definition: Definition, feeds: Feeds) -> dict[str, torch.Tensor]:
        """One batch through a graph, which is built on first use. Only for `Recipe.finish`."""
        size = len(next(iter(feeds.values())))
        graph = self._graphs.pop(definition, None)
        if graph and graph.batch_size < size:
            graph.close()
            graph = None
        if graph is None:
            if len(self._graphs) >= _MOST_GRAPHS:
                self._graphs.pop(next(iter(self._graphs))).close()
            graph = Graph(definition, self.device, 2 * size, self.graph_threads)
        try:
            outputs = graph.run(feeds)
        except BaseException:
            graph.close()
            raise
        self._graphs[definition] = graph
        return outputs

    def carry(
        self,
        plain: Mapping[str, np.ndarray],
        padded: Mapping[str, tuple[list[np.ndarray], int]] | None = None,
    ) -> dict[str, torch.Tensor]:
        """Arrays on the device. `padded` holds rows of any length, and the value to pad with."""
        ragged = {name: pair for name, pair in (padded or {}).items() if any(map(len, pair[0]))}
        graph = Carry(tuple(plain), tuple((name, fill) for name, (_, fill) in ragged.items()))
        tensors = self.run(graph, {**plain, **{name: rows for name, (rows, _) in ragged.items()}})
        for name, (rows, _) in (padded or {}).items():
            if name not in ragged:  # There is nothing to copy, and no address to copy it to.
                tensors[name] = torch.from_numpy(np.stack(rows)).to(self.device)
        return tensors

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """CUDA work in here overlaps the caller's, and is complete on leaving."""
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield
            self._stream.synchronize()

    def hand_over(self, batch: Any) -> None:
        """Keep a batch's memory from being reused before the caller's stream is done with it."""
        if self._stream is not None:
            stream = torch.cuda.current_stream(self.device)
            each_tensor(batch, lambda tensor: tensor.record_stream(stream))

    def close(self) -> None:
        while self._graphs:
            self._graphs.popitem()[1].close()
        self.pool.close()


def each_tensor(batch: Any, visit: Callable[[torch.Tensor], object]) -> None:
    if isinstance(batch, torch.Tensor):
        visit(batch)
    elif isinstance(batch, dict | tuple | list):
        for item in map(batch.get, sorted(batch)) if isinstance(batch, dict) else batch:
            each_tensor(item, visit)
