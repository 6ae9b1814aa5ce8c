"""Whisper's features as Transformers' examples make them: by its extractor, in a `DataLoader`."""

from pathlib import Path
from typing import Any

import soundfile
import torch
from transformers import WhisperFeatureExtractor

from benchmarks import data, peers
from benchmarks.trial import Batches


def whisper(folder: str, **loading: Any) -> Batches:
    rows, extractor = data.read_lines(Path(folder, "manifest.jsonl")), WhisperFeatureExtractor()

    def batch(number: int) -> tuple[float, dict]:
        chosen = rows[number * data.UTTERANCES_A_BATCH % len(rows) :][: data.UTTERANCES_A_BATCH]
        features = peers.zeros((len(chosen), 80, 3000), torch.float32)
        for place, row in zip(features.numpy(), chosen, strict=True):
            audio = soundfile.read(row["audio_filepath"], dtype="float32")[0]
            place[:] = extractor(audio, sampling_rate=data.RATE).input_features[0]
        return sum(row["duration"] for row in chosen), {"features": features}

    return peers.data_loader(batch, **loading)
