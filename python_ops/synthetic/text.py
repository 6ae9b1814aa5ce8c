"""Sentences over a small vocabulary, and a tokenizer for them."""

import io
from pathlib import Path

import numpy as np
import sentencepiece

WORDS = ("red", "green", "blue", "white", "left", "right", "up", "down")


def sentence(rng: np.random.Generator, words: int) -> str:
    return " ".join(WORDS[index] for index in rng.integers(len(WORDS), size=words))


def write_tokenizer(folder: Path) -> Path:
    """A SentencePiece model with unk 0, BOS 1, EOS 2 and pad 3."""
    rng, model = np.random.default_rng(0), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(sentence(rng, 6) for _ in range(200)),
        model_writer=model,
        model_type="bpe",
        vocab_size=64,
        hard_vocab_limit=False,
        pad_id=3,
        num_threads=1,
        minloglevel=2,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "tokenizer.model").write_bytes(model.getvalue())
    return path
