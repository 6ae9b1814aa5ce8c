"""Conversations in which each of the user's words is a tone, and the agent repeats the words."""

import json
from pathlib import Path

import numpy as np
import soundfile

from python_ops.synthetic.text import WORDS, sentence

RATE = 16000
_WORD_FRAMES, _HOP = 4, 1280


def write_conversations(folder: Path, count: int = 16) -> Path:
    """Lhotse cuts of 4 to 12 seconds, with time marks. Returns their manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, cuts = np.random.default_rng(0), []
    time = np.arange(_WORD_FRAMES * _HOP) / RATE
    for number in range(count):
        name = f"talk{number}"
        pieces: list[np.ndarray] = []
        turns: list[dict] = []
        for _ in range(rng.integers(2, 4)):
            words = sentence(rng, int(rng.integers(3, 6))).split()
            seconds = len(words) * len(time) / RATE
            marked = (f"<|{4 * n}|> {word} <|{4 * n + 3}|>" for n, word in enumerate(words))
            for speaker, text in ("user", " ".join(marked)), ("agent", " ".join(words)):
                start = sum(map(len, pieces)) / RATE
                ids = {"id": f"{name}-{len(turns)}", "recording_id": name, "channel": 0}
                turns.append(
                    {**ids, "start": start, "duration": seconds, "speaker": speaker, "text": text}
                )
                loudness = 0.3 * (speaker == "user") * np.hanning(len(time)) ** 0.3
                pieces += [
                    loudness * np.sin(2 * np.pi * 250 * (1 + WORDS.index(w)) * time) for w in words
                ]
                pieces.append(np.zeros(2 * _HOP))
        audio = np.concatenate(pieces)
        soundfile.write(path := folder / f"{name}.wav", audio, RATE)
        whole = {"id": name, "duration": len(audio) / RATE}
        source = {"type": "file", "channels": [0], "source": str(path.absolute())}
        recording = {**whole, "sources": [source], "sampling_rate": RATE, "num_samples": len(audio)}
        cuts.append(
            {
                **whole,
                "start": 0,
                "channel": 0,
                "supervisions": turns,
                "recording": recording,
                "type": "MonoCut",
            }
        )
    (manifest := folder / "cuts.jsonl").write_text("".join(json.dumps(cut) + "\n" for cut in cuts))
    return manifest
