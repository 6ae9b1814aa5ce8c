"""A Lightning data module for a NeMo config. Importing this imports Lightning."""

import pickle
import warnings
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import CombinedLoader

from dali_pipelines.config.block import ConfigBlock
from dali_pipelines.config.dispatch import loader_at
from dali_pipelines.config.location import Location, find_block, open_config
from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.placement import data_parallel_ranks, resolve_workers
from dali_pipelines.integrations.continuing import ContinuingEpochs
from python_ops.text.tokenizers import TokenizerLike
from python_ops.workers import pickling

_BLOCKS = ("train_ds", "validation_ds", "test_ds", "predict_ds")


class DataModule(LightningDataModule):
    """Takes the place of NeMo's `DataModule` and of the data set that it is given.

    Training data flows on across Lightning's epochs, however `limit_train_batches` cuts them, and
    a checkpoint resumes with the very next batch. All ranks take equally many steps. A block with
    `datasets` gives a `CombinedLoader` by name. docs/trainers.md has the details.

    Args:
        cfg: The whole config, as a YAML path, a dict or an OmegaConf node. Its blocks `train_ds`,
            `validation_ds`, `test_ds` and `predict_ds` are read as `from_config` reads them.
        tokenizer: The model's tokenizer.
        overrides: Keys of a block or arguments of a loader. They apply to every loader.
    """

    def __init__(self, cfg: Any, tokenizer: TokenizerLike | None = None, **overrides: Any) -> None:
        super().__init__()
        for name, why in ("dataset", "it replaces the data set too"), ("train", "each block says"):
            if name in overrides:
                raise TypeError(f"DataModule() takes no {name}=, as {why}: remove it")
        self.cfg = open_config(cfg)
        if not any(find_block(self.cfg, name) for name in _BLOCKS):
            raise ValueError(f"the config has none of {_BLOCKS}: its keys are {list(self.cfg)}")
        self._overrides = overrides | ({} if tokenizer is None else {"tokenizer": tokenizer})
        self._training: _TrainingEpochs | None = None
        self._others: dict[str, list[BaseLoader]] = {}
        self._state: Mapping[str, Any] | None = None
        """From a checkpoint, until there is a training loader to give it to."""

    @property
    def tokenizer(self) -> Any:
        return self._overrides.get("tokenizer")

    def train_dataloader(self) -> ContinuingEpochs:
        if self._training is None:
            location = self._block("train_ds")
            entries = list((location.entries() or {"": location}).values())
            if len(entries) > 1:
                raise ValueError("train_ds has several datasets: mix them in its input_cfg")
            loader = self._loader(entries[0])
            self._training = _TrainingEpochs(loader, len(loader))
        self._training.length = self._epoch_length(len(self._training.loader))
        if self._state is not None:
            self._training.load_state_dict(self._state)
            self._state = None
        return self._training

    def val_dataloader(self) -> Any:
        # An empty list is how Lightning is told that there is nothing to validate on.
        has_block = find_block(self.cfg, "validation_ds")
        return self._evaluation("validation_ds", "max_size") if has_block else []

    def test_dataloader(self) -> Any:
        return self._evaluation("test_ds", "max_size")

    def predict_dataloader(self) -> Any:
        return self._evaluation("predict_ds", "sequential")  # Lightning predicts in no other mode.

    def state_dict(self) -> dict[str, Any]:
        """The training loader's state. Lightning restores this one even at an epoch's end."""
        return dict(self._state or (self._training.state_dict() if self._training else {}))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict or None

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer and not self.trainer.global_step:
            self._training = None  # A new run starts anew, unless its checkpoint then says where.

    def teardown(self, stage: str) -> None:
        self._state = None
        if self._training:
            self._training.close()
        for loader in (loader for loaders in self._others.values() for loader in loaders):
            loader.close()

    def __getstate__(self) -> dict[str, Any]:
        """Strategies that spawn pickle the module, and `map` may be a lambda."""
        return vars(self) | {"_overrides": pickling.dumps(self._overrides), "_others": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _overrides=pickle.loads(state["_overrides"]))

    def _block(self, name: str) -> Location:
        if not (location := find_block(self.cfg, name)):
            raise ValueError(f"the config has no {name}")
        return location

    def _evaluation(self, name: str, mode: str) -> Any:
        location = self._block(name)
        entries = location.entries() or {}
        at_once = len(entries) if mode == "max_size" else 1
        loaders = {key: self._loader(entry, at_once) for key, entry in entries.items()}
        self._others[name] = list(loaders.values()) or [self._loader(location)]
        return CombinedLoader(loaders, mode) if entries else self._others[name][0]

    def _loader(self, location: Location, at_once: int = 1) -> BaseLoader:
        """`at_once` loaders share this rank's cores, unless the config says how many to use."""
        options: dict[str, Any] = {"even_steps": True}
        if trainer := self.trainer:
            options["device"] = "cpu"
            if trainer.strategy.root_device.type == "cuda":
                options["device"] = trainer.strategy.root_device
            mesh = getattr(trainer.lightning_module, "device_mesh", None)
            if mesh is not None and "world_size" not in self._overrides:
                options["global_rank"], options["world_size"] = data_parallel_ranks(mesh)
        if at_once > 1 and not ConfigBlock(location.node, None, location.inherited).has(
            "num_workers"
        ):
            cores = resolve_workers(None, trainer.world_size if trainer else 1)
            options["num_workers"] = max(1, cores // at_once)
        return loader_at(location, options | self._overrides)

    def _epoch_length(self, batches: int) -> int:
        """NeMo's data never ends, so its configs may ask for more batches than an epoch has."""
        if not (self.trainer and batches):
            return batches
        limit, interval = self.trainer.limit_train_batches, self.trainer.val_check_interval
        if isinstance(limit, int):
            return limit
        within_epochs = self.trainer.check_val_every_n_epoch is not None
        return max(batches, interval) if isinstance(interval, int) and within_epochs else batches


class _TrainingEpochs(ContinuingEpochs):
    def __init__(self, loader: BaseLoader, length: int) -> None:
        if not length:  # Lightning would end the run as if all were well.
            raise ValueError("train_ds has too few samples for one step, with drop_last")
        super().__init__(loader, length)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "plan" in state_dict:
            super().load_state_dict(state_dict)
        else:
            warnings.warn(
                "the checkpoint was saved with another data loader: the data starts from its "
                "beginning",
                stacklevel=1,
            )
