"""What all peers share: their workers, and the memory that batches are built in."""

import multiprocessing
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from benchmarks.trial import Batches

_LENGTH = 1_000_000


class _Endless(torch.utils.data.Dataset):
    def __init__(self, load: Callable[[int], Any]) -> None:
        self._load = load

    def __len__(self) -> int:
        return _LENGTH

    def __getitem__(self, index: int) -> Any:
        return self._load(index)


def data_loader(
    load: Callable[[int], tuple[float, dict]], workers: int, ahead: int, device: str = "cpu"
) -> Batches:
    """`load(n)` makes batch n in a worker. Each worker has `ahead` batches on order."""
    for units, batch in torch.utils.data.DataLoader(
        _Endless(load),
        batch_size=None,
        num_workers=workers,
        prefetch_factor=ahead,
        pin_memory=device == "cuda",
        multiprocessing_context=multiprocessing.get_context("fork"),
    ):
        if device == "cuda":
            batch = {
                key: value.cuda(non_blocking=True) if torch.is_tensor(value) else value
                for key, value in batch.items()
            }
            torch.cuda.synchronize()
        yield units, batch
        del batch


def spdl_pipeline(load: Callable[[int], tuple[float, dict]], workers: int, ahead: int) -> Batches:
    """`load(n)` makes batch n on a thread of SPDL's own pipeline, so no batch changes process."""
    from spdl.pipeline import PipelineBuilder

    taken, moved = 0, threading.Condition()

    def when_on_order(number: int) -> tuple[float, dict]:
        """The pipeline's queues would hold more batches than the other loaders are allowed."""
        with moved:
            moved.wait_for(lambda: number < taken + workers * ahead)
        return load(number)

    torch.set_num_threads(1)  # as a DataLoader does in its workers
    builder = PipelineBuilder().add_source(range(_LENGTH))
    builder = builder.pipe(when_on_order, concurrency=workers, output_order="input")
    # One thread more, as the pipeline may use its pool for other work than loading.
    pipeline = builder.add_sink(workers * ahead).build(num_threads=workers + 1, max_failures=0)
    pipeline.start()
    while True:
        item = pipeline.get_item()
        with moved:
            taken += 1
            moved.notify_all()
        yield item
        del item


def batches(
    load: Callable[[int], tuple[float, dict]], threads: bool = False, **loading: Any
) -> Batches:
    if threads:
        return spdl_pipeline(load, loading["workers"], loading["ahead"])
    return data_loader(load, **loading)


def zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """In a worker process as `default_collate` allocates, so that a batch is not copied again."""
    template = torch.empty(0, dtype=dtype)
    if torch.utils.data.get_worker_info() is None:  # NumPy leaves the padding's pages untouched.
        return torch.from_numpy(np.zeros(shape, template.numpy().dtype))
    storage = template._typed_storage()._new_shared(torch.Size(shape).numel())
    return template.new(storage).view(*shape)


def bare(work: Callable[[int], float], workers: int, batch_size: int) -> Batches:
    """`work(n)` on forked processes that send back only a count."""
    context = multiprocessing.get_context("fork")
    counts, taken = context.SimpleQueue(), context.Value("q", 0)

    def numbers() -> Iterable[int]:
        while True:
            with taken.get_lock():
                number = taken.value
                taken.value += 1
            yield number

    def serve() -> None:
        for number in numbers():
            counts.put(work(number))

    for _ in range(workers):
        context.Process(target=serve, daemon=True).start()
    while True:
        yield sum(counts.get() for _ in range(batch_size)), {}
