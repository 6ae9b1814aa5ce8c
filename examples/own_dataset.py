"""A PyTorch data set of your own, bucketed by duration: tell the pitch of noisy tones.

python examples/own_dataset.py
"""

import numpy as np
import torch
from torch import nn

from dali_pipelines import Loader

RATE, PITCHES = 8000, (220, 440, 880, 1760)


class Tones(torch.utils.data.Dataset):
    def __init__(self, count: int) -> None:
        self.seconds = np.random.default_rng(0).uniform(0.2, 2, count)

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, index: int) -> dict:
        label, time = index % len(PITCHES), torch.arange(int(self.seconds[index] * RATE)) / RATE
        return {"audio": torch.sin(2 * torch.pi * PITCHES[label] * time), "label": label}


def add_noise(sample: dict, rng: np.random.Generator) -> dict:
    sample["audio"] += rng.normal(0, 0.3, len(sample["audio"]))
    return sample


def train() -> None:
    tones = Tones(48)
    loader = Loader(
        tones, durations=tones.seconds, max_batch_duration=10, pad={"audio": 0}, map=add_noise
    )
    model = nn.Linear(33, len(PITCHES)).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    for epoch in range(6):
        losses = []
        for batch in loader:
            window = torch.hann_window(64, device=loader.device)
            spectra = torch.stft(batch["audio"], 64, 64, window=window, return_complex=True).abs()
            scores = model(spectra.sum(2) / (batch["audio_lens"][:, None] / 64))
            loss = nn.functional.cross_entropy(scores, batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch} loss {sum(losses) / len(losses):.4f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    train()
