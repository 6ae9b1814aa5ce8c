"""A loader's batches in a trainer's own epochs, whose length need not be the loader's."""

from collections.abc import Iterator, Mapping
from typing import Any

from dali_pipelines.engine.base import BaseLoader


class ContinuingEpochs:
    """Each `for` gives the next `length` batches, across the ends of the loader's epochs.

    It has neither `set_epoch` nor a sampler, so a trainer cannot send the loader back.
    """

    def __init__(self, loader: BaseLoader, length: int) -> None:
        self.loader, self.length = loader, length
        self._epoch: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return self.take(self.length)

    def take(self, count: int) -> Iterator[Any]:
        for _ in range(count):
            yield self._next()

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)
        self.leave_epoch()

    def leave_epoch(self) -> None:
        self._epoch = iter(())

    def close(self) -> None:
        """Stop the background work. Another `for` goes on from the same place."""
        self.loader.close()
        self.load_state_dict(self.state_dict())

    def _next(self) -> Any:
        # What is left of a resumed epoch may be too little for a step, with drop_last.
        for _ in range(3):
            for batch in self._epoch:
                return batch
            self._epoch = iter(self.loader)
        raise ValueError("the training data gives this rank no batch: is drop_last on?")
