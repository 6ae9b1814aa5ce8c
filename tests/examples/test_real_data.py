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
from tests.support.video import row, straight_frames, write_manifest, write_video

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def train(monkeypatch, capsys):
    """Runs an example's `train` with worker processes, and checks that its loss falls.

    Returns the statistics of its last epoch.
    """
    runs, loaders, run, initialize = [], [], Pipeline.run, BaseLoader.__init__

    def as_on_a_gpu(loader, kind, options, plan):
        initialize(loader, kind, replace(options, worker_type="process"), plan)
        loader._rehearse = True
        loaders.append(loader)

    monkeypatch.setattr(BaseLoader, "__init__", as_on_a_gpu)
    monkeypatch.setattr(Pipeline, "run", lambda *args: runs.append(1) or run(*args))

    def example(name, *arguments):
        torch.manual_seed(0)
        runpy.run_path(str(EXAMPLES / f"{name}.py"))["train"](*arguments)
        first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
        batches = 6 * len(loaders[0])
        with capsys.disabled():
            print(f"\n{name}: loss {first} to {last} in {batches} batches")
        assert last < 0.7 * first and len(runs) >= batches
        assert not loaders[0].stats.fallback_batches
        return loaders[0].stats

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


@pytest.mark.filterwarnings("error:.*which is slower")
def test_hd_through_the_reader(train, real_data, tmp_path):
    """Four moments of a NASA film, enlarged to 720p. DALI's CPU backend cannot decode H.264."""
    frames, rows = straight_frames(real_data / "video" / "nasa_13013.mp4"), []
    coding = {"codec": "libx264" if torch.cuda.is_available() else "libvpx-vp9"}
    for number, text in enumerate(["first scene", "second view", "third shot", "last take"]):
        images = [frame.repeat(4, 0).repeat(4, 1) for frame in frames[80 * number :][:8]]
        path = write_video(tmp_path / f"{number}.mp4", images=images, colorspace="ITU709", **coding)
        rows.append(row(path, 0.32, text=text))
    tokenizer = tokenizer_for([each["text"] for each in rows], tmp_path)
    stats = train("video_words", write_manifest(tmp_path / "hd.jsonl", rows), tokenizer)
    assert (stats.decoded_by, stats.fallback_reasons) == ({"dali_reader": 4}, {})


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
