"""Lightning, Accelerate and Transformers on two real ranks. ranks_job.py is what they run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.kinds import flat
from tests.support.nemo import nemo_config

# torchrun, with ranks that it forks after the imports. Those take longer than all their work.
TORCHRUN = """
import gc
gc.disable()
import torch.distributed.run, tests.support.huggingface, tests.support.nemo
gc.freeze()
gc.enable()
torch.distributed.run.main()
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "config.json").write_text(json.dumps(nemo_config(folder, 12)))
    launch = "--standalone --local-addr=127.0.0.1 --nproc-per-node=2 --start-method=fork --run-path"
    job = Path(__file__).with_name("ranks_job.py")
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "XDG_CACHE_HOME": str(folder)}
    done = subprocess.run(
        [sys.executable, "-c", TORCHRUN, *launch.split(), job, folder],
        env=os.environ | settings | {"OMP_NUM_THREADS": "1"},
        capture_output=True, text=True, timeout=240,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-6000:]
    results = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    return {job: [result[job] for result in results] for job in results[0]}


@pytest.mark.parametrize("job", ["short_epochs", "random_seed"])
def test_data_with_fewer_batches_than_the_limit_flows_on(ranks, job):
    samples = flat(flat(zip(*(rank["whole"] for rank in ranks[job]), strict=True)))
    passes = [samples[start : start + 12] for start in range(0, len(samples), 12)]
    assert [sorted(each) for each in passes] == [list(range(12))] * 4
    assert len(set(map(tuple, passes))) == 4


@pytest.mark.parametrize(
    ("job", "done"),
    [("short_epochs", 4), ("random_seed", 2), ("accelerate_state", 2), ("hugging_face", 2)],
)
def test_a_resumed_run_sees_the_batches_of_an_unbroken_one(ranks, job, done):
    for rank in ranks[job]:
        assert rank["resumed"] and rank["resumed"] == rank["whole"][done:]


def test_named_sets_of_three_and_two_give_both_ranks_equal_steps(ranks):
    assert [rank["sets"] for rank in ranks["short_epochs"]] == [
        [{"a": [100], "b": [200]}, {"a": [102]}],
        [{"a": [101], "b": [201]}, {"a": [102]}],
    ]


def test_the_data_parallel_rank_comes_from_the_mesh(ranks):
    first, second = ranks["meshes"]
    assert first["1"] == second["1"] == [first["2"][0], second["2"][0]]


@pytest.mark.parametrize("count", [1, 9, 10, 11])
def test_gather_for_metrics_gives_each_sample_once(ranks, count):
    for rank in ranks["gathered"]:
        assert rank[str(count)] == [list(range(count))] * 2


def test_six_batches_at_accumulation_4_synchronise_after_the_fourth_and_the_sixth(ranks):
    assert ranks["accumulation"] == [[4, 6, 4, 6]] * 2


def test_the_usual_schedule_falls_to_zero_over_the_whole_run(ranks):
    for ours, pytorchs in ranks["schedules"]:
        assert ours == pytest.approx([1 - step / 8 for step in range(8)]) == pytorchs


def test_trainer_evaluates_each_sample_once(ranks):
    for rank in ranks["hugging_face"]:
        assert rank["metrics"]["eval_labels"] == rank["metrics"]["predicted"] == list(range(9))
        assert rank["metrics"]["eval_loss"] == pytest.approx(4)
