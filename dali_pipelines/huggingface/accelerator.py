"""Telling an `Accelerator` of a loader's epochs, repeats and state."""

import json
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin

from dali_pipelines.engine.base import BaseLoader, Epoch, LoaderT
from dali_pipelines.engine.placement import data_parallel_ranks
from dali_pipelines.huggingface.gathering import gather_once
from python_ops import arguments


def prepare(accelerator: Accelerator, loader: LoaderT) -> LoaderT:
    """Do for a loader what `accelerator.prepare` does for a `DataLoader`, and return it.

    The loader gets the accelerator's device and data-parallel rank, unless it was given its own,
    and `even_steps=True`. After that:

    - `gather_for_metrics` gives each sample once, whatever the sizes of the ranks' batches.
    - `accumulate` synchronises at the epoch's last batch.
    - `save_state` saves the loader's position, and `load_state` continues from it. Prepare the
      loaders in the same order in every run.
    """
    if not isinstance(loader, BaseLoader):
        arguments.refuse("loader", loader, "a loader of dali_pipelines")
    adapter = getattr(accelerator, "_dali_pipelines", None) or _Adapter(accelerator)
    adapter.add(loader)
    return loader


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

    def add(self, loader: BaseLoader) -> None:
        if any(known() is loader for known in self._loaders):
            return
        accelerator = self._accelerator
        options, device = loader._options, accelerator.device
        changes: dict[str, Any] = {"even_steps": True}
        if options.global_rank is None and not options.world_size:
            mesh = getattr(accelerator, "torch_device_mesh", None)
            ranks = accelerator.process_index, accelerator.num_processes
            ranks = ranks if mesh is None else data_parallel_ranks(mesh)
            changes["global_rank"], changes["world_size"] = ranks
        if options.device == "auto":
            changes["device"] = device if device.type == "cuda" else "cpu"
        loader._replan(**changes)
        loader._around_epoch = lambda epoch: Iteration(accelerator, epoch).batches()
        self._loaders.append(weakref.ref(loader))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        active = self._accelerator.gradient_state.active_dataloader
        if not isinstance(active, Iteration):
            return self._gather(input_data, use_gather_object)
        return gather_once(self._accelerator, input_data, use_gather_object, active.epoch)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if not isinstance(dataloader, BaseLoader):
            return self._skip(dataloader, num_batches)
        if num_batches and dataloader._loaded is None:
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
            resumes = loader._options.train or any(
                isinstance(each, Iteration) and each.epoch.loader is loader for each in running
            )
            path.write_text(json.dumps(loader.state_dict() if resumes else None))

    def _load(self, models: list, folder: str) -> None:
        for loader, path in self._files(folder):
            if not path.exists():
                if loader._options.train:
                    warnings.warn(f"there is no {path}: the data starts anew", stacklevel=3)
                continue
            try:
                if (state := json.loads(path.read_bytes())) is not None:
                    loader.load_state_dict(state)
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from None
