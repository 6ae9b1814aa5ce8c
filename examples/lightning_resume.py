"""The loader in PyTorch Lightning. A second run goes on from the checkpoint of the first.

python examples/lightning_resume.py run --steps 5
python examples/lightning_resume.py run --devices 2
"""

import argparse
from pathlib import Path

import lightning
import torch
from duplex_channels import Listener, made_up_data, open_loader
from lightning.pytorch.callbacks import ModelCheckpoint

from dali_pipelines import DuplexLoader


class Training(lightning.LightningModule):
    def __init__(self, cuts: Path, tokenizer: Path) -> None:
        super().__init__()
        self.cuts, self.tokenizer, self.model = cuts, tokenizer, Listener(tokenizer)

    def train_dataloader(self) -> DuplexLoader:
        return open_loader(self.cuts, self.tokenizer)

    def training_step(self, batch: dict) -> torch.Tensor:
        loss = self.model(batch)
        self.print(f"epoch {self.current_epoch} loss {loss.item():.4f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for the made-up data and the checkpoint")
    parser.add_argument("--steps", type=int, default=-1, help="stop after this many")
    parser.add_argument("--devices", type=int, default=1)
    arguments = parser.parse_args()
    folder = arguments.folder
    if not (folder / "tokenizer.model").exists():
        made_up_data(folder)
    torch.manual_seed(0)
    saver = ModelCheckpoint(
        folder, "checkpoint", every_n_train_steps=1, enable_version_counter=False
    )
    lightning.Trainer(
        max_epochs=6,
        max_steps=arguments.steps,
        devices=arguments.devices,
        callbacks=saver,
        logger=False,
        enable_progress_bar=False,
    ).fit(
        Training(folder / "cuts.jsonl", folder / "tokenizer.model"),
        ckpt_path=next(folder.glob("checkpoint.ckpt"), None),
    )
