"""Spell what is said, from the lips and the sound together.

python examples/audio_visual.py [GRID_MANIFEST]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from dali_pipelines import VideoTextLoader, VideoTransform
from python_ops.synthetic.video import write_videos

LABELS = list(" abcdefghijklmnopqrstuvwxyz")
BLANK = len(LABELS)
HOP = 640  # One frame at 25 fps, in samples at 16 kHz.


def cut_out_lips(sample: dict, rng: np.random.Generator) -> dict:
    """GRID's speakers sit still, with the mouth below the middle of the picture."""
    top, left = np.array([58, 38]) + rng.integers(-2, 3, 2)
    return {**sample, "video": sample["video"][:, top : top + 32, left : left + 48]}


class Recogniser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.eye = nn.Sequential(
            nn.AvgPool3d((1, 4, 4)), nn.Conv3d(1, 32, (1, 8, 12)), nn.Flatten(2)
        )
        self.ear = nn.Conv1d(HOP // 2 + 1, 32, 1)
        self.speller = nn.Sequential(
            nn.ReLU(), nn.Conv1d(64, 64, 7, padding=3), nn.ReLU(), nn.Conv1d(64, BLANK + 1, 1)
        )

    def forward(self, batch: dict) -> torch.Tensor:
        """The CTC loss."""
        video, audio = batch["video"], batch["audio"]
        # The sound covers exactly the time of the frames, so each frame has HOP samples of it.
        spectra = torch.fft.rfft(audio.unflatten(1, (video.shape[2], HOP))).abs().log1p()
        features = torch.cat([self.eye(video), self.ear(spectra.transpose(1, 2))], 1)
        scores = self.speller(features).permute(2, 0, 1).log_softmax(2)  # (time, batch, label)
        lengths = batch["video_lens"], batch["token_lens"]
        return nn.functional.ctc_loss(scores, batch["tokens"], *lengths, blank=BLANK)


def train(manifest: str | Path) -> None:
    transform = VideoTransform(
        resize=(96, 120), grayscale=True, mean=0.42, std=0.17, dtype="float32", layout="BCTHW"
    )
    loader = VideoTextLoader(
        manifest,
        labels=LABELS,
        audio=True,
        return_dict=True,
        transform=transform,
        map=cut_out_lips,
        max_batch_duration=10,
        cache_decoded=True,
    )
    model = Recogniser().to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for epoch in range(6):
        losses = []
        for batch in loader:
            loss = model(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch} loss {sum(losses) / len(losses):.4f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train(*sys.argv[1:] or [write_videos(Path(folder), count=8)])
