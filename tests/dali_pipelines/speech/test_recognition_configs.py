"""NeMo's blocks for speech recognition, in `from_config`, `DataModule` and the commands."""

import base64
import io
import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import soundfile
import yaml
from lhotse import CutSet
from omegaconf import OmegaConf

from dali_pipelines import DataModule, DuplexLoader, SpeechLoader, from_config
from tests.support.cli import command
from tests.support.duplex import BOS, EOS, Numbers, make_cut, speechlike
from tests.support.kinds import write_tar
from tests.support.speech import utterance
from tests.support.video import write_manifest

PREPROCESSOR = {"_target_": "nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Eight rows that say 10 to 17, the same in a tar, and two cuts that say 20 and 21."""
    folder = tmp_path_factory.mktemp("speech")
    rows = [
        utterance(
            folder / f"{n}.wav", speechlike(0.5 + n / 8), text=f"{10 + n}", answer=f"{30 + n}"
        )
        for n in range(8)
    ]
    tar = write_tar(
        folder / "a.tar", {f"_{n}.wav": (folder / f"{n}.wav").read_bytes() for n in range(8)}
    )
    tarred = [row | {"audio_filepath": f"_{n}.wav", "shard_id": 0} for n, row in enumerate(rows)]
    cuts = [
        make_cut(folder / f"c{n}.wav", speechlike(1), [("237", 0, 1, f"{20 + n}")]) for n in (0, 1)
    ]
    CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl.gz")
    paths = {"rows": write_manifest(folder / "m.json", rows), "cuts": folder / "cuts.jsonl.gz"}
    paths |= {"tarred": write_manifest(folder / "t.json", tarred), "tar": tar}
    return {name: str(path) for name, path in paths.items()}


def opened(config, **overrides):
    return from_config(config, **{"tokenizer": Numbers(), "device": "cpu"} | overrides)


def said(loader):
    return [
        row[:n] for _, _, ids, lens in loader for row, n in zip(ids.tolist(), lens, strict=True)
    ]


def recipe(data, bpe, folder, **more):
    """With the keys of NeMo's FastConformer recipe."""
    shutil.copy(bpe, folder / "tokenizer.model")
    common = {"manifest_filepath": data["rows"], "sample_rate": "${model.sample_rate}"}
    common |= {"batch_size": 4, "num_workers": 1, "pin_memory": True}
    train = common | {"shuffle": True, "max_duration": 1.2, "min_duration": 0.1, "is_tarred": False}
    train |= {"tarred_audio_filepaths": None, "shuffle_n": 2048, "trim_silence": False}
    train |= {"bucketing_strategy": "fully_randomized", "bucketing_batch_size": None}
    model = {"sample_rate": 8000, "train_ds": train | more, "preprocessor": PREPROCESSOR}
    model["validation_ds"] = common | {"shuffle": False, "use_start_end_token": False}
    return OmegaConf.create({"model": model | {"tokenizer": {"dir": str(folder), "type": "bpe"}}})


@pytest.mark.parametrize("more", [{}, {"use_lhotse": True, "use_bucketing": True}])
def test_a_whole_recipe(data, bpe, tmp_path, more):
    config = recipe(data, bpe, tmp_path, **more)
    loader = from_config(config, device="cpu")
    assert isinstance(loader, SpeechLoader)
    assert sorted(int(n) for batch in loader for n in batch[1]) == list(range(4000, 9001, 1000))
    module = DataModule(config, Numbers(), device="cpu")
    ends = ([], []) if more else ([BOS], [EOS])
    assert sorted(said(module.train_dataloader())) == [
        [*ends[0], n, *ends[1]] for n in range(10, 16)
    ]
    assert said(module.val_dataloader()) == [[n] for n in range(10, 18)]


def test_tarred_blocks_and_characters(data):
    block = {"manifest_filepath": data["tarred"], "tarred_audio_filepaths": data["tar"]}
    listed = {"manifest_filepath": [[data["tarred"]]], "tarred_audio_filepaths": [[data["tar"]]]}
    for given in block, listed, block | {"use_lhotse": True}, listed | {"use_lhotse": True}:
        loader = from_config(given | {"is_tarred": True, "labels": list("01234567")}, device="cpu")
        assert sorted(said(loader)) == [[1, n] for n in range(8)]


def test_input_cfg_mixes_rows_and_cuts_by_weight(data):
    entries = [
        {"type": "nemo", "manifest_filepath": data["rows"], "weight": 1, "text_field": "answer"},
        {
            "type": "nemo_tarred",
            "manifest_filepath": data["tarred"],
            "tarred_audio_filepaths": data["tar"],
            "weight": 1,
        },
        {"type": "lhotse", "cuts_path": data["cuts"], "weight": 2},
    ]
    block = {"input_cfg": entries, "batch_duration": 4, "quadratic_duration": 30}
    loader = opened(block | {"perturb_speed": True, "seed": "trng"}, samples_per_epoch=80)
    assert Counter(ids[0] // 10 for ids in said(loader)) == {3: 20, 1: 20, 2: 40}
    assert loader.stats.augmented["speed"] and all(b[0].numel() <= 64000 for b in loader)
    assert len(said(opened(block, train=False))) == 18


def test_buckets_have_their_own_sizes(data):
    block = {"manifest_filepath": data["rows"], "use_lhotse": True}
    loader = opened(block | {"bucket_duration_bins": [0.9, 2], "bucket_batch_size": [4, 2]})
    assert sorted(len(batch[0]) for batch in loader) == [2, 2, 4]


def test_cuts_go_to_the_loader_that_the_model_the_keys_or_the_speakers_ask_for(data, tmp_path):
    CutSet.from_cuts([make_cut(tmp_path / "a.wav", speechlike(1))]).to_file(tmp_path / "talk.jsonl")
    alone, talk = {"cuts_path": data["cuts"]}, {"cuts_path": str(tmp_path / "talk.jsonl")}
    assert sorted(said(opened(alone))) == [[20], [21]]
    assert isinstance(opened(talk), DuplexLoader)
    assert said(opened({"model": {"train_ds": talk, "preprocessor": PREPROCESSOR}})) == [[10, 20]]
    assert isinstance(opened(talk, return_dict=True), SpeechLoader)
    with pytest.raises(ValueError, match="matches no speaker.*SpeechLoader"):
        opened({"data": {"train_ds": alone, "frame_length": 0.08}})
    entries = [{"type": "nemo", "manifest_filepath": data["rows"]}]
    with pytest.raises(ValueError, match="nemo_tarred_to_duplex"):
        opened({"data": {"train_ds": {"input_cfg": entries}, "frame_length": 0.08}})


@pytest.mark.parametrize(
    "more",
    [{"trim_silence": True}, {"augmentor": {"gain": {}}}, {"use_lhotse": True, "noise_path": "n"},
     {"use_lhotse": True, "prompt_format": "canary"}],
)  # fmt: skip
def test_a_key_that_would_change_the_data_is_refused(data, more):
    with pytest.raises(ValueError, match=f"{list(more)[-1]}.*not supported"):
        opened({"manifest_filepath": data["rows"]} | more)


def test_check_and_bench_recognise_speech(data, bpe, tmp_path):
    (config := tmp_path / "asr.yaml").write_text(OmegaConf.to_yaml(recipe(data, bpe, tmp_path)))
    (lhotse := tmp_path / "cuts.yaml").write_text(yaml.dump({"cuts_path": data["cuts"]}))
    rows = list(map(json.loads, open(data["rows"])))  # noqa: SIM115
    (table := tmp_path / "a.tsv").write_text(
        "path\tsentence\n" + f"{rows[0]['audio_filepath']}\ta b"
    )
    cases = [
        (data["rows"], 8),
        (data["cuts"], 2),
        (data["tar"], 8),
        (table, 1),
        (config, 6),
        (lhotse, 2),
    ]
    for path, count in cases:
        report = command("check", path, "--json")
        assert (report["kind"], report["samples"], report["problems"]) == ("speech", count, [])
    assert "'sentence'" in command("check", table, "--json")["warnings"][0]
    assert command("check", data["tarred"], "--tars", data["tar"], "--json")["sample_rates"] == {
        "16000": 8
    }
    assert command("check", data["rows"], "--set", "labels=[a]", "--json")["unknown_characters"]
    timed = command(
        "bench", config, "--seconds", 0.05, "--set", "features={sample_rate: 8000}", "--json"
    )
    assert timed["kind"] == "speech" and timed["runs"][0]["samples_per_second"] > 0

    damaged = write_manifest(tmp_path / "bad.json", [rows[0] | {"duration": 9}, rows[1]])
    assert "line 1" in command("check", damaged, "--write-clean", tmp_path / "ok.json", status=1)
    assert json.loads((tmp_path / "ok.json").read_text()) == rows[1]


def test_preview_plays_the_audio_and_shows_features_and_text_as_text(tmp_path):
    audio = speechlike(1)
    rows = write_manifest(tmp_path / "m.json", [utterance(tmp_path / "a.wav", audio, text="<b>hi")])
    command("preview", rows, "-o", tmp_path / "p.html", "--set", "features=nemo")
    page = (tmp_path / "p.html").read_text()
    (played,) = re.findall(r'audio/wav;base64,([^"]*)', page)
    np.testing.assert_allclose(
        soundfile.read(io.BytesIO(base64.b64decode(played)))[0], audio, atol=1e-4
    )
    assert "&lt;b&gt;hi" in page and "<b>hi" not in page and "80 mels, 100 frames" in page
