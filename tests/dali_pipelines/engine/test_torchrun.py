"""Real ranks under torchrun: a job of 2 is killed, and one of 3 takes over."""

import json
from pathlib import Path

import pytest

from tests.support.kinds import KINDS, flat
from tests.support.torchrun import torchrun


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """By world size, then by rank, then by case: the ids of each batch."""
    folder, cases = tmp_path_factory.mktemp("torchrun"), {}
    for name, kind in KINDS.items():
        here = folder / name
        one_rank_bad = kind.write(here / "bad", 8, bad=[1, 3, 5, 7])
        cases |= {
            f"{name} uneven": {**kind.shards(here / "uneven", [1, 7, 2, 1, 2]), "batch_size": 2},
            f"{name} one shard": {**kind.shards(here / "one", [2]), "batch_size": 2},
            f"{name} bad": {"data": one_rank_bad, "shuffle": False, "on_error": "skip"},
            f"{name} resume": {"data": kind.write(here / "resume", 41), **kind.budget},
        }
    (folder / "cases.json").write_text(json.dumps(cases, default=str))
    results = {}
    for world in 2, 3:
        done = torchrun(world, Path(__file__).with_name("torchrun_job.py"), folder, 140)
        assert "SIGKILL" in done.stderr if world == 2 else done.returncode == 0, done.stderr
        files = [folder / f"seen{world}-{rank}.json" for rank in range(world)]
        results[world] = [json.loads(file.read_text()) for file in files]
    return results


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("case", "wanted"), [("uneven", range(13)), ("one shard", range(2)), ("bad", range(0, 8, 2))]
)
def test_all_ranks_take_the_same_steps_and_nothing_is_lost(seen, world, name, case, wanted):
    ranks = [rank[f"{name} {case}"] for rank in seen[world]]
    assert len({len(batches) for batches in ranks}) == 1
    assert set(flat(flat(ranks))) == set(wanted)


@pytest.mark.parametrize("name", KINDS)
def test_three_ranks_finish_the_epoch_of_two(seen, name):
    before, after = (flat(flat(rank[f"{name} resume"] for rank in seen[n])) for n in (2, 3))
    assert before and set(before).isdisjoint(after)
    assert set(before + after) == set(range(41)) and len(before + after) < 41 + 3
