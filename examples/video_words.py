"""Learn which words a clip's transcript holds.

python examples/video_words.py [MANIFEST TOKENIZER]
"""

import sys
import tempfile
from pathlib import Path

import sentencepiece
import torch
from torch import nn

from dali_pipelines import VideoTextLoader, VideoTransform
from python_ops.synthetic.text import write_tokenizer
from python_ops.synthetic.video import write_videos


def train(manifest: str | Path, tokenizer_path: str | Path) -> None:
    tokenizer = sentencepiece.SentencePieceProcessor(str(tokenizer_path))
    transform = VideoTransform(
        short_side=96, crop=88, mean=0.3, std=0.2, dtype="float32", layout="BCTHW"
    )
    loader = VideoTextLoader(
        manifest, tokenizer=tokenizer, transform=transform, max_batch_duration=10
    )
    model = nn.Sequential(
        nn.AdaptiveAvgPool3d((None, 4, 4)),
        nn.Conv3d(3, 64, (5, 4, 4), padding=(2, 0, 0)),
        nn.ReLU(),
        nn.Conv3d(64, tokenizer.vocab_size(), 1),
        nn.Flatten(2),
    ).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    for epoch in range(6):
        losses = []
        for video, video_lens, tokens, _ in loader:
            scores = model(video)  # (batch, vocabulary, time)
            shown = torch.arange(video.shape[2], device=video.device) < video_lens[:, None]
            scores = (scores * shown[:, None]).sum(2) / video_lens[:, None]
            present = torch.zeros_like(scores).scatter_(1, tokens, 1)
            loss = nn.functional.binary_cross_entropy_with_logits(scores, present)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch} loss {sum(losses) / len(losses):.4f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train(*sys.argv[1:] or (write_videos(Path(folder)), write_tokenizer(Path(folder))))
