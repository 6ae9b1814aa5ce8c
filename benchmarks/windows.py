"""`python -m benchmarks.windows`: what a window of an hour-long call costs, against a 30 s cut."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

from benchmarks import data
from dali_pipelines import DuplexLoader
from python_ops.synthetic.text import sentence, write_tokenizer

_SECONDS, _WINDOW = 3600, 30


def _write_call(path: Path, utterances: list[np.ndarray]) -> list[dict]:
    """The two channels take turns, with pauses and short overlaps. Returns the turns."""
    rng, audio = np.random.default_rng(0), np.zeros((_SECONDS * data.RATE, 2), np.int16)
    turns: list[dict] = []
    at = 0
    while at + len(said := utterances[rng.integers(len(utterances))]) < len(audio):
        channel, seconds = len(turns) % 2, len(said) / data.RATE
        audio[at : at + len(said), channel] = said
        text = sentence(rng, int(2.5 * seconds))
        turns.append(
            {"start": at / data.RATE, "duration": seconds, "channel": channel, "text": text}
        )
        at += len(said) + round(rng.uniform(-0.2, 1) * data.RATE)
    soundfile.write(path, audio, data.RATE)
    return turns


def _cut(path: Path, turns: list[dict], start: int, seconds: int) -> dict:
    inside = [turn for turn in turns if start <= turn["start"] < start + seconds]
    return {
        "id": str(start), "type": "MultiCut", "start": start, "duration": seconds,
        "channel": [0, 1],
        "supervisions": [turn | {"start": turn["start"] - start} for turn in inside],
        "recording": data.recording("call", path, _SECONDS * data.RATE, channels=2),
    }  # fmt: skip


def _epoch(loader: DuplexLoader) -> float:
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def _measure(folder: Path, suffix: str, utterances: list[np.ndarray]) -> dict[str, float]:
    turns = _write_call(path := folder / f"call.{suffix}", utterances)
    data.write_lines(whole := folder / f"whole-{suffix}.jsonl", [_cut(path, turns, 0, _SECONDS)])
    pieces = (_cut(path, turns, start, _WINDOW) for start in range(0, _SECONDS, _WINDOW))
    data.write_lines(short := folder / f"short-{suffix}.jsonl", pieces)
    options = {"user_channel": 0, "agent_channel": 1, "target_sample_rate": data.RATE}
    options |= {"tokenizer": write_tokenizer(folder), "batch_size": 8, "cache_dir": folder}
    with (
        DuplexLoader(whole, window=_WINDOW, device="cpu", **options) as windowed,
        DuplexLoader(short, device="cpu", **options) as plain,
    ):
        ratio = statistics.median(_epoch(windowed) / _epoch(plain) for _ in range(21))
    count = len(windowed.dataset)
    return {
        "per_sample": ratio * len(plain.dataset) / count,
        "per_second": ratio,
        "windows": count,
        "turns": len(turns),
        "turns_left_out": windowed.stats.turns_left_out,
    }


def windows(speech: Path | None = None) -> dict[str, dict[str, float]]:
    """By format. Without a folder of `speech`, the utterances are generated."""
    if speech:
        utterances = [soundfile.read(f, dtype="int16")[0] for f in sorted(speech.glob("*.flac"))]
    else:
        rng = np.random.default_rng(0)
        lengths = rng.integers(2 * data.RATE, 12 * data.RATE, 24)
        utterances = [(data.speech(rng, length) * 32767).astype(np.int16) for length in lengths]
    data.WORK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data.WORK) as name:
        return {form: _measure(Path(name), form.lower(), utterances) for form in ("WAV", "FLAC")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", nargs="?", type=Path, help="a folder of 16 kHz FLAC utterances")
    print(json.dumps(windows(parser.parse_args().speech), indent=1))
