"""Transformers' trainers, with loaders in place of data sets."""

import math
import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np
import torch
import transformers
from accelerate.utils import recursively_apply
from transformers.trainer_utils import get_last_checkpoint

from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.integrations.accelerator import prepare
from dali_pipelines.integrations.continuing import ContinuingEpochs
from dali_pipelines.integrations.interface import Handle

_STATE_KEY, _SIZE_KEY = "dali_pipelines", "dali_pipelines_world_size"
_RESIZED_KEY = "dali_pipelines_resized"
"""Whether the run has ever changed its world size, so that its steps no longer tell its epoch."""
_Base: Any = transformers.Trainer if TYPE_CHECKING else object


class _WithLoaders(_Base):
    _predicted_rows: list[torch.Tensor] | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.train_dataset, BaseLoader):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        last_step, is_over = self._last_step(resume_from_checkpoint)
        keeper = _StateKeeper(self.train_dataset)
        self.add_callback(keeper)
        # Most releases of Transformers have no method to override for this.
        skip = partial(_skip_first_batches, transformers.trainer.skip_first_batches, is_over)
        try:
            with (
                mock.patch.object(transformers.trainer, "skip_first_batches", skip),
                mock.patch.object(self.args, "max_steps", last_step),
            ):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.remove_callback(keeper)
            if isinstance(batches := self.callback_handler.train_dataloader, _Batches):
                batches.stop()

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """For a loader too, the predictions are in the order of the data."""
        if not isinstance(test_dataset, BaseLoader):
            return super().predict(test_dataset, *args, **kwargs)
        rows: list[torch.Tensor] = []
        with mock.patch.object(self, "_predicted_rows", rows):
            output = super().predict(test_dataset, *args, **kwargs)
        order = torch.cat(rows).numpy().argsort(kind="stable") if rows else np.arange(0)
        if (order == np.arange(len(order))).all():
            return output
        if not self.args.eval_do_concat_batches:
            raise ValueError(
                "with eval_do_concat_batches=False the predictions cannot be put in the order of "
                "the data: give the loader train=False, and no max_batch_duration"
            )
        predictions, labels = recursively_apply(
            lambda values: values[order],
            output[:2],
            test_type=lambda each: isinstance(each, np.ndarray) and each.shape[:1] == order.shape,
        )
        return output._replace(predictions=predictions, label_ids=labels)

    def _last_step(self, checkpoint: Any) -> tuple[int, bool]:
        """`max_steps` for this run, and whether the checkpoint has had all of its data.

        Trainer turns `num_train_epochs` into steps as if all had been taken at this world size.
        """
        args = self.args
        checkpoint = get_last_checkpoint(args.output_dir) if checkpoint is True else checkpoint
        path = os.path.join(checkpoint or "", "trainer_state.json")
        if args.max_steps > 0 or args.ignore_data_skip or not (checkpoint and os.path.isfile(path)):
            return args.max_steps, False
        state = transformers.TrainerState.load_from_json(path)
        handle = Handle(loader := prepare(self.accelerator, self.train_dataset))
        if not _is_resized(state, handle):
            return args.max_steps, False
        loader.load_state_dict(state.stateful_callbacks[_STATE_KEY])
        length, at_once, step = len(loader), args.gradient_accumulation_steps, state.global_step
        done = (handle.epoch + 1) * length - handle.steps_left(handle.epoch)
        left = math.ceil(args.num_train_epochs * length) - done
        while left > 0:  # The last step of each of Trainer's own epochs may take fewer batches.
            left -= min(at_once, length - step % math.ceil(length / at_once) * at_once)
            step += 1
        return step, step == state.global_step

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
        if epoch is not None and isinstance(batches, _Batches):
            loss = None if loss is None else loss.repeat(len(epoch.rows))
            if self._predicted_rows is not None:
                rows = torch.tensor(epoch.rows, device=self.accelerator.device)
                self._predicted_rows.append(self.accelerator.gather_for_metrics(rows).cpu())
        return loss, logits, labels

    def _evaluated(self, loader: BaseLoader) -> "_Batches":
        steps = len(prepare(self.accelerator, loader))
        return _Batches(loader, loader, steps, self._model_inputs())

    def _model_inputs(self) -> Collection[str] | None:
        if not self.args.remove_unused_columns:
            return None
        self._set_signature_columns_if_needed()
        return self._signature_columns


class Trainer(_WithLoaders, transformers.Trainer):
    """As `transformers.Trainer`, but each data set may be a loader with dict batches.

    The loader's own options decide the batches, so `per_device_train_batch_size`, `data_collator`,
    `data_seed` and the `dataloader_` arguments play no part. A checkpoint holds the loader's
    position, and resuming reads none of the earlier batches.
    """


class Seq2SeqTrainer(_WithLoaders, transformers.Seq2SeqTrainer):
    """As `transformers.Seq2SeqTrainer`, with loaders as our `Trainer` takes them."""


def _is_resized(state: Any, handle: Handle) -> bool:
    saved = state.stateful_callbacks
    return _STATE_KEY in saved and (
        _RESIZED_KEY in saved or saved.get(_SIZE_KEY) != handle.ranks[1]
    )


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
        self.dataset = range(Handle(loader).samples_per_epoch)

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        epochs = self._epochs
        for batch in epochs.take(self._steps) if isinstance(epochs, ContinuingEpochs) else epochs:
            if not isinstance(batch, Mapping):
                raise TypeError("Trainer needs dict batches: give the loader return_dict=True")
            if self._keys and "features" in batch and "features" not in self._keys:
                batch = {"input_features": batch["features"], **batch}  # as Whisper calls them
            yield {k: v for k, v in batch.items() if self._keys is None or k in self._keys}

    def stop(self) -> None:
        """Or Accelerate would take the loader's last epoch to be still running."""
        if isinstance(self._epochs, ContinuingEpochs):
            self._epochs.leave_epoch()

    def without(self, steps: int) -> "_Batches":
        """The rest of an epoch. The loader's state has already put it past those steps."""
        return _Batches(self._loader, self._epochs, max(0, self._steps - steps), self._keys)


def _skip_first_batches(original: Any, is_over: bool, dataloader: Any, num_batches: int = 0) -> Any:
    if isinstance(dataloader, _Batches):
        return dataloader.without(len(dataloader) if is_over else num_batches)
    return original(dataloader, num_batches)


class _StateKeeper(transformers.TrainerCallback):
    """Keeps the loader's state in the trainer's, which a checkpoint holds as JSON."""

    def __init__(self, loader: BaseLoader) -> None:
        self._loader = loader

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved = state.stateful_callbacks.get(_STATE_KEY)
        if saved and not args.ignore_data_skip:
            self._loader.load_state_dict(saved)
            if _is_resized(state, Handle(self._loader)):
                state.stateful_callbacks[_RESIZED_KEY] = True
            return
        if state.global_step and not args.ignore_data_skip:
            warnings.warn(
                "the checkpoint was saved with another data loader: its epoch's data starts anew",
                stacklevel=1,
            )
        if state.global_step or not Handle(self._loader).is_resuming:
            self._loader.set_epoch(int(state.epoch or 0))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[_STATE_KEY] = self._loader.state_dict()
        state.stateful_callbacks[_SIZE_KEY] = Handle(self._loader).ranks[1]
