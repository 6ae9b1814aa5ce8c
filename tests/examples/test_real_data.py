"""Each example trains on real recordings, through the DALI graphs that CUDA uses.

That is on the GPU if there is one, and else on DALI's CPU backend.
"""

import json
import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import soundfile
import torch
from lhotse import CutSet

from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.pipeline import Pipeline
from python_ops.synthetic.lidar import clip_arrays
from tests.support.duplex import make_cut

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def train(monkeypatch, capsys):
    """Runs an example's `train` with worker processes, and checks that its loss falls."""
    runs, batches, run, initialize = [], [], Pipeline.run, BaseLoader.__init__

    def as_on_a_gpu(loader, kind, options, plan):
        initialize(loader, kind, replace(options, worker_type="process"), plan)
        loader._rehearse = True
        batches.append(6 * len(loader))

    monkeypatch.setattr(BaseLoader, "__init__", as_on_a_gpu)
    monkeypatch.setattr(Pipeline, "run", lambda *args: runs.append(1) or run(*args))

    def example(name, *arguments):
        torch.manual_seed(0)
        runpy.run_path(str(EXAMPLES / f"{name}.py"))["train"](*arguments)
        first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
        with capsys.disabled():
            print(f"\n{name}: loss {first} to {last} in {batches[0]} batches")
        assert last < 0.7 * first and len(runs) >= batches[0]

    return example


def tokenizer_for(texts, folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=folder / "bpe", model_type="bpe", pad_id=3,
        vocab_size=80, hard_vocab_limit=False, minloglevel=2,
    )  # fmt: skip
    return folder / "bpe.model"


def test_grid(train, real_data, tmp_path):
    manifest = real_data / "grid" / "manifest.jsonl"
    texts = [json.loads(line)["text"] for line in manifest.read_text().splitlines()]
    train("video_words", manifest, tokenizer_for(texts, tmp_path))


def test_grid_with_its_sound(train, real_data):
    train("audio_visual", real_data / "grid" / "manifest.jsonl")


def test_librispeech_conversations(train, real_data, tmp_path):
    folder, cuts = real_data / "librispeech", []
    lines = (folder / "237-134500.trans.txt").read_text().splitlines()
    said, paths = dict(line.split(" ", 1) for line in lines), sorted(folder.glob("*.flac"))
    for number, pair in enumerate(zip(paths[::2], paths[1::2], strict=True)):
        user, agent = (soundfile.read(path)[0] for path in pair)
        turns = [
            ("user", 0, len(user) / 16000, said[pair[0].stem]),
            ("agent", len(user) / 16000, len(agent) / 16000, said[pair[1].stem]),
        ]
        cuts.append(make_cut(tmp_path / f"{number}.flac", np.append(user, 0 * agent), turns))
    CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl")
    train("duplex_channels", tmp_path / "cuts.jsonl", tokenizer_for(said.values(), tmp_path))


def test_ouster_sweeps(train, real_data, tmp_path):
    millimetres = np.load(real_data / "lidar" / "os1_128_three_sweeps.npz")["range_mm"]
    for number in range(4):  # The same sweeps, facing four ways.
        turned = np.roll(millimetres, 256 * number, axis=2)
        real = {"range_m": (turned / 1000).astype("f4"), "valid_mask": turned > 0}
        np.savez_compressed(tmp_path / f"{number}.npz", **(clip_arrays(number, 3) | real))
    train("lidar_tokenizer", tmp_path)
