"""Whatever a DALI graph does, the epoch is whole and right, and there is one warning."""

import os
import warnings

import numpy as np
import pytest
import torch

from dali_pipelines import Loader
from dali_pipelines.engine.graph_steps import Move, Pad
from dali_pipelines.engine.pipeline import Pipeline
from tests.support.compare import epoch
from tests.support.faults import FAULTS, full, inject


def rehearsed(loader):
    """Two epochs, the stats of the first, and the warnings."""
    loader._rehearse = True
    with loader, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        first, stats = epoch(loader), loader.stats
        return first + epoch(loader), stats, [str(each.message) for each in warned]


def on_the_cpu(loader):
    with loader:
        return epoch(loader) + epoch(loader)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_graph_that_goes_wrong_at_once(kind, eleven, fault, monkeypatch):
    inject(monkeypatch, FAULTS[fault])
    batches, stats, warned = rehearsed(kind.open(eleven, batch_size=4))
    assert batches == on_the_cpu(kind.open(eleven, batch_size=4))
    assert (stats.samples, stats.batches, stats.fallback_batches) == (11, 3, 3)
    cause = {"raises": "an illegal memory access", "is full": "Can't allocate"}
    assert len(warned) == 1 and cause.get(fault, "differs from the CPU's") in warned[0]


def test_a_graph_that_raises_later(kind, eleven, monkeypatch):
    inject(monkeypatch, FAULTS["raises"], runs=[1])
    batches, stats, warned = rehearsed(kind.open(eleven, batch_size=4))
    assert batches == on_the_cpu(kind.open(eleven, batch_size=4))
    assert (stats.fallback_batches, len(warned)) == (2, 1)


def test_a_full_gpu_gets_torchs_cache_and_one_more_try(kind, eleven, monkeypatch):
    events = inject(monkeypatch, full, runs=[1])
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("emptied"))
    batches, stats, warned = rehearsed(kind.open(eleven, batch_size=4))
    assert batches == on_the_cpu(kind.open(eleven, batch_size=4))
    assert events[:4] == ["ran", "fault", "emptied", "ran"]
    assert (stats.fallback_batches, warned) == (0, [])


def test_a_graph_that_is_first_needed_later_is_checked_too(monkeypatch):
    """Only a large field is padded by DALI."""
    monkeypatch.setattr(Pad, "__call__", lambda *args, pad=Pad.__call__: pad(*args) * np.int8(0))
    rows = [{"x": np.ones(size, "u1")} for size in (3, 5, 2**17, 2**16, 4, 4)]
    options = {"batch_size": 2, "train": False, "device": "cpu", "pad": {"x": 0}}
    batches, stats, warned = rehearsed(Loader(rows, **options))
    assert batches == on_the_cpu(Loader(rows, **options))
    assert (stats.fallback_batches, len(warned)) == (2, 1) and "'x' differs" in warned[0]


def test_nan_and_every_dtype_pass_the_check():
    row = {"nan": np.float32([np.nan, -0.0]), "wide": np.uint64([2**63]), "none": np.zeros((0, 2))}
    row |= {"half": torch.ones(2, dtype=torch.bfloat16), "flag": True, "z": 1j}
    with Loader([row] * 2, batch_size=2, device="cpu") as loader:
        loader._rehearse = True
        (batch,) = loader
    assert batch["nan"][:, 0].isnan().all() and not loader.stats.fallback_batches


def test_closing_frees_a_pipeline_whose_error_is_still_held():
    """The need for DALI's private `_shutdown`."""

    def threads():
        return set(os.listdir("/proc/self/task"))

    before = threads()
    pipeline = Pipeline([Move("x", Pad.of(8))], torch.device("cpu"), 1, 1)
    its_own = threads() - before
    with pytest.raises(RuntimeError) as raised:
        pipeline.run({"x": [np.zeros(3, "u1")]})  # 3 bytes are no word of 8.
    pipeline.close()
    del pipeline
    assert raised.value.__traceback__ and its_own and not its_own & threads()
