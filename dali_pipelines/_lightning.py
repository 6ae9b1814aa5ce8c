"""A callback that keeps PyTorch Lightning's batch counter true when a loader resumes.

Lightning ends an epoch once it has counted `len(loader)` batches, and restores that count from the
checkpoint. At another world size the count stands for other samples, so batches would be lost
without a word. Lightning finds this callback through an entry point; it leaves other loaders alone.
It also notes how many ranks share the machine.
"""

import importlib
import sys
import weakref
from functools import partial
from typing import Any

_trainer: "weakref.ref[Any] | None" = None


def devices_per_node() -> int | None:
    """Of the trainer that is running. Lightning puts this into no environment variable."""
    trainer = _trainer and _trainer()
    return trainer.num_devices if trainer and not trainer.state.stopped else None


def _align_counter(trainer: Any) -> None:
    engine = sys.modules.get("dali_pipelines.engine.base")  # Importing it would load DALI.
    loader, loop = trainer.train_dataloader, trainer.fit_loop
    if not (engine and isinstance(loader, engine.BaseLoader) and loop.restarting):
        return
    done = loader._resumed_steps(loop.epoch_progress.current.processed)
    if done is None:
        return
    if getattr(loop, "restarted_on_epoch_end", False):
        # From 2.5 on, Lightning would end that epoch again, with one batch of the next.
        loop.epoch_progress.increment_completed()
        loop.epoch_loop.batch_progress.reset_on_run()
        loop.reset_restart_stage()
        return
    counter = loop.epoch_loop.batch_progress.current
    counter.ready = counter.started = counter.processed = min(done, trainer.num_training_batches)
    # From 2.5 on, Lightning goes on to count the batch during which the checkpoint was saved.
    pending = getattr(loop.epoch_loop, "restarted_on_train_batch_end", False)
    counter.completed = counter.ready - pending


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
