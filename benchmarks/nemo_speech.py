"""Tokens, audio and features against NeMo's `AudioToBPEDataset` and preprocessor.

On LibriSpeech if DALI_PIPELINES_TEST_DATA has it, and else on the benchmark's own utterances.
"""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from transformers import WhisperFeatureExtractor

from benchmarks import data
from benchmarks.harness import Contender, run
from dali_pipelines import LogMel, SpeechLoader


def compare(nemo_python: str) -> dict[str, Any]:
    own = data.utterances("flac")
    real = Path(os.environ.get("DALI_PIPELINES_TEST_DATA", ""), "librispeech").absolute()
    with tempfile.TemporaryDirectory(dir=data.WORK) as folder:
        manifest = _librispeech(real, folder) if real.is_dir() else f"{own}/manifest.jsonl"
        files = {"manifest": manifest, "tokenizer": f"{own}/tokenizer.model"}
        order = files | {"folder": folder}
        count = run(Contender("NeMo", "nemo_peer.recognition", order, python=nemo_python))
        options = {"tokenizer": files["tokenizer"], "train": False, "device": "cpu"}
        loaders = [
            SpeechLoader(manifest, features=f, **options) for f in (LogMel.nemo(), LogMel.whisper())
        ]
        for loader in loaders:
            loader._rehearse = True  # the graph that a GPU runs
        mismatches, off, extractor = 0, [], WhisperFeatureExtractor()
        for number, (ours, whisper) in enumerate(zip(*loaders, strict=True)):
            theirs = np.load(f"{folder}/{number}.npz")
            mismatches += not all(
                np.array_equal(ours[k][0], theirs[k]) for k in ("audio", "tokens")
            )
            wanted = extractor(theirs["audio"], sampling_rate=data.RATE).input_features[0]
            pairs = (ours, theirs["features"]), (whisper, wanted)
            off.append(
                [np.abs(batch["features"][0].numpy() - right).mean() for batch, right in pairs]
            )
    assert len(off) == count
    worst = dict(zip(("nemo", "whisper"), np.max(off, 0).tolist(), strict=True))
    name = "LibriSpeech" if real.is_dir() else "made-up"
    return {"data": name, "compared": count, "mismatches": mismatches, **worst}


def _librispeech(real: Path, folder: str) -> str:
    lines = (line for path in real.glob("*.trans.txt") for line in path.read_text().splitlines())
    said, rows = dict(line.lower().split(" ", 1) for line in lines), []
    for path in sorted(real.glob("*.flac")):
        seconds = soundfile.info(path).duration
        rows.append({"audio_filepath": str(path), "duration": seconds, "text": said[path.stem]})
    data.write_lines(manifest := Path(folder, "manifest.jsonl"), rows)
    return str(manifest)
