"""One rank: the steps of NeMo's training script, and a callback that notes each batch."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Callback, Trainer
from nemo.collections.speechlm2 import DuplexSTTModel
from nemo.utils.exp_manager import exp_manager
from nemo.utils.trainer_utils import resolve_trainer_cfg
from omegaconf import OmegaConf

from dali_pipelines import DataModule


class Witness(Callback):
    def __init__(self, file: Path, stop: str, last_step: int) -> None:
        self.file, self.stop, self.last_step = file.open("w"), stop, last_step

    def note(self, trainer: Trainer, **event: Any) -> None:
        print(json.dumps({"step": trainer.global_step, **event}), file=self.file, flush=True)

    def on_train_batch_end(
        self, trainer: Trainer, _: Any, result: Any, batch: Any, *__: Any
    ) -> None:
        self.note(trainer, train=batch["audio_data"]["sample_id"], loss=float(result["loss"]))
        if trainer.global_step == self.last_step:
            trainer.should_stop = True
            if self.stop == "kill":
                os.kill(os.getpid(), signal.SIGKILL)

    def on_validation_batch_start(self, trainer: Trainer, _: Any, batch: Any, *__: Any) -> None:
        sets = {name: each["audio_data"]["sample_id"] for name, each in batch.items() if each}
        self.note(trainer, validate=sets)

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        if not trainer.sanity_checking:
            self.note(trainer, bleu=float(trainer.callback_metrics["val_txt_bleu"]))


def main(config: str, folder: str, stop: str, last_step: str) -> None:
    cfg = OmegaConf.load(config)
    cfg.model.validation_save_path = folder
    OmegaConf.resolve(cfg)
    torch.distributed.init_process_group("gloo")
    trainer = Trainer(**resolve_trainer_cfg(cfg.trainer))
    exp_manager(trainer, cfg.exp_manager)
    Path(folder).mkdir(exist_ok=True)
    file = Path(folder, f"seen-{torch.distributed.get_rank()}.jsonl")
    trainer.callbacks.append(Witness(file, stop, int(last_step)))
    with trainer.init_module():
        model = DuplexSTTModel(OmegaConf.to_container(cfg.model))
    with mock.patch("torch.cuda.synchronize"):  # The model calls it after validating, GPU or not.
        trainer.fit(model, DataModule(cfg, tokenizer=model.tokenizer))


if __name__ == "__main__":
    main(*sys.argv[1:])
