"""The keys of NeMo's Lhotse blocks that decide the mix, the batches and the seed."""

import copy
import json
import pickle
from collections import Counter

import numpy as np
import pytest
import yaml
from lhotse import CutSet
from omegaconf import OmegaConf

from dali_pipelines import DataError, DuplexLoader, Source, from_config, loader_config
from tests.support.duplex import Numbers, make_cut, speechlike
from tests.support.kinds import KINDS, flat, through_json, write_tar
from tests.support.users import seconds
from tests.support.video import write_manifest

DUPLEX = KINDS["duplex"]
ids = DUPLEX.epoch_ids


def opened(config, **overrides):
    usual = {"tokenizer": Numbers(), "device": "cpu", "worker_type": "thread"}
    return from_config(config, **usual | overrides)


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    """Sources of 24, 2 and 4 cuts, numbered from 0, 100 and 200."""
    folder = tmp_path_factory.mktemp("sources")
    return [
        {"type": "lhotse", "cuts_path": str(DUPLEX.write(folder / str(n), size, first=100 * n))}
        for n, size in enumerate((24, 2, 4))
    ]


def by_source(loader):
    counts = Counter(number // 100 for number in flat(ids(loader)))
    return [counts[source] for source in sorted(counts)]


def test_entries_without_weights_are_mixed_equally_in_training_alone(entries):
    block = {"input_cfg": entries[:2], "batch_size": 26}
    assert by_source(opened(block, samples_per_epoch=260)) == [130, 130]
    assert by_source(opened(block, train=False)) == [24, 2]
    assert by_source(opened(block | {"force_finite": True})) == [24, 2]
    group = {"type": "group", "input_cfg": entries[1:]}
    nested = block | {"input_cfg": [entries[0], group]}
    assert by_source(opened(nested, samples_per_epoch=40)) == [20, 10, 10]


@pytest.mark.parametrize(
    ("temperature", "expected"), [(1, [54, 6]), ("0.5", [45, 15]), (0, [30, 30]), ([0.5], [45, 15])]
)
def test_reweight_temperature(entries, temperature, expected):
    weighted = [entries[0] | {"weight": "900"}, entries[1] | {"weight": 100}]
    block = {"input_cfg": weighted, "reweight_temperature": temperature, "batch_size": 60}
    assert by_source(opened(block, samples_per_epoch=60)) == expected


def test_a_state_of_the_mix_by_size_carries_on_and_warns(entries):
    sources = [Source(entry["cuts_path"]) for entry in entries[:2]]
    old = DuplexLoader(sources, tokenizer=Numbers(), device="cpu", batch_size=4)
    next(batches := iter(old))
    state = through_json(old.state_dict())
    expected = [ids(batches), ids(old)]
    for _ in range(2):  # A state that is saved after that keeps the old mix too.
        new = opened({"input_cfg": entries[:2], "batch_size": 4})
        with pytest.warns(UserWarning, match="keeps its old mix"):
            new.load_state_dict(state)
        state = new.state_dict()
        assert [ids(new), ids(new)] == expected


def test_a_refused_state_leaves_the_mix_alone(entries):
    sources = [Source(entry["cuts_path"]) for entry in entries[:2]]
    other = DuplexLoader(sources, tokenizer=Numbers(), device="cpu", batch_size=5)
    loader = opened({"input_cfg": entries[:2], "batch_size": 4})
    with pytest.raises(ValueError, match="batch_size was 5"):
        loader.load_state_dict(other.state_dict())
    assert by_source(loader) == [13, 13]


def test_an_entry_of_datasets_inherits_its_block_and_its_section(tmp_path):
    turns = [("User", 0, 0.4, "10"), ("Bot", 0.4, 0.4, "20")]
    cuts = [make_cut(tmp_path / f"{n}.wav", speechlike(1), turns) for n in range(5)]
    CutSet.from_cuts(cuts).to_file(path := str(tmp_path / "c.jsonl"))
    sets = {"a": {"cuts_path": path}, "b": {"cuts_path": path, "batch_size": 3}}
    data = {
        "frame_length": 0.1, "input_roles": ["User"], "output_roles": ["Bot"],
        "validation_ds": {"datasets": sets, "batch_size": 2, "sample_rate": 8000},
    }  # fmt: skip
    config = OmegaConf.create({"data": data})
    for name, expected in ("a", ["01", "23", "4"]), ("b", ["012", "34"]):
        loader = opened(config.data.validation_ds.datasets[name])
        batches = [batch["audio_data"] for batch in loader]
        assert ["".join(id[0] for id in batch["sample_id"]) for batch in batches] == expected
        assert batches[0]["source_audio"].shape[1] == 8000
        assert batches[0]["target_tokens"].shape[1] == 10
    node = config.data.validation_ds.datasets.a
    assert [len(list(opened(node, global_rank=rank, world_size=2))) for rank in (0, 1)] == [2, 2]
    with pytest.raises(ValueError, match=r"datasets \['a', 'b'\].*DataModule"):
        opened(config, train=False)


def test_bucket_batch_size(entries):
    buckets = {"bucket_duration_bins": [0.5, "0.9"], "bucket_batch_size": [5, 2]}
    batches = ids(opened({"cuts_path": entries[0]["cuts_path"], "batch_size": 7, **buckets}))
    assert sorted(flat(batches)) == [n for n in range(24) if seconds(n) < 0.9]
    found = Counter((frozenset(seconds(n) < 0.5 for n in batch), len(batch)) for batch in batches)
    assert found == {(frozenset([True]), 5): 2, (frozenset([False]), 2): 5}


def test_quadratic_duration(entries):
    block = {"cuts_path": entries[0]["cuts_path"], "batch_duration": 4, "shuffle": False}
    batches = ids(opened(block | {"quadratic_duration": 1}))
    costs = [len(batch) * max(seconds(n) + seconds(n) ** 2 for n in batch) for batch in batches]
    assert max(costs) == pytest.approx(4) and sorted(flat(batches)) == list(range(24))
    assert len(batches) > len(opened(block))
    with pytest.raises(ValueError, match="quadratic_duration was None"):
        opened(block | {"quadratic_duration": 1}).load_state_dict(opened(block).state_dict())


def test_shar_path_by_field(tmp_path):
    folder = DUPLEX.shards(tmp_path, [2, 3, 1])["data"]
    fields = {
        "cuts": f"{folder}/cuts._OP_000001..000002_CL_.jsonl",
        "recording": [f"{folder}/recording.00000{n}.tar" for n in (1, 2)],
    }
    assert flat(ids(opened({"shar_path": fields, "shuffle": False}))) == [2, 3, 4, 5]
    with pytest.raises(ValueError, match="as many files for every field"):
        opened({"shar_path": fields | {"recording": fields["recording"][:1]}})


@pytest.mark.parametrize("seed", ["trng", "randomized"])
def test_a_random_seed_differs_from_run_to_run_and_resumes(entries, seed):
    block = {"cuts_path": entries[0]["cuts_path"], "batch_size": 6, "seed": seed}
    first, second = opened(block), opened(block)
    untouched = through_json(first.state_dict())
    head = DUPLEX.ids(next(batches := iter(first)))
    state, twin = through_json(first.state_dict()), copy.deepcopy(first)
    expected = [ids(batches), ids(first)]
    assert ids(second) != [head, *expected[0]]
    second.load_state_dict(state)
    assert [ids(second), ids(second)] == expected == [ids(twin), ids(twin)]
    second.load_state_dict(untouched)
    assert ids(second) == [head, *expected[0]]


def test_ranks_without_a_process_group_still_agree_on_a_random_seed(entries):
    block = {"cuts_path": entries[0]["cuts_path"], "batch_size": 6, "seed": "trng"}
    with pytest.warns(UserWarning, match="using seed 0"):
        ranks = [ids(opened(block, global_rank=rank, world_size=2)) for rank in (0, 1)]
    assert sorted(flat(flat(ranks))) == list(range(24))


def test_a_channel_selector_that_names_a_custom_field(tmp_path):
    stereo = np.stack([speechlike(1), speechlike(1, seed=1)], axis=1)
    cuts = [make_cut(tmp_path / f"{n}.wav", stereo, mic=n) for n in (0, 1)]
    CutSet.from_cuts([*cuts, make_cut(tmp_path / "2.wav", stereo)]).to_file(tmp_path / "c.jsonl")
    block = {"cuts_path": str(tmp_path / "c.jsonl"), "channel_selector": "mic"}
    batches = iter(opened(block, train=False))
    for column in stereo.T:
        assert next(batches)["audio_data"]["source_audio"][0] == pytest.approx(column, abs=1e-4)
    with pytest.raises(DataError, match="its custom mic is None"):
        next(batches)


def test_text_field_and_a_tar_with_more_files_than_its_manifest(tmp_path):
    members = dict.fromkeys(["unlisted.wav", "a.wav"], DUPLEX.content(tmp_path))
    row = {"audio_filepath": "a.wav", "duration": 0.8, "text": "10", "answer": "11"}
    entry = {
        "type": "nemo_tarred_to_duplex",
        "manifest_filepath": str(write_manifest(tmp_path / "m.json", [row])),
        "tarred_audio_filepaths": str(write_tar(tmp_path / "a.tar", members)),
    }
    block = {"input_cfg": [entry], "text_field": "answer", "skip_missing_manifest_entries": True}
    (batch,) = opened(block)
    assert batch["audio_data"]["source_tokens"][0, :2].tolist() == [1, 11]


def test_numbers_in_quotes(entries):
    block = {"cuts_path": entries[0]["cuts_path"], "batch_size": 4, "seed": 3, "max_duration": 0.7}
    block |= {"shuffle": True, "sample_rate": 8000, "max_tps": float("inf")}
    assert ids(opened({key: str(value) for key, value in block.items()})) == ids(opened(block))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bucket_batch_size": [1], "bucket_duration_bins": [[1, 9]]}, "pairs with tokens"),
        ({"bucket_batch_size": [1], "bucket_duration_bins": [1, 2]}, "a list of 2"),
        ({"bucket_batch_size": [1, 1], "bucket_duration_bins": [2, 1]}, "rising order"),
        ({"reweight_temperature": [1, 1]}, "a list of 1"),
        ({"seed": "lucky"}, "seed"),
        ({"batch_size": "four"}, "batch_size"),
    ],
)
def test_values_that_make_no_sense_are_named(entries, keys, message):
    with pytest.raises((ValueError, TypeError), match=message):
        opened({"input_cfg": entries, **keys})


