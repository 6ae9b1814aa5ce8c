"""Utterances in which each word is a tone, over faint noise."""

import json
from pathlib import Path

import numpy as np
import soundfile

from python_ops.synthetic.duplex import RATE
from python_ops.synthetic.text import WORDS, sentence


def write_utterances(folder: Path, count: int = 16) -> Path:
    """Files of 1 to 2 seconds. Returns their NeMo manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, time, rows = np.random.default_rng(0), np.arange(RATE // 3) / RATE, []
    for number in range(count):
        text = sentence(rng, int(rng.integers(3, 7)))
        tones = [np.sin(2 * np.pi * 250 * (1 + WORDS.index(w)) * time) for w in text.split()]
        audio = 0.3 * (tones * np.hanning(len(time))).ravel()
        soundfile.write(folder / f"said{number}.wav", rng.normal(audio, 0.003), RATE)
        rows.append(
            {"audio_filepath": f"said{number}.wav", "duration": len(audio) / RATE, "text": text}
        )
    (manifest := folder / "speech.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    return manifest
