"""Configs as NeMo's and LiDARverse's users have them."""

import json
import shutil
from collections import Counter

import pytest
import sentencepiece
import yaml
from lhotse import CutSet
from omegaconf import OmegaConf

from dali_pipelines import DataError, LidarLoader, VideoTextLoader, from_config, loader_config
from tests.support.compare import epoch
from tests.support.duplex import Numbers, make_cut, placed, recording, speechlike
from tests.support.kinds import KINDS, flat, write_tar
from tests.support.video import LABELS, row, write_manifest, write_video

VIDEO, DUPLEX = KINDS["video"], KINDS["duplex"]


def conversations(loader):
    return [batch["audio_data"] for batch in loader]


def test_a_video_block_as_yaml_dict_or_node_gets_nemos_defaults(tmp_path):
    rows = [row(write_video(tmp_path / "a.mp4"), 1, text="Ab 2")] * 3
    manifest = str(write_manifest(tmp_path / "m.jsonl", rows))
    block = {
        "manifest_filepath": manifest,
        "batch_size": 2,
        "sample_rate": 16000,
        "pin_memory": True,
    }
    whole = {"model": {"labels": LABELS, "train_ds": {**block, "labels": "${model.labels}"}}}
    (tmp_path / "c.yaml").write_text(yaml.dump(whole))
    expected = epoch(
        VideoTextLoader(
            manifest, labels=LABELS, batch_size=2, include_end_frame=True, normalize=False
        )
    )
    node = OmegaConf.create(whole).model.train_ds
    for config in tmp_path / "c.yaml", {**block, "labels": LABELS}, node:
        assert epoch(from_config(config)) == expected
    _, lengths, tokens, _ = next(iter(from_config(node, normalize_transcripts=True, batch_size=1)))
    assert (lengths.tolist(), "".join(LABELS[n] for n in tokens[0])) == ([26], "ab two")


def test_a_video_block_passes_on_the_loaders_own_arguments(tmp_path, bpe):
    write_video(tmp_path / "a.mp4", 5)
    rows = [row(tmp_path / "a.mp4", 0.2, caption=text) for text in ("red up red up", "")]
    block = {"manifest_filepath": rows, "batch_size": 2, "sample_rate": 8000, "pad_id": 7}
    options = {"text_field": "caption", "return_dict": True, "train": False}
    (raw,) = from_config(block, **options)
    assert raw["text"] == ["red up red up", ""] and "tokens" not in raw
    options |= {"tokenizer": bpe, "max_tokens": 3}
    own = sentencepiece.SentencePieceProcessor(model_file=str(bpe)).pad_id()
    for given, pad in ({}, own), ({"pad_id": -100}, -100):
        (batch,) = from_config(block, **options, **given)
        assert batch["tokens"][1].tolist() == [1, 2, pad]


def test_a_tarred_block_with_the_models_tokenizer(tmp_path, bpe):
    data = VIDEO.shards(tmp_path, [2, 2])
    block = {
        "manifest_filepath": "???", "is_tarred": True, "tarred_shard_strategy": "replicate",
        "tarred_audio_filepaths": f"{tmp_path}/shard_OP_0..1_CL_.tar", "shuffle_n": 0,
    }  # fmt: skip
    tokenizer = {"dir": str(bpe.parent), "type": "bpe"}
    config = OmegaConf.create({"model": {"train_ds": block, "tokenizer": tokenizer}})
    with pytest.raises(ValueError, match="manifest_filepath has no value"):
        from_config(config)
    loader = from_config(config, manifest_filepath=data["data"], global_rank=1, world_size=2)
    tokens = [batch[2][0].tolist() for batch in loader]
    assert tokens in ([[1, n, 2] for n in order] for order in ((0, 1, 2, 3), (2, 3, 0, 1)))


@pytest.mark.parametrize(
    ("block", "named"),
    [
        ({"manifest_filepath": "m", "augmentor": {"speed": 1}}, "augmentor"),
        ({"manifest_filepath": "m", "is_concat": True}, "is_concat"),
        ({"cuts_path": "c", "perturb_speed": True}, "perturb_speed"),
        ({"cuts_path": "c", "max_tps": 20}, "max_tps"),
        ({"input_cfg": [{"type": "lhotse", "cuts_path": "c", "slice_length": 5}]}, "slice_length"),
        ({"input_cfg": [{"type": "parquet"}]}, "parquet"),
        ({"batch_size": 2}, "names no data"),
    ],
)
def test_a_key_that_would_change_the_data_is_named(block, named):
    with pytest.raises(ValueError, match=named):
        from_config(block, tokenizer=Numbers())


def test_a_whole_duplex_config(tmp_path):
    turns = [("User", 0, 1, "<|3|> 10 <|5|>"), ("Bot", 1, 0.5, "20")]
    CutSet.from_cuts([make_cut(tmp_path / "a.wav", speechlike(2), turns)]).to_file(
        tmp_path / "c.jsonl"
    )
    block = {"cuts_path": str(tmp_path / "c.jsonl"), "batch_duration": 100, "use_bucketing": True}
    data = {"input_roles": ["User"], "output_roles": ["Bot"], "word_align_position": "right"}
    config = {"model": {"predict_user_text": True}, "data": {**data, "train_ds": block}}
    for form in config, OmegaConf.create(config).data.train_ds:
        (batch,) = conversations(from_config(form, tokenizer=Numbers()))
        assert placed(batch["source_tokens"][0].tolist()) == {0: 1, 5: 10, 13: 2}


