"""A callback that keeps PyTorch Lightning's batch counter true when a loader resumes.

Lightning ends an epoch once it has counted `len(loader)` batches, and restores that count from the
checkpoint. At another world size the count stands for other samples, so batches would be lost
without a word. Lightning finds this callback through an entry point; it leaves other loaders alone.
It also notes how many ranks share the machine.
"""

import importlib
import sys
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

from dali_pipelines.engine import running_trainer


def _has_ours(loaders: Any) -> bool:
    """It uses only Lightning's public names, and imports nothing, as it runs in every job."""
    if isinstance(loaders, Mapping | list | tuple):
        return any(map(_has_ours, loaders.values() if isinstance(loaders, Mapping) else loaders))
    ours = ("engine.base", "BaseLoader"), ("integrations.continuing", "ContinuingEpochs")
    classes = (getattr(sys.modules.get(f"dali_pipelines.{home}"), name, ()) for home, name in ours)
    return isinstance(loaders, tuple(classes))


def _steps_done(trainer: Any) -> int | None:
    """How much of the epoch lies behind the loaded states. None if none of ours was loaded."""
    from dali_pipelines.engine.base import BaseLoader
    from dali_pipelines.integrations.continuing import ContinuingEpochs
    from dali_pipelines.integrations.interface import Handle

    loop = trainer.fit_loop
    loaders, epoch = loop._combined_loader.flattened, loop.epoch_progress.current.processed
    counted = loop.epoch_loop.batch_progress.current.processed
    if len(loaders) == 1 and isinstance(loaders[0], ContinuingEpochs):
        loader = loaders[0].loader
        if Handle(loader).is_resuming and trainer.num_training_batches != len(loader):
            return counted  # These epochs are a number of steps, at any world size.
        loaders = [loader]
    ours = [each for each in loaders if isinstance(each, BaseLoader) and Handle(each).is_resuming]
    if not (handles := list(map(Handle, ours))):
        return None
    if any(handle.epoch < epoch for handle in handles):
        done = trainer.num_training_batches
    elif len(ours) < len(loaders):
        done = counted
    else:
        longest = min if loop._combined_loader._mode == "min_size" else max
        done = longest(map(len, ours)) - longest(handle.steps_left(epoch) for handle in handles)
    if len(loaders) > 1:
        within = 0 < done < trainer.num_training_batches
        for handle in handles:
            # A short one has been through epochs of its own, which Lightning's would now undo.
            handle.resume_in(epoch if within else None)
        if within and len(ours) < len(loaders):
            warnings.warn(
                "this collection of training loaders cannot resume exactly, as some are not of "
                "dali-pipelines: those restart unless they keep a state, and at another world "
                "size the epoch ends early or late",
                stacklevel=1,
            )
    return done


def _align_counter(trainer: Any) -> None:
    loop = trainer.fit_loop
    if not loop.restarting or (done := _steps_done(trainer)) is None:
        return
    if getattr(loop, "restarted_on_epoch_end", False):
        # From 2.5 on, Lightning would end that epoch again, with one batch of the next.
        loop.epoch_progress.increment_completed()
        loop.epoch_loop.batch_progress.reset_on_run()
        loop.reset_restart_stage()
        return
    epochs = loop.epoch_progress
    if getattr(loop, "restarted_mid_epoch", False) and epochs.total.ready == epochs.total.processed:
        # From 2.5 on, after an epoch's last batch, Lightning would not count the next as begun.
        # Checkpoints from within it would then pass for those of its end.
        epochs.increment_ready()
        epochs.increment_started()
    counter = loop.epoch_loop.batch_progress.current
    counter.ready = counter.started = counter.processed = min(done, trainer.num_training_batches)
    # From 2.5 on, Lightning goes on to count the batch during which the checkpoint was saved.
    pending = getattr(loop.epoch_loop, "restarted_on_train_batch_end", False)
    counter.completed = counter.ready - pending
    if done >= trainer.num_training_batches and not hasattr(loop, "restarted_on_epoch_end"):
        loop._data_fetcher.done = True  # Up to 2.4, Lightning would ask for one more batch.


def _callback(package: str) -> Any:
    base: Any = importlib.import_module(package).Callback

    class ExactResume(base):
        def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
            running_trainer.note(trainer)

        def on_train_start(self, trainer: Any, _: Any) -> None:
            if _has_ours(trainer.train_dataloader):
                _align_counter(trainer)

        def __reduce__(self) -> tuple:  # Strategies that spawn copy their callbacks.
            return _callback, (package,)

    return ExactResume()


for_lightning = partial(_callback, "lightning.pytorch")
for_pytorch_lightning = partial(_callback, "pytorch_lightning")
