"""`DataModule` in Lightning, on one rank."""

import json
from functools import cache

import pytest
import torch
from omegaconf import OmegaConf

from dali_pipelines import DataModule, from_config
from tests.support.duplex import Numbers
from tests.support.kinds import flat
from tests.support.nemo import DUPLEX, NemoLike, Spawned, fit, lightning_trainer, nemo_config

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("datamodule")


@cache
def config_of(folder, count):
    return nemo_config(folder / str(count), count)


def endless(config, steps):
    """The batches of one pass after another."""
    loader = from_config(config, tokenizer=Numbers(), device="cpu")
    return flat(DUPLEX.epoch_ids(loader) for _ in range(steps // len(loader) + 1))[:steps]


@cache
def unbroken(folder, count, every):
    saved = folder / f"saved-{count}-{every}"
    return fit(config_of(folder, count), folder=saved, every=every), saved


@pytest.mark.parametrize("count", [5, 8, 14], ids=["shorter", "equal", "longer"])
@pytest.mark.parametrize(("every", "steps"), [(None, [4, 8]), (1, [3, 4, 7])])
def test_data_flows_on_across_short_epochs_and_resumes(folder, count, every, steps):
    config, (whole, saved) = config_of(folder, count), unbroken(folder, count, every)
    assert whole.trained == endless(config, 12)
    assert whole.evaluated[-3:] == [
        {"a": [100], "b": [200]},
        {"a": [101], "b": [201]},
        {"a": [102]},
    ]
    for step in steps:
        assert fit(config, saved / f"{step}.ckpt").trained == whole.trained[step:]


def test_resuming_at_another_world_size_loses_and_repeats_nothing(folder):
    config, (_, saved) = config_of(folder, 8), unbroken(folder, 8, 1)
    shares = [{"global_rank": rank, "world_size": 2} for rank in (0, 1)]
    ranks = [fit(config, saved / "2.ckpt", share, max_steps=5).trained for share in shares]
    assert flat(zip(*ranks, strict=True)) == endless(config, 8)[2:]


def test_without_a_limit_an_epoch_is_one_pass(folder, tmp_path):
    config = config_of(folder, 5)
    options = {"limit_train_batches": None, "val_check_interval": None, "max_epochs": 2}
    assert fit(config, folder=tmp_path, **options).trained == endless(config, 6)
    assert fit(config, tmp_path / "3.ckpt", **options).trained == endless(config, 6)[3:]


def test_test_and_predict(folder):
    module = DataModule(OmegaConf.create(config_of(folder, 5)), tokenizer=Numbers(), batch_size=2)
    lightning_trainer().test(model := NemoLike(), module, verbose=False)
    assert model.evaluated == [{"a": [100, 101], "b": [200, 201]}, {"a": [102]}]
    assert lightning_trainer().predict(model, module) == [[[100, 101], [102]], [[200, 201]]]


def test_a_config_without_validation(folder):
    config = {"data": {"train_ds": config_of(folder, 5)["data"]["train_ds"]}}
    model = fit(config, max_steps=5)
    assert (model.trained, model.evaluated) == (endless(config, 5), [])
    with pytest.raises(ValueError, match="has no test_ds"):
        DataModule(config, tokenizer=Numbers()).test_dataloader()


def test_a_checkpoint_of_another_data_module_warns(folder, tmp_path):
    checkpoint = torch.load(unbroken(folder, 8, None)[1] / "4.ckpt")
    del checkpoint["DataModule"]
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [{"_snapshot": {}}]
    torch.save(checkpoint, tmp_path / "other.ckpt")
    with pytest.warns(UserWarning, match="saved with another data loader"):
        model = fit(config_of(folder, 8), tmp_path / "other.ckpt", max_steps=6)
    assert model.trained == endless(config_of(folder, 8), 2)


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [({"model": {}}, {}, "none of"), ({"train_ds": {}}, {"dataset": object()}, "remove it")],
)
def test_what_it_cannot_take(config, overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        DataModule(config, **overrides)


def test_ddp_spawn(folder, tmp_path, quick_start):
    model, config = Spawned(), config_of(folder, 14)
    model.folder = tmp_path
    module = DataModule(config, tokenizer=Numbers(), map=lambda sample, rng: sample)
    lightning_trainer(strategy="ddp_spawn", devices=2, max_steps=3).fit(model, module)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert flat(zip(*ranks, strict=True)) == endless(config, 6)
