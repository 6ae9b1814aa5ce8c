"""Guarantee 5 on every loader."""

import errno
import traceback

import pytest

from dali_pipelines import DataError
from tests.support.kinds import BUILT_IN, KINDS, flat


def test_an_error_comes_at_its_batch_and_names_the_sample(worked, tmp_path):
    data, seen = worked.write(tmp_path, 8, bad=[5]), []
    loader = worked.open(data, train=False, batch_size=2, prefetch=4)
    with loader, pytest.raises(DataError) as caught:
        for batch in loader:
            seen += worked.ids(batch)
    error = caught.value
    assert seen == [0, 1, 2, 3]
    assert error.path == str(tmp_path / worked.file(5)) and error.cause
    assert all(part in str(error) for part in (error.path, error.location, error.cause))


def test_a_skip_shrinks_its_batch_and_an_emptied_one_is_left_out(worked, tmp_path):
    data = worked.write(tmp_path, 8, bad=[1, 4, 5])
    loader = worked.open(data, train=False, batch_size=2, on_error="skip")
    for _ in range(2):
        assert worked.epoch_ids(loader) == [[0], [2, 3], [6, 7]]
        assert [e.path for e in loader.stats.skipped] == [
            str(tmp_path / worked.file(n)) for n in (1, 4, 5)
        ]
    assert len(loader) == 4
    with pytest.raises(DataError, match=f"{worked.file(5)}.*max_errors=2"):
        list(worked.open(data, train=False, on_error="skip", max_errors=2))


def test_with_even_steps_an_emptied_batch_is_refilled_the_same_way_each_time(worked, tmp_path):
    data = worked.write(tmp_path, 8, bad=[1, 3, 5, 7])
    options = {"shuffle": False, "on_error": "skip", "global_rank": 1, "world_size": 2}
    loader = worked.open(data, **options)
    batches = worked.epoch_ids(loader)
    assert len(batches) == loader.stats.substituted == len(loader.stats.skipped) == 4
    assert set(flat(batches)) <= {0, 2, 4, 6}
    assert batches == worked.epoch_ids(worked.open(data, num_workers=3, **options))


def test_data_with_no_good_sample_is_an_error(kind, tmp_path):
    with pytest.raises(DataError, match="no good sample"):
        list(kind.open(kind.write(tmp_path, 2, bad=[0, 1]), on_error="skip"))


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (ZeroDivisionError("oops"), ZeroDivisionError),
        (OSError(errno.ENOSPC, "oops"), OSError),
        (StopIteration("oops"), RuntimeError),
        (UnicodeDecodeError("oops", b"", 0, 1, ""), RuntimeError),
    ],
    ids=repr,
)
def test_a_skip_never_hides_a_bug_and_the_error_names_the_sample(worked, eleven, error, raised):
    def fail(number):
        if number == 3:
            raise error

    seen = []
    loader = worked.open(eleven, on_error="skip", train=False, map=worked.mapped(fail))
    with loader, pytest.raises(raised, match=f"{worked.name(3)}.*oops") as caught:
        for batch in loader:
            seen += worked.ids(batch)
    assert seen == [0, 1, 2]
    assert getattr(caught.value, "errno", None) == getattr(error, "errno", None)
    assert "in fail" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_skip_never_hides_a_bug_of_ours(name, tmp_path, monkeypatch):
    loader = KINDS[name].open(KINDS[name].write(tmp_path, 2), on_error="skip")
    monkeypatch.setattr("python_ops.storage.files.Storage.open", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(loader)


def test_map_may_refuse_a_sample_and_its_batch_mates_load_once(worked, eleven, tmp_path):
    def refuse(number):
        with open(tmp_path / "calls", "a") as log:
            print(number, file=log)
        if number == 1:
            raise DataError("mine", "here", "is too dark")

    options = {"train": False, "batch_size": 11, "prefetch": 1, "on_error": "skip"}
    with worked.open(eleven, map=worked.mapped(refuse), **options) as loader:
        assert worked.ids(next(iter(loader))) == [0, *range(2, 11)]
    assert list(map(str, loader.stats.skipped)) == ["mine (here): is too dark"]
    assert sorted(map(int, (tmp_path / "calls").read_text().split()[:11])) == list(range(11))


def test_a_sample_above_max_sample_bytes_is_refused(kind, eleven):
    with pytest.raises(DataError, match="max_sample_bytes is 1000"):
        list(kind.open(eleven, max_sample_bytes=1000))
