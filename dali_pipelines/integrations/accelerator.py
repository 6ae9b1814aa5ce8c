"""Telling an `Accelerator` of a loader's epochs, repeats and state."""

import json
import warnings
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.epoch import Epoch
from dali_pipelines.engine.placement import data_parallel_ranks
from dali_pipelines.integrations.gathering import gather_once
from dali_pipelines.integrations.interface import Handle

_MICRO_BATCH = "train_micro_batch_size_per_gpu"


def prepare(
    accelerator: Accelerator, *objects: Any, device_placement: Sequence[bool | None] | None = None
) -> Any:
    """As `accelerator.prepare(*objects)`, where loaders of ours may be among the objects.

    A loader gets the accelerator's device and data-parallel rank, unless it was given its own,
    and `even_steps=True`. After that:

    - A scheduler takes one step for each of the optimizer's, as `len(loader)` counts one rank's.
    - `gather_for_metrics` gives each sample once, whatever the sizes of the ranks' batches.
    - `accumulate` synchronises at the epoch's last batch.
    - `save_state` saves the loader's position, and `load_state` continues from it. Prepare the
      loaders in the same order in every run.
    """
    placements = [None] * len(objects) if device_placement is None else device_placement
    if len(placements) != len(objects):
        raise ValueError(f"device_placement must have an item for each of {len(objects)} objects")
    adapter = getattr(accelerator, "_dali_pipelines", None) or _Adapter(accelerator)
    training = _training_loader(objects, adapter.loaders())
    has_schedule = training is not None and any(isinstance(each, LRScheduler) for each in objects)
    steps = len(training) if training is not None and has_schedule else None
    others = [number for number, each in enumerate(objects) if not isinstance(each, BaseLoader)]
    for loader in (each for each in objects if isinstance(each, BaseLoader)):
        adapter.add(loader)
    if training is not None and steps not in (None, len(training)):
        raise ValueError(
            f"the loader had {steps} steps an epoch, but has {len(training)} on this accelerator's "
            "ranks: prepare it first, and then make the scheduler from its length"
        )
    result = list(objects)
    if others:
        if training is not None:
            _tell_deepspeed(accelerator, training)
        placed = None if device_placement is None else [placements[number] for number in others]
        prepared = accelerator.prepare(*(objects[n] for n in others), device_placement=placed)
        for number, each in zip(others, prepared if others[1:] else [prepared], strict=True):
            if training is not None and isinstance(each, AcceleratedScheduler):
                each.split_batches = True  # Else it takes a step for each process.
            result[number] = each
    return result[0] if len(result) == 1 else tuple(result)


def _training_loader(objects: Sequence[Any], earlier: list[BaseLoader]) -> BaseLoader | None:
    """The first loader that may be the one for training, if that is one of ours."""
    loaders = [each for each in (*objects, *earlier) if isinstance(each, BaseLoader | DataLoader)]
    likely = [
        each for each in loaders if isinstance(each, DataLoader) or Handle(each).is_for_training
    ]
    first = next(iter(likely or loaders), None)
    return first if isinstance(first, BaseLoader) else None


def _deepspeed_config(accelerator: Accelerator) -> dict[str, Any]:
    plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    return plugin.deepspeed_config if plugin else {}


def _tell_deepspeed(accelerator: Accelerator, loader: BaseLoader) -> None:
    """Accelerate would take this from a `DataLoader`. DeepSpeed only counts samples with it."""
    if (config := _deepspeed_config(accelerator)).get(_MICRO_BATCH) == "auto":
        config[_MICRO_BATCH] = Handle(loader).batch_size or 1


def _data_parallel_ranks(accelerator: Accelerator) -> tuple[int, int]:
    """Processes that hold parts of one model get the same batches."""
    rank, size = accelerator.process_index, accelerator.num_processes
    # DeepSpeed's tensor parallelism is in no mesh until the model is prepared.
    if (
        parts := _deepspeed_config(accelerator).get("tensor_parallel", {}).get("autotp_size", 0)
    ) > 1:
        return rank // parts, size // parts
    mesh = getattr(accelerator, "torch_device_mesh", None)
    return (rank, size) if mesh is None else data_parallel_ranks(mesh)


class Iteration(DataLoaderStateMixin):
    """One `for` over a loader, as Accelerate's `GradientState` wants to know it."""

    def __init__(self, accelerator: Accelerator, epoch: Epoch) -> None:
        self.gradient_state, self.epoch = accelerator.gradient_state, epoch

    def batches(self) -> Iterator[Any]:
        self.begin()
        try:
            for batch in self.epoch:
                self.end_of_dataloader = self.epoch.ended
                yield batch
        finally:
            self.end()


class _Adapter:
    """An accelerator's prepared loaders. It stands in for two of that accelerator's methods."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._loaders: list[weakref.ref[BaseLoader]] = []
        self._gather, self._skip = accelerator.gather_for_metrics, accelerator.skip_first_batches
        accelerator.gather_for_metrics = self.gather_for_metrics
        accelerator.skip_first_batches = self.skip_first_batches
        accelerator._dali_pipelines = self
        # Not `register_for_checkpointing`, which would unpickle the state.
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)

    def loaders(self) -> list[BaseLoader]:
        return [loader for known in self._loaders if (loader := known()) is not None]

    def add(self, loader: BaseLoader) -> None:
        if any(known is loader for known in self.loaders()):
            return
        accelerator, handle = self._accelerator, Handle(loader)
        handle.place(partial(_data_parallel_ranks, accelerator), accelerator.device)
        handle.wrap_epochs(lambda epoch: Iteration(accelerator, epoch).batches())
        self._loaders.append(weakref.ref(loader))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        active = self._accelerator.gradient_state.active_dataloader
        if not isinstance(active, Iteration):
            return self._gather(input_data, use_gather_object)
        return gather_once(self._accelerator, input_data, use_gather_object, active.epoch)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if not isinstance(dataloader, BaseLoader):
            return self._skip(dataloader, num_batches)
        if num_batches and not Handle(dataloader).is_resuming:
            raise ValueError("a loader skips no batches: load_state puts it where it had got to")
        return dataloader

    def _files(self, folder: str) -> Iterator[tuple[BaseLoader, Path]]:
        for number, reference in enumerate(self._loaders):
            if (loader := reference()) is not None:
                yield loader, Path(folder, f"dali_pipelines_{number}.json")

    def _save(self, models: list, weights: list, folder: str) -> None:
        accelerator = self._accelerator
        each_node = accelerator.project_configuration.save_on_each_node
        if not (accelerator.is_local_main_process if each_node else accelerator.is_main_process):
            return
        running = accelerator.gradient_state.dataloader_references
        for loader, path in self._files(folder):
            # An evaluation that was broken off starts anew the next time, after a resume too.
            resumes = Handle(loader).is_for_training or any(
                isinstance(each, Iteration) and each.epoch.loader is loader for each in running
            )
            path.write_text(json.dumps(loader.state_dict() if resumes else None))

    def _load(self, models: list, folder: str) -> None:
        for loader, path in self._files(folder):
            if not path.exists():
                if Handle(loader).is_for_training:
                    warnings.warn(f"there is no {path}: the data starts anew", stacklevel=3)
                continue
            try:
                if (state := json.loads(path.read_bytes())) is not None:
                    loader.load_state_dict(state)
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from None
