"""Predict the user's token channel from the audio, frame by frame.

python examples/duplex_channels.py [CUTS TOKENIZER]
"""

import sys
import tempfile
from pathlib import Path

import sentencepiece
import torch
from torch import nn

from dali_pipelines import DuplexLoader
from python_ops.synthetic.duplex import write_conversations
from python_ops.synthetic.text import write_tokenizer

HOP = 1280  # 0.08 s at 16 kHz


class Listener(nn.Module):
    def __init__(self, tokenizer_path: str | Path) -> None:
        super().__init__()
        vocabulary = sentencepiece.SentencePieceProcessor(str(tokenizer_path)).vocab_size()
        self.layers = nn.Sequential(
            nn.Conv1d(64, 64, 5, padding=2), nn.ReLU(), nn.Conv1d(64, vocabulary, 1)
        )

    def forward(self, batch: dict) -> torch.Tensor:
        """The loss."""
        data = batch["audio_data"]
        tokens, audio = data["source_tokens"], data["source_audio"]
        frames = nn.functional.pad(audio, (0, tokens.shape[1] * HOP - audio.shape[1]))
        spectra = torch.fft.rfft(frames.unflatten(1, (-1, HOP))).abs().log1p()
        scores = self.layers(nn.functional.adaptive_max_pool1d(spectra, 64).transpose(1, 2))
        heard = torch.arange(tokens.shape[1], device=tokens.device)
        heard = heard < data["source_token_lens"][:, None]
        return nn.functional.cross_entropy(scores, tokens, reduction="none")[heard].mean()


def open_loader(cuts: str | Path, tokenizer_path: str | Path) -> DuplexLoader:
    model_cfg = {"predict_user_text": True}
    return DuplexLoader(cuts, tokenizer=tokenizer_path, model_cfg=model_cfg, max_batch_duration=30)


def made_up_data(folder: Path) -> tuple[Path, Path]:
    return write_conversations(folder), write_tokenizer(folder)


def train(cuts: str | Path, tokenizer_path: str | Path) -> None:
    loader = open_loader(cuts, tokenizer_path)
    model = Listener(tokenizer_path).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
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
        train(*sys.argv[1:] or made_up_data(Path(folder)))
