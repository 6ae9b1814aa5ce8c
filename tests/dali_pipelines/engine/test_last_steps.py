"""What ranks deliver where batches do not come out even, or skips have emptied one."""

import warnings

import pytest

from dali_pipelines import DataError, Loader
from tests.support.kinds import KINDS, flat, through_json


class Numbers:
    def __init__(self, count, bad=()):
        self.count, self.bad = count, bad

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index in self.bad:
            raise DataError("numbers", str(index), "is bad")
        return {"n": index}


def ranks_of(data, world, **options):
    options = {"train": False, "device": "cpu", "num_workers": 1, "world_size": world, **options}
    return [Loader(data, global_rank=rank, **options) for rank in range(world)]


def numbers(loader):
    with loader:
        return [batch["n"].tolist() for batch in loader]


@pytest.mark.parametrize("even_steps", [True, False])
def test_the_last_steps_are_shared_out_and_resume_at_any_of_them(even_steps):
    options = {"batch_size": 4, "even_steps": even_steps}
    loaders = ranks_of(Numbers(9), 2, **options)
    assert list(map(len, loaders)) == [2, 2]
    assert list(map(numbers, loaders)) == [[[0, 1], [4, 5, 6, 7]], [[2, 3], [8]]]
    with ranks_of(Numbers(9), 2, **options)[1] as loader:
        assert "is_repeat" not in next(iter(loader))
    for world in 1, 2, 3:
        resumed = ranks_of(Numbers(9), world, **options)
        for each in resumed:
            each.load_state_dict(loader.state_dict())
        assert flat(flat(map(numbers, resumed))) == [4, 5, 6, 7, 8]


def test_repeats_are_marked_where_samples_are_too_few(kind, eleven):
    scored = []
    for rank in range(4):
        options = {"train": False, "even_steps": True, "global_rank": rank, "world_size": 4}
        with kind.open(eleven, **options) as loader:
            batches = list(loader)
        marks = [batch["is_repeat"].tolist() for batch in batches]
        assert marks == [[False], [False], [rank == 3]]
        scored += [kind.ids(batch)[0] for batch in batches if not batch["is_repeat"]]
    assert sorted(scored) == list(range(11))


@pytest.mark.filterwarnings("ignore:.*bad sample")
def test_a_substitute_in_validation_is_marked_as_a_repeat():
    with ranks_of(Numbers(4, bad=[2]), 2, on_error="skip", even_steps=True)[0] as loader:
        assert [batch["is_repeat"].tolist() for batch in loader] == [[False], [True]]


@pytest.mark.filterwarnings("ignore:.*bad sample")
@pytest.mark.parametrize("steps", [1, 2])
def test_ranks_keep_one_position_after_a_skip_has_emptied_a_batch(steps):
    data, seen, states = Numbers(10, bad=[0, 4]), [], []
    for loader in ranks_of(data, 2, on_error="skip"):
        with loader:
            batches = iter(loader)
            seen += [int(next(batches)["n"]) for _ in range(steps)]
            states.append(loader.state_dict())
    assert states[0] == states[1]
    for loader in ranks_of(data, 3, on_error="skip"):
        loader.load_state_dict(states[0])
        seen += flat(numbers(loader))
    assert set(seen) == set(range(10)) - {0, 4}


@pytest.mark.filterwarnings("ignore:.*bad sample")
def test_replicas_keep_one_position_too(tmp_path):
    video = KINDS["video"]
    data = video.write(tmp_path, 6)

    def replica(rank):
        options = {"on_error": "skip", "even_steps": False, "global_rank": rank, "world_size": 2}
        return video.open(data, shard_strategy="replicate", num_workers=1, **options)

    orders = [flat(video.epoch_ids(replica(rank))) for rank in (0, 1)]
    (tmp_path / video.file(bad := orders[0][0])).unlink()
    assert orders[1][1] != bad
    with replica(0) as first, replica(1) as second:
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert flat(video.epoch_ids(second)) == [n for n in orders[1][1:] if n != bad]


def test_the_first_skip_warns_and_so_does_each_epochs_total():
    (loader,) = ranks_of(Numbers(6, bad=[1, 5]), 1, on_error="skip")
    with loader, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("default")
        for _ in range(2):
            assert len(list(loader)) == 4
    first, *totals = (str(each.message) for each in warned)
    assert "numbers (1): is bad" in first
    assert [text.split(";")[0] for text in totals] == [
        f"epoch {epoch} skipped 2 bad samples" for epoch in range(2)
    ]


def test_a_state_from_before_len_allowed_for_late_long_rows_goes_on_with_the_next_sample():
    """Commit 8c17b97 saved this after rows 90 to 97, in an epoch that it split into 3 batches."""
    options = {"max_batch_duration": 60.0, "samples_per_epoch": 30, "shuffle": False, "train": True}
    plan = {
        "loader": "dataset", "rows": "3000 rows, digest 469509649907539d90fb1365", "weights": None,
        "seed": 0, "shuffle_n": None, "shard_strategy": "scatter", "batch_size": None,
        "drop_last": False, **options,
    }  # fmt: skip
    state = {"version": 1, "epoch": 3, "position": 1, "finished": False, "plan": plan}
    (loader,) = ranks_of(Numbers(3000), 1, durations=[1] * 2900 + [15] * 100, **options)
    assert len(loader) >= 30 * 15 / 60
    loader.load_state_dict(state)
    with loader:
        first = next(iter(loader))["n"].tolist()
    loader.load_state_dict(through_json(loader.state_dict()))
    assert first + flat(numbers(loader)) == list(range(98, 120))
