"""A toy NeMo model that notes the samples it sees, its config, and short runs of Lightning."""

import json

import lightning.pytorch as pl
import torch

from dali_pipelines import DataModule
from tests.support.duplex import Numbers
from tests.support.kinds import KINDS

DUPLEX = KINDS["duplex"]


def nemo_config(folder, count):
    """`count` cuts to train on, and sets of 3 and 2 whose numbers start at 100 and 200."""

    def cuts(name, count, first):
        return {"cuts_path": str(DUPLEX.write(folder / name, count, first=first))}

    sets = {"datasets": {"a": cuts("a", 3, 100), "b": cuts("b", 2, 200)}, "batch_size": 1}
    train = {"input_cfg": [{"type": "lhotse", **cuts("t", count, 0)}], "batch_size": 2, "seed": 42}
    blocks = dict.fromkeys(("validation_ds", "test_ds", "predict_ds"), sets)
    return {"data": {"train_ds": train, **blocks}}


class NemoLike(pl.LightningModule):
    """Like NeMo's encoder it all-reduces for every batch, so uneven steps would hang."""

    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.evaluated = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch, index):
        self.trained.append(self.ids(batch))
        return self.weight.square().sum()

    def validation_step(self, batch, index):
        self.evaluated.append({name: self.ids(each) for name, each in batch.items() if each})

    test_step = validation_step

    def predict_step(self, batch, index, dataloader_idx=0):
        return self.ids(batch)

    def ids(self, batch):
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(torch.ones(1))
        return DUPLEX.ids(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Spawned(NemoLike):
    def on_train_end(self):
        (self.folder / f"{self.global_rank}.json").write_text(json.dumps(self.trained))


def lightning_trainer(folder=None, every=None, **options):
    """With a folder it keeps every checkpoint, as `<step>.ckpt`."""
    saver = pl.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=every, auto_insert_metric_name=False
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(
        accelerator="cpu", use_distributed_sampler=False, callbacks=[saver] if folder else [],
        enable_checkpointing=bool(folder), **quiet | options,
    )  # fmt: skip


def fit(config, start=None, overrides=None, **options):
    """Short epochs of four steps, as NeMo's configs have them."""
    model, short = NemoLike(), {"limit_train_batches": 4, "val_check_interval": 4, "max_steps": 12}
    module = DataModule(config, tokenizer=Numbers(), **overrides or {})
    lightning_trainer(**short | options).fit(model, module, ckpt_path=start)
    return model
