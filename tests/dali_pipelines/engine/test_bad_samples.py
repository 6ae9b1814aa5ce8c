"""Guarantee 5 on every loader."""

import pytest

from dali_pipelines import DataError
from tests.support.kinds import flat


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_an_error_comes_at_its_batch_and_names_the_sample(kind, tmp_path, worker_type):
    data, seen = kind.write(tmp_path, 8, bad=[5]), []
    loader = kind.open(data, train=False, batch_size=2, prefetch=4, worker_type=worker_type)
    with loader, pytest.raises(DataError) as caught:
        for batch in loader:
            seen += kind.ids(batch)
    error = caught.value
    assert seen == [0, 1, 2, 3]
    assert error.path == str(tmp_path / kind.file(5)) and error.cause
    assert all(part in str(error) for part in (error.path, error.location, error.cause))


def test_a_skip_shrinks_its_batch_and_an_emptied_one_is_left_out(kind, tmp_path):
    data = kind.write(tmp_path, 8, bad=[1, 4, 5])
    loader = kind.open(data, train=False, batch_size=2, on_error="skip")
    for _ in range(2):
        assert kind.epoch_ids(loader) == [[0], [2, 3], [6, 7]]
        assert [e.path for e in loader.stats.skipped] == [
            str(tmp_path / kind.file(n)) for n in (1, 4, 5)
        ]
    assert len(loader) == 4
    with pytest.raises(DataError, match=f"{kind.file(5)}.*max_errors=2"):
        list(kind.open(data, train=False, on_error="skip", max_errors=2))


def test_with_even_steps_an_emptied_batch_is_refilled_the_same_way_each_time(kind, tmp_path):
    data = kind.write(tmp_path, 8, bad=[1, 3, 5, 7])
    options = {"shuffle": False, "on_error": "skip", "global_rank": 1, "world_size": 2}
    loader = kind.open(data, **options)
    batches = kind.epoch_ids(loader)
    assert len(batches) == loader.stats.substituted == len(loader.stats.skipped) == 4
    assert set(flat(batches)) <= {0, 2, 4, 6}
    assert batches == kind.epoch_ids(kind.open(data, num_workers=3, **options))


def test_data_with_no_good_sample_is_an_error(kind, tmp_path):
    with pytest.raises(DataError, match="no good sample"):
        list(kind.open(kind.write(tmp_path, 2, bad=[0, 1]), on_error="skip"))


def test_a_skip_never_hides_a_bug(kind, eleven, monkeypatch):
    monkeypatch.setattr("python_ops.storage.files.Storage.open", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(kind.open(eleven, on_error="skip"))


def test_a_sample_above_max_sample_bytes_is_refused(kind, eleven):
    with pytest.raises(DataError, match="max_sample_bytes is 1000"):
        list(kind.open(eleven, max_sample_bytes=1000))