@pytest.mark.parametrize(
    ("data", "model", "message"),
    [
        ({"audio_prompt_duration": 3.0}, {}, "audio_prompt_duration.*EAR-TTS"),
        ({"add_audio_prompt": False}, {}, "add_audio_prompt.*EAR-TTS"),
        ({}, {"tts_config": {"latent_size": 512}}, "tts_config.*EAR-TTS"),
        ({}, {"audio_locator_tag": "<|audio|>"}, "audio_locator_tag.*SALM"),
    ],
)
def test_a_config_for_another_of_nemos_data_sets_is_refused(entries, data, model, message):
    block = {"cuts_path": entries[0]["cuts_path"]}
    config = OmegaConf.create({"data": data | {"train_ds": block}, "model": model})
    for given in config, config.data.train_ds:
        with pytest.raises(ValueError, match=message):
            opened(given)
    if data:
        with pytest.raises(ValueError, match=message):
            opened(block | data)
        with pytest.raises(ValueError, match=message):
            DuplexLoader(block["cuts_path"], tokenizer=Numbers(), cfg=data)


def test_loader_config_is_a_dict_with_attributes(monkeypatch):
    monkeypatch.setenv("LIDARVERSE_PAI_TRAIN_DATA", "clips")
    config = loader_config()
    assert config.root == "clips"
    config.root, config["frames"] = "other", 5
    plain = {
        "_target_": "dali_pipelines.build_loader", "root": "other", "frames": 5,
        "tokenizer": False, "validation": False, "num_workers": 2, "batch_size": 1,
    }  # fmt: skip
    assert isinstance(config, dict) and config == plain and plain == config and config.frames == 5
    holder = OmegaConf.create({"old": None})
    holder.old = config
    copies = [
        {**config}, dict(config), config.copy(), config | {}, {} | config, copy.deepcopy(config),
        pickle.loads(pickle.dumps(config)), json.loads(json.dumps(config)),
        yaml.safe_load(yaml.safe_dump(config)), OmegaConf.to_container(holder)["old"],
        OmegaConf.to_container(OmegaConf.create({"new": config}))["new"],
    ]  # fmt: skip
    assert copies == [plain] * len(copies)
    assert config.pop("_target_") and "_target_" not in json.loads(json.dumps(config))
