"""Guarantees 1 to 3 on every loader: determinism, epochs and ranks. And weighted mixing."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from dali_pipelines import Source
from tests.support.compare import epoch, fingerprint
from tests.support.kinds import flat


def test_workers_and_global_random_state_change_nothing(kind, eleven):
    runs = []
    for seed, options in enumerate(
        [{"num_workers": 0, "prefetch": 1}, {"num_workers": 5}, {"worker_type": "process"}]
    ):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        with kind.open(eleven, **kind.budget, **options) as loader:
            runs.append([epoch(loader), epoch(loader)])
    assert runs[0] == runs[1] == runs[2]
    assert runs[0][0] != runs[0][1]
    assert epoch(kind.open(eleven, seed=1, **kind.budget)) != runs[0][0]


def test_validation_is_the_same_every_epoch_and_in_file_order(worked, eleven):
    loader = worked.open(eleven, train=False, batch_size=4)
    assert epoch(loader) == epoch(loader)
    assert worked.epoch_ids(loader) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
    assert (len(loader), len(loader.dataset)) == (3, 11)
    assert (loader.stats.samples, loader.stats.batches) == (11, 3)


def test_a_sample_drawn_twice_is_augmented_twice(kind, tmp_path):
    loader = kind.open(kind.write(tmp_path, 1), samples_per_epoch=12)
    assert len({str(batch) for batch in epoch(loader)}) > 1


def test_augmentation_ignores_neighbours_and_padding(kind, eleven):
    def samples(batch_size):
        for batch in kind.open(eleven, batch_size=batch_size):
            fields = kind.data(batch)
            data = fields.get(kind.main), fields.get(f"{kind.main}_lens")
            if str(kind) == "lidar":
                data = fields["video"], [1] * batch_size
            yield from (fingerprint(row[:length]) for row, length in zip(*data, strict=False))

    assert list(samples(1)) == list(samples(4))


def test_each_for_is_the_next_epoch(worked, eleven):
    reference = worked.open(eleven, batch_size=4)
    epochs = [worked.epoch_ids(reference) for _ in range(4)]
    loader = worked.open(eleven, batch_size=4)
    iter(loader)
    assert worked.ids(next(iter(loader))) == epochs[0][0]
    assert worked.epoch_ids(loader) == epochs[1]
    loader.sampler.set_epoch(3)
    assert worked.epoch_ids(loader) == epochs[3]
    loader.set_epoch(0)
    loader.close()
    assert worked.epoch_ids(loader) == epochs[0]


@pytest.mark.parametrize(("sizes", "world"), [([9], 4), ([1, 3, 2, 1, 4], 2), ([3], 4)])
def test_ranks_share_shards_evenly_and_lose_nothing(kind, tmp_path, sizes, world):
    data, total = kind.shards(tmp_path, sizes), sum(sizes)
    for even in True, False:
        options = {**data, "batch_size": 2, "world_size": world, "even_steps": even}
        loaders = [kind.open(global_rank=rank, **options) for rank in range(world)]
        ranks = [kind.epoch_ids(loader) for loader in loaders]
        steps, seen = [len(batches) for batches in ranks], flat(flat(ranks))
        assert steps == [len(loader) for loader in loaders]
        assert max(steps) - min(steps) <= (not even)
        assert set(seen) == set(range(total))
        assert len(seen) - total <= (world - 1) * even


def test_ranks_take_even_steps_and_one_rank_gets_the_same_batches(worked, eleven):
    ranks = [
        epoch(worked.open(eleven, batch_size=2, global_rank=rank, world_size=2))
        for rank in (0, 1, 1)
    ]
    assert ranks[0] != ranks[1] == ranks[2] and len(ranks[0]) == len(ranks[1]) == 3
    ids = flat(
        worked.epoch_ids(worked.open(eleven, batch_size=2, global_rank=rank, world_size=2))
        for rank in (0, 1)
    )
    assert sorted(flat(ids)) == list(range(11))


def test_ranks_are_found_on_first_use(kind, eleven, monkeypatch):
    loader = kind.open(eleven, global_rank=0, world_size=0)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert epoch(loader) == epoch(kind.open(eleven, global_rank=2, world_size=3))
    assert len(loader) == 4


def test_weights_give_shares_and_each_source_is_used_up_before_it_repeats(kind, tmp_path):
    big, small = kind.write(tmp_path / "a", 10), kind.write(tmp_path / "b", 3, first=100)
    joined = kind.open([Source(big), Source(small)], train=False)
    assert flat(kind.epoch_ids(joined)) == [*range(10), 100, 101, 102]
    mix = kind.open([Source(big, 1), Source(small, 3)], samples_per_epoch=8, **kind.budget)
    epochs = [kind.epoch_ids(mix) for _ in range(5)]
    assert {len(batches) for batches in epochs} == {len(mix)}
    assert [sum(n >= 100 for n in flat(batches)) for batches in epochs] == [6] * 5
    assert Counter(flat(flat(epochs))) == {
        **dict.fromkeys(range(10), 1),
        **dict.fromkeys((100, 101, 102), 10),
    }


@pytest.mark.parametrize(
    "option",
    [
        {"batch_size": 0}, {"batch_size": 1.5}, {"max_batch_duration": -1}, {"train": "no"},
        {"device": "gpu"}, {"prefetch": 0}, {"on_error": "ignore"}, {"seed": None},
        {"global_rank": 2, "world_size": 2}, {"worker_type": "fork"}, {"samples_per_epoch": 0},
        {"timeout": 0}, {"map": 3}, {"fields": 3},
    ],
    ids=str,
)  # fmt: skip
def test_a_bad_option_is_named_with_its_value(kind, eleven, option):
    name, value = next(iter(option.items()))
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        kind.open(eleven, **option)


def test_other_mistakes_are_named(kind, eleven):
    with pytest.raises(TypeError, match="'batchsize'. Did you mean 'batch_size'"):
        kind.open(eleven, batchsize=2)
    with pytest.raises(ValueError, match="weight"):
        kind.open([Source(eleven, 1), Source(eleven)])
    with pytest.raises(RuntimeError, match="CUDA GPU"):
        next(iter(kind.open(eleven, device="cuda:99")))
