"""Guarantee 4 on every loader."""

import copy
import itertools
import json
import pickle
import shutil
from pathlib import Path

import pytest

from dali_pipelines import Source
from tests.support.compare import epoch, fingerprint
from tests.support.kinds import BUILT_IN, KINDS, flat, through_json


def test_every_step_continues_with_exactly_what_would_have_followed(kind, eleven):
    loader = kind.open(eleven, **kind.budget)
    batches, states, steps = [], [loader.state_dict()], len(loader)
    for _ in range(3):
        for batch in loader:
            batches.append(fingerprint(batch))
            states.append(loader.state_dict())
    for done, state in enumerate(states[: steps + 2]):
        with kind.open(eleven, num_workers=1, prefetch=3, **kind.budget) as resumed:
            resumed.load_state_dict(through_json(state))
            assert resumed.state_dict() == state
            assert epoch(resumed) == batches[done : (done // steps + 1) * steps]
            assert len(resumed) == steps


def test_a_state_carries_over_between_types_of_worker_and_world_sizes(kind, worked, eleven):
    loader = worked.open(eleven, **kind.budget)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), [fingerprint(batch) for batch in batches]
    ranks = []
    for rank, maker in enumerate([worked, kind]):
        resumed = maker.open(
            eleven, global_rank=rank, world_size=2, even_steps=False, **kind.budget
        )
        resumed.load_state_dict(state)
        ranks.append(epoch(resumed))
    assert ranks == [rest[0::2], rest[1::2]] and len(rest) > 2


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]
)
def test_a_copy_goes_on_from_the_same_position(kind, eleven, clone, private_cache):
    loader = kind.open(eleven, batch_size=4)
    copies, batches = [clone(loader)], []
    for _ in range(2):
        for batch in loader:
            batches.append(fingerprint(batch))
            copies.append(clone(loader))
    shutil.rmtree(private_cache)
    for done, twin in enumerate(copies[:5]):
        assert epoch(twin) == batches[done : (done // 3 + 1) * 3]


def test_naming_the_epoch_of_a_loaded_state_keeps_its_position(kind, eleven):
    loader = kind.open(eleven, batch_size=4)
    first, states = zip(*((kind.ids(b), loader.state_dict()) for b in loader), strict=True)
    second = kind.epoch_ids(loader)
    for done, state in enumerate(states, 1):
        loader.load_state_dict(state)
        loader.set_epoch(0)
        assert kind.epoch_ids(loader) == list(first[done:])
        assert kind.epoch_ids(loader) == second


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 4)])
def test_another_world_size_gets_the_rest_of_a_bucketed_mix(kind, tmp_path, before, after):
    sources = [
        Source(kind.write(tmp_path / "a", 24), 2),
        Source(kind.write(tmp_path / "b", 12, first=100), 1),
    ]

    def ranks(world):
        options = {"world_size": world, "even_steps": False, **kind.budget}
        return [kind.open(sources, global_rank=rank, **options) for rank in range(world)]

    old = ranks(before)
    seen = [kind.ids(batch) for loader in old for batch in itertools.islice(loader, 2)]
    assert all(loader.state_dict() == old[0].state_dict() for loader in old)
    for loader in ranks(after):
        loader.load_state_dict(old[0].state_dict())
        seen += kind.epoch_ids(loader)
    assert sorted(flat(seen)) == [*range(24), *range(100, 112)]


def test_data_may_move_and_earlier_samples_are_not_read(kind, tmp_path):
    loader = kind.open(kind.write(tmp_path / "here", 6), batch_size=2)
    batches = iter(loader)
    done, state = kind.ids(next(batches)), loader.state_dict()
    rest = [fingerprint(batch) for batch in batches]
    loader.close()
    shutil.rmtree(tmp_path / "here")
    moved = kind.open(kind.write(tmp_path / "there", 6, bad=done), batch_size=2, max_errors=1)
    moved.load_state_dict(state)
    assert epoch(moved) == rest


def test_a_state_of_another_loader_is_refused_with_the_difference(kind, eleven, tmp_path):
    state = kind.open(eleven).state_dict()
    for name, value in ("seed", 1), ("batch_size", 2), ("shuffle", False), ("drop_last", True):
        with pytest.raises(ValueError, match=f"{name} was .* and is {value}"):
            kind.open(eleven, **{name: value}).load_state_dict(state)
    with pytest.raises(ValueError, match="rows was"):
        kind.open(kind.write(tmp_path, 11 + (str(kind) == "custom"), first=1)).load_state_dict(
            state
        )
    for damage, said in [
        ({"version": 99}, "version 99"),
        ({"position": "x"}, "damaged"),
        ({"epoch": -1}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=said):
            kind.open(eleven).load_state_dict(state | damage)


@pytest.mark.parametrize("name", ["video", "lidar"])
def test_replicate_gives_every_rank_all_and_changes_size_only_between_epochs(name, tmp_path):
    kind = KINDS[name]
    options = {**kind.shards(tmp_path, [4, 4]), "shard_strategy": "replicate", "global_rank": 1}
    loader, other = (kind.open(world_size=size, **options) for size in (2, 3))
    order, states = zip(*((kind.ids(b)[0], loader.state_dict()) for b in loader), strict=True)
    first_rank = flat(kind.epoch_ids(kind.open(**options | {"global_rank": 0}, world_size=2)))
    assert sorted(order) == sorted(first_rank) == list(range(8)) and list(order) != first_rank
    with pytest.raises(ValueError, match="replicate"):
        other.load_state_dict(states[2])
    other.load_state_dict(states[-1])
    assert len(kind.epoch_ids(other)) == 8


def stored_case(kind, folder):
    sources = [
        Source(kind.write(folder / "a", 9), 1),
        Source(kind.write(folder / "b", 4, first=100), 1),
    ]
    return kind.open(sources, seed=7, **kind.budget)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_stored_version_1_state_continues_as_it_did(name, tmp_path):
    """Never regenerate the file: users hold states like these."""
    kind = KINDS[name]
    stored = json.loads(Path(__file__).with_name("states_v1.json").read_text())[str(kind)]
    loader = stored_case(kind, tmp_path)
    loader.load_state_dict(stored["state"])
    assert [kind.epoch_ids(loader) for _ in range(2)] == stored["then"]