def test_input_cfg_with_groups_weights_and_tags(tmp_path):
    def cuts(name, **more):
        return {"type": "lhotse", "cuts_path": str(DUPLEX.write(tmp_path / name, 3)), **more}

    shar = {"type": "lhotse_shar", "shar_path": str(DUPLEX.shards(tmp_path / "s", [4])["data"])}
    members = [
        cuts("a", weight=1, tags={"task": "a"}),
        {**shar, "weight": 2, "tags": {"task": "s"}},
    ]
    group = {"type": "group", "weight": 0.75, "input_cfg": members, "tags": {"system_prompt": "7"}}
    (tmp_path / "i.yaml").write_text(yaml.dump([group, cuts("b", weight=0.25)]))
    loader = from_config(
        {"input_cfg": str(tmp_path / "i.yaml")}, tokenizer=Numbers(), samples_per_epoch=40
    )
    found = Counter((data["task"][0], "prompt_tokens" in data) for data in conversations(loader))
    assert found == {("a", True): 10, ("s", True): 20, ("s2s_duplex", False): 10}


def converted(entry):
    (data,) = conversations(from_config({"input_cfg": [entry]}, tokenizer=Numbers(), device="cpu"))
    return data, *(placed(data[f"{key}_tokens"][0].tolist()) for key in ("source", "target"))


def test_overlap_and_reverse_role(tmp_path):
    cut = make_cut(
        tmp_path / "a.wav", 0 * speechlike(2), [("user", 0, 0.4, "10"), ("agent", 0.8, 0.4, "20")],
        agent_segments=[{"start": 0.8, "end": 1.6, "text": "21"}],
        user_segments=[{"start": 0.08, "end": 1.2, "text": "11"}],
        target_audio=recording(tmp_path / "t.wav", speechlike(2)),
    )  # fmt: skip
    CutSet.from_cuts([cut]).to_file(path := str(tmp_path / "c.jsonl"))
    overlap = {"type": "s2s_duplex_overlap_as_s2s_duplex", "move_agent_text_back_by": 0.16}
    data, user, agent = converted({**overlap, "cuts_path": path})
    assert (user, agent) == ({1: 1, 2: 11, 15: 2}, {8: 1, 9: 21, 20: 2})
    assert data["task"] == [overlap["type"]] and not data["source_audio"].any()
    data, user, agent = converted({"type": "s2s_duplex_reverse_role", "cuts_path": path})
    assert (user, agent) == ({10: 1, 11: 20, 15: 2}, {0: 1, 1: 10, 5: 2})
    assert data["source_audio"][0].numpy() == pytest.approx(speechlike(2), abs=1e-4)


def test_nemo_tarred_to_duplex(tmp_path):
    entry = {
        "type": "nemo_tarred_to_duplex",
        "agent_silence_duration": 0.4,
        "manifest_filepath": str(tmp_path / "m.json"),
        "tarred_audio_filepaths": str(
            write_tar(tmp_path / "a.tar", {"a.wav": DUPLEX.content(tmp_path)})
        ),
    }
    (tmp_path / "m.json").write_text(
        json.dumps({"audio_filepath": "a.wav", "duration": 0.8, "text": "10"})
    )
    data, user, agent = converted(entry)
    assert (user, agent, data["task"]) == ({0: 1, 1: 10, 10: 2}, {10: 1}, ["asr"])
    audio = data["source_audio"][0]
    assert len(audio) == 19200 and audio[12700:12800].any() and not audio[12800:].any()


def test_a_tarred_speech_row_does_not_get_its_namesakes_audio(tmp_path):
    rows = [{"audio_filepath": f"{who}/1.wav", "duration": 0.8, "text": "10"} for who in "ab"]
    shard = write_tar(tmp_path / "a.tar", {"b/1.wav": DUPLEX.content(tmp_path)})
    entry = {
        "type": "nemo_tarred_to_duplex",
        "manifest_filepath": str(write_manifest(tmp_path / "m.json", rows)),
        "tarred_audio_filepaths": str(shard),
    }
    with pytest.raises(DataError, match="a/1.wav is in none of the tar shards"):
        list(from_config({"input_cfg": [entry]}, tokenizer=Numbers()))


def test_validating_on_the_training_block_warns(tmp_path):
    block = {"manifest_filepath": str(VIDEO.write(tmp_path, 2)), "labels": LABELS}
    with pytest.warns(UserWarning, match="no validation_ds"):
        from_config({"model": {"train_ds": block, "validation_ds": None}}, train=False)


def test_the_dict_of_loader_config(tmp_path, monkeypatch):
    shutil.move(KINDS["lidar"].write(tmp_path / "x", 2), tmp_path / "clips")
    monkeypatch.setenv("LIDARVERSE_PAI_VAL_DATA", str(tmp_path / "clips"))
    loader = from_config(loader_config(tokenizer=True, validation=True) | {"frames": "2"})
    assert isinstance(loader, LidarLoader)
    assert flat(KINDS["lidar"].epoch_ids(loader)) == [0, 1]
