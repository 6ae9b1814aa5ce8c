"""All that an integration may know of a loader, or do to it, beyond its public names."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.epoch import Epoch
from python_ops.plan.steps import Steps


class Handle:
    def __init__(self, loader: BaseLoader) -> None:
        self._loader = loader

    @property
    def is_for_training(self) -> bool:
        return self._loader._options.train

    @property
    def batch_size(self) -> int | None:
        """None under a budget of seconds alone, and with buckets."""
        return self._loader._planner.options.batch_size

    @property
    def samples_per_epoch(self) -> int:
        """Over all ranks."""
        return self._loader._planner.order.length

    @property
    def ranks(self) -> tuple[int, int]:
        """This process's rank, and the world size."""
        return self._loader._ranks()

    @property
    def is_resuming(self) -> bool:
        """Whether it has been given a state, and has delivered no batch since."""
        return self._loader._loaded is not None

    @property
    def epoch(self) -> int:
        """That of its position."""
        return self._loader._cursor.epoch

    def steps_left(self, epoch: int) -> int:
        """This rank's steps that its position leaves of `epoch`."""
        loader, cursor = self._loader, self._loader._cursor
        if cursor.finished or cursor.epoch != epoch:
            return 0
        return len(Steps(loader._planner, epoch, cursor.position, *self.ranks))

    def resume_in(self, epoch: int | None) -> None:
        """Go on from the loaded state when `set_epoch` is told `epoch`; with None, never."""
        self._loader._loaded_epoch = -1 if epoch is None else epoch

    def place(self, ranks: Callable[[], tuple[int, int]], device: torch.device) -> None:
        """Give it `even_steps`, and these ranks and this device unless it has its own."""
        options, changes = self._loader._options, dict[str, Any](even_steps=True)
        if options.global_rank is None and not options.world_size:
            changes["global_rank"], changes["world_size"] = ranks()
        if options.device == "auto":
            changes["device"] = device if device.type == "cuda" else "cpu"
        self._loader._replan(**changes)

    def wrap_epochs(self, wrapper: Callable[[Epoch], Iterator[Any]]) -> None:
        """Each `for` then goes through it. It must leave repeats out, as batches no longer mark
        them; the `Epoch` tells which they are."""
        self._loader._around_epoch = wrapper
