"""Train a small autoencoder on range images.

python examples/lidar_tokenizer.py [FOLDER_OF_CLIPS]
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from dali_pipelines import LidarLoader
from python_ops.synthetic.lidar import write_clips


def train(root: str | Path) -> None:
    loader = LidarLoader(root, frames=2, tokenizer=True)
    model = nn.Sequential(
        nn.Conv2d(1, 16, (4, 16), (4, 16)), nn.GELU(), nn.ConvTranspose2d(16, 1, (4, 16), (4, 16))
    ).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    for epoch in range(6):
        losses = []
        for batch in loader:
            video = batch["video"]  # (batch, 1, sweeps, 128, 1024)
            rebuilt = model(video.reshape(-1, 1, 128, 1024)).view_as(video)
            errors = (rebuilt - batch["recon_target"]).abs() * batch["loss_mask"]
            loss = errors.sum() / batch["loss_mask"].sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch} loss {sum(losses) / len(losses):.4f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train(*sys.argv[1:] or [write_clips(Path(folder), sweeps=4)])
