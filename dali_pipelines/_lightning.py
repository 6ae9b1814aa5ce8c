"""A callback that keeps PyTorch Lightning's batch counter true when a loader resumes.

Lightning ends an epoch once it has counted `len(loader)` batches, and restores that count from the
checkpoint. At another world size the count stands for other samples, so batches would be lost
without a word. Lightning finds this callback through an entry point; it leaves other loaders alone.
It also notes how many ranks share the machine.
"""

import importlib
import sys
import warnings
import weakref
from functools import partial
from typing import Any

_trainer: "weakref.ref[Any] | None" = None


def devices_per_node() -> int | None:
    """Of the trainer that is running. Lightning puts this into no environment variable."""
    trainer = _trainer and _trainer()
    return trainer.num_devices if trainer and not trainer.state.stopped else None


def _is_ours(loader: Any, module: str, name: str) -> bool:
    found = sys.modules.get(f"dali_pipelines.engine.{module}")  # Importing it would load DALI.
    return found is not None and isinstance(loader, getattr(found, name))


def _steps_done(trainer: Any) -> int | None:
    """How much of the epoch lies behind the loaded states. None if none of ours was loaded."""
    loop = trainer.fit_loop
    loaders, epoch = loop._combined_loader.flattened, loop.epoch_progress.current.processed
    counted = loop.epoch_loop.batch_progress.current.processed
    if len(loaders) == 1 and _is_ours(loaders[0], "continuing", "ContinuingEpochs"):
        loader = loaders[0].loader
        if loader._loaded and trainer.num_training_batches != len(loader):
            return counted  # These epochs are a number of steps, at any world size.
        loaders = [loader]
    ours = [each for each in loaders if _is_ours(each, "base", "BaseLoader") and each._loaded]
    if not ours:
        return None
    if any(loader._cursor.epoch < epoch for loader in ours):
        done = trainer.num_training_batches
    elif len(ours) < len(loaders):
        done = counted
    else:
        longest = min if loop._combined_loader._mode == "min_size" else max
        done = longest(map(len, ours)) - longest(loader._steps_left(epoch) for loader in ours)
    if len(loaders) > 1:
        within = 0 < done < trainer.num_training_batches
        for loader in ours:
            # A short one has been through epochs of its own, which Lightning's would now undo.
            loader._resume_in(epoch if within else None)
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
            global _trainer
            _trainer = weakref.ref(trainer)

        def on_train_start(self, trainer: Any, _: Any) -> None:
            _align_counter(trainer)

        def __reduce__(self) -> tuple:  # Strategies that spawn copy their callbacks.
            return _callback, (package,)

    return ExactResume()


for_lightning = partial(_callback, "lightning.pytorch")
for_pytorch_lightning = partial(_callback, "pytorch_lightning")
