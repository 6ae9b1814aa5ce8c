"""A `transformers.Trainer` that takes loaders in place of data sets."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any
from unittest import mock

import transformers

from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.continuing import ContinuingEpochs
from dali_pipelines.huggingface.accelerator import prepare

_STATE_KEY, _SIZE_KEY = "dali_pipelines", "dali_pipelines_world_size"


class Trainer(transformers.Trainer):
    """As `transformers.Trainer`, but each data set may be a loader with dict batches.

    The loader's own options decide the batches, so `per_device_train_batch_size`, `data_collator`,
    `data_seed` and the `dataloader_` arguments play no part. A checkpoint holds the loader's
    position, and resuming reads none of the earlier batches.
    """

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.train_dataset, BaseLoader):
            return super().train(*args, **kwargs)
        keeper = _StateKeeper(self.train_dataset)
        self.add_callback(keeper)
        # Most releases of Transformers have no method to override for this.
        skip = partial(_skip_first_batches, transformers.trainer.skip_first_batches)
        try:
            with mock.patch.object(transformers.trainer, "skip_first_batches", skip):
                return super().train(*args, **kwargs)
        finally:
            self.remove_callback(keeper)
            if isinstance(batches := self.callback_handler.train_dataloader, _Batches):
                batches.stop()

    def get_train_dataloader(self) -> Any:
        if not isinstance(loader := self.train_dataset, BaseLoader):
            return super().get_train_dataloader()
        steps = len(prepare(self.accelerator, loader))
        return _Batches(loader, ContinuingEpochs(loader, steps), steps, self._model_inputs())

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        is_ours = isinstance(data, BaseLoader)
        return self._evaluated(data) if is_ours else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, BaseLoader):
            return super().get_test_dataloader(test_dataset)
        if (plan := test_dataset._planner.options).shuffle or plan.max_batch_duration:
            warnings.warn(
                "predictions will not be in the order of the data: give the loader train=False, "
                "and batch_size in place of max_batch_duration",
                stacklevel=3,
            )
        return self._evaluated(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, _Batches):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        as_objects = self.args.eval_use_gather_object
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=as_objects
        )
        # The loop repeats each loss by this size. `prediction_step` has done so by the true one.
        with mock.patch.object(self.args, "per_device_eval_batch_size", 1):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        loss, logits, labels = super().prediction_step(*args, **kwargs)
        epoch = getattr(self.accelerator.gradient_state.active_dataloader, "epoch", None)
        batches = self.callback_handler.eval_dataloader
        if loss is not None and epoch is not None and isinstance(batches, _Batches):
            loss = loss.repeat(epoch.batch_size)
        return loss, logits, labels

    def _evaluated(self, loader: BaseLoader) -> "_Batches":
        steps = len(prepare(self.accelerator, loader))
        return _Batches(loader, loader, steps, self._model_inputs())

    def _model_inputs(self) -> Collection[str] | None:
        if not self.args.remove_unused_columns:
            return None
        self._set_signature_columns_if_needed()
        return self._signature_columns


class _Batches:
    """What the trainer is given in place of a `DataLoader`: `steps` batches, with only `keys`."""

    def __init__(
        self,
        loader: BaseLoader,
        epochs: BaseLoader | ContinuingEpochs,
        steps: int,
        keys: Collection[str] | None,
    ) -> None:
        self._loader, self._epochs, self._steps, self._keys = loader, epochs, steps, keys
        self.dataset = range(loader._planner.order.length)

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        epochs = self._epochs
        for batch in epochs.take(self._steps) if isinstance(epochs, ContinuingEpochs) else epochs:
            if not isinstance(batch, Mapping):
                raise TypeError("Trainer needs dict batches: give the loader return_dict=True")
            yield {k: v for k, v in batch.items() if self._keys is None or k in self._keys}

    def stop(self) -> None:
        """Or Accelerate would take the loader's last epoch to be still running."""
        if isinstance(self._epochs, ContinuingEpochs):
            self._epochs.leave_epoch()

    def without(self, steps: int) -> "_Batches":
        """The rest of an epoch. The loader's state has already put it past those steps."""
        return _Batches(self._loader, self._epochs, max(0, self._steps - steps), self._keys)


def _skip_first_batches(original: Any, dataloader: Any, num_batches: int = 0) -> Any:
    if isinstance(dataloader, _Batches):
        return dataloader.without(num_batches)
    return original(dataloader, num_batches)


class _StateKeeper(transformers.TrainerCallback):
    """Keeps the loader's state in the trainer's, which a checkpoint holds as JSON."""

    def __init__(self, loader: BaseLoader) -> None:
        self._loader = loader

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved = state.stateful_callbacks.get(_STATE_KEY)
        if saved and not args.ignore_data_skip:
            self._loader.load_state_dict(saved)
            if state.stateful_callbacks.get(_SIZE_KEY) != self._loader._ranks()[1]:
                warnings.warn(
                    "the checkpoint is from another world size. The data goes on exactly, but "
                    "Trainer counts epochs in steps, so num_train_epochs now ends early or late: "
                    "set max_steps to the step at which to stop",
                    stacklevel=1,
                )
            return
        if state.global_step and not args.ignore_data_skip:
            warnings.warn(
                "the checkpoint was saved with another data loader: its epoch's data starts anew",
                stacklevel=1,
            )
        if state.global_step or self._loader._loaded is None:
            self._loader.set_epoch(int(state.epoch or 0))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[_STATE_KEY] = self._loader.state_dict()
        state.stateful_callbacks[_SIZE_KEY] = self._loader._ranks()[1]
