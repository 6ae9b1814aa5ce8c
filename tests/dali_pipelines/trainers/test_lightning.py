"""Resuming Lightning's checkpoints. Each rank is a trainer of its own, run one after another."""

import importlib
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from dali_pipelines import Loader
from dali_pipelines.integrations.lightning import for_lightning
from tests.support.kinds import KINDS, flat

pytestmark = pytest.mark.filterwarnings("ignore")
KIND, COUNT, EPOCHS = KINDS["duplex"], 32, 3
SETUPS = {
    "plain": {"limit_val_batches": 0},
    "validated": {"val_check_interval": 0.5},
    "counted in steps": {"limit_val_batches": 0, "max_steps": 1000},
}


@pytest.fixture(scope="module", params=["installed", "2.4.0"])
def pl(request, tmp_path_factory):
    """NeMo pins 2.4.0. It is taken under its other name, which has its own entry point."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "installed":
            package, fabric = importlib.import_module("lightning.pytorch"), "lightning.fabric"
        else:
            patch.syspath_prepend(folder := tmp_path_factory.mktemp("lightning"))
            install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
            wanted = f"pytorch-lightning=={request.param}"
            subprocess.run([sys.executable, "-m", "pip", *install, wanted], check=True)
            importlib.invalidate_caches()
            package, fabric = importlib.import_module("pytorch_lightning"), "lightning_fabric"
            assert package.__version__ == request.param
        # Each trainer would read the entry points of all installed packages again.
        registry = importlib.import_module(f"{fabric}.utilities.registry")
        patch.setattr(registry, "entry_points", cache(registry.entry_points))
        yield package


@cache
def module_of(pl, steps):
    """The class `steps` as a `LightningModule` of this release."""
    return type(steps.__name__, (steps, pl.LightningModule), {})


class Model:
    def __init__(self, data, rank, world):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
        self.open = lambda **options: KIND.open(
            data, global_rank=rank, world_size=world, **{"batch_size": 2, **options}
        )

    def train_dataloader(self):
        return self.open()

    def val_dataloader(self):
        return self.open(train=False, batch_size=COUNT)

    def training_step(self, batch, index):
        self.seen.append((self.current_epoch, index, KIND.ids(batch)))
        return self.weight.square().sum()

    def validation_step(self, batch, index):
        assert KIND.ids(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(pl, data, rank, world, setup, start=None, saver=None):
    return train(pl, module_of(pl, Model)(data, rank, world), setup, start, saver)


def train(pl, model, setup, start=None, saver=None):
    pl.Trainer(
        accelerator="cpu", max_epochs=EPOCHS, logger=False, **SETUPS[setup],
        callbacks=[saver] if saver else [], enable_checkpointing=bool(saver),
        enable_progress_bar=False, enable_model_summary=False, num_sanity_val_steps=0,
    ).fit(model, ckpt_path=start)  # fmt: skip
    return model.seen


def saver_of(pl, folder, every):
    return pl.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=every, auto_insert_metric_name=False
    )


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return KIND.write(tmp_path_factory.mktemp("lightning"), COUNT)


@cache
def first_run(pl, data, setup, every):
    """Both ranks of an unbroken run of 8 steps an epoch, and the folder of its checkpoints.

    Without `every` they are saved after each validation, or else at each epoch's end.
    """
    folder = data.parent / f"{pl.__name__}-{setup}-{every}"
    saver = saver_of(pl, folder, every)
    return [fit(pl, data, 0, 2, setup, saver=saver), fit(pl, data, 1, 2, setup)], folder


@pytest.mark.parametrize("world", [1, 2, 4])
@pytest.mark.parametrize(
    ("setup", "step", "every"),
    [
        *[("plain", step, 2) for step in (2, 8, 12, 14)],
        *[("validated", step, every) for step in (8, 12) for every in (2, None)],
        ("plain", 8, None),
        ("counted in steps", 8, None),
    ],
)
def test_a_checkpoint_resumes_exactly(pl, data, setup, step, every, world):
    before, folder = first_run(pl, data, setup, every)
    after = [fit(pl, data, rank, world, setup, folder / f"{step}.ckpt") for rank in range(world)]

    def in_order(ranks):
        return [(epoch, ids) for epoch, _, ids in flat(zip(*ranks, strict=True))]

    assert in_order(after) == in_order(before)[2 * step :]
    if world == 2:
        assert after == [rank[step:] for rank in before]


def test_a_run_that_resumed_at_an_epochs_end_can_be_resumed_again(pl, data, tmp_path):
    (whole, _), folder = first_run(pl, data, "plain", 2)
    fit(pl, data, 0, 2, "plain", folder / "8.ckpt", saver_of(pl, tmp_path, 2))
    for step in 10, 18:
        assert fit(pl, data, 0, 2, "plain", tmp_path / f"{step}.ckpt") == whole[step:]


class Collection(Model):
    """Trains on a loader of 4 steps beside one of 3."""

    def __init__(self, pl, data, mode, foreign):
        super().__init__(data, 0, 1)
        short = torch.utils.data.DataLoader(range(3)) if foreign else self.open(batch_size=11)
        self.loaders = pl.utilities.CombinedLoader([self.open(batch_size=8), short], mode)

    def train_dataloader(self):
        return self.loaders

    def training_step(self, batch, index):
        ours = [KIND.ids(each) for each in batch if isinstance(each, dict)]
        self.seen.append((self.current_epoch, index, ours))
        return self.weight.square().sum()


def fit_collection(pl, data, mode, start=None, saver=None, foreign=False):
    return train(pl, module_of(pl, Collection)(pl, data, mode, foreign), "plain", start, saver)


@pytest.mark.parametrize("mode", ["max_size_cycle", "min_size", "max_size"])
def test_a_collection_of_loaders_resumes_exactly(pl, data, tmp_path, mode):
    whole = fit_collection(pl, data, mode, saver=saver_of(pl, tmp_path, 1))
    for step in 3, 4, 6, 7:
        assert fit_collection(pl, data, mode, tmp_path / f"{step}.ckpt") == whole[step:]


def test_a_collection_with_a_foreign_loader_says_that_it_cannot(pl, data, tmp_path):
    fit_collection(pl, data, "max_size_cycle", saver=saver_of(pl, tmp_path, 2), foreign=True)
    with pytest.warns(UserWarning, match="cannot resume exactly"):
        fit_collection(pl, data, "max_size_cycle", tmp_path / "2.ckpt", foreign=True)


def test_the_callback_touches_nothing_private_in_a_job_without_our_loaders():
    others = {"a": torch.utils.data.DataLoader(range(4)), "b": [range(3)]}
    for_lightning().on_train_start(SimpleNamespace(train_dataloader=others), None)
    with pytest.raises(AttributeError, match="fit_loop"):
        others["b"].append(Loader([1]))
        for_lightning().on_train_start(SimpleNamespace(train_dataloader=others), None)
