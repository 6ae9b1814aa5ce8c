"""A data set of the user's own, in `Loader` and in a `DataLoader` with persistent workers."""

import torch

from benchmarks.trial import Batches

_LENGTH = 2**20


class Rows(torch.utils.data.Dataset):
    """Its samples cost next to nothing, so that all that is timed is the loader."""

    def __init__(self, shape: list[int]) -> None:
        self._table = torch.rand(256, *shape, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return _LENGTH

    def __getitem__(self, index: int) -> dict:
        return {"x": self._table[index % len(self._table)], "label": index % 10}


def load(shape: list[int], batch_size: int, workers: int, ahead: int) -> Batches:
    options = {"num_workers": workers, "prefetch_factor": ahead, "persistent_workers": True}
    loader = torch.utils.data.DataLoader(Rows(shape), batch_size, **options)
    while True:
        for batch in loader:
            yield batch_size, batch
            del batch
