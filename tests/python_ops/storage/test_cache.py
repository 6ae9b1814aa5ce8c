"""The cache under several jobs, kills and deletion."""

import multiprocessing
import os
import shutil
import signal
import time

import pytest

from python_ops.storage.cache import Cache
from tests.support.compare import epoch
from tests.support.kinds import KINDS

FORK = multiprocessing.get_context("fork")


def test_of_several_jobs_one_fills_an_entry_and_all_read_it_whole(tmp_path):
    def write(file):
        (tmp_path / f"writer{os.getpid()}").touch()
        for _ in range(10):
            file.write(b"x" * 10_000)
            time.sleep(0.01)

    def job():
        assert len(Cache(str(tmp_path), 10**6).open("test", 1, write).read()) == 100_000

    jobs = [FORK.Process(target=job) for _ in range(4)]
    for action in "start", "join":
        for process in jobs:
            getattr(process, action)()
    assert [process.exitcode for process in jobs] == [0] * 4
    assert len(list(tmp_path.glob("writer*"))) == 1


@pytest.mark.parametrize("method", ["open", "offer"])
def test_what_a_killed_job_was_writing_is_never_used_and_is_cleared(tmp_path, method):
    def die(file):
        file.write(b"half" * 10_000)
        os.kill(os.getpid(), signal.SIGKILL)

    job = FORK.Process(target=getattr(Cache(str(tmp_path), 10**6), method), args=("test", 1, die))
    job.start()
    job.join()
    assert len(list(tmp_path.glob("*/partial/*"))) == 1
    with Cache(str(tmp_path), 10**6).open("test", 1, lambda file: file.write(b"whole")) as entry:
        assert entry.read() == b"whole"
    assert not list(tmp_path.glob("*/partial/*"))


def test_the_cache_may_be_deleted_or_torn_and_data_is_never_written_to(kind, tmp_path):
    data, cache = kind.shards(tmp_path / "data", [3, 3]), tmp_path / "cache"
    listing = {path: path.stat().st_mtime_ns for path in (tmp_path / "data").rglob("*")}
    options = {
        **data,
        "cache_dir": cache,
        "train": False,
        "cache_decoded": str(kind) in ("video", "lidar"),
    }
    with kind.open(**options) as loader:
        expected = epoch(loader)
        shutil.rmtree(cache, ignore_errors=True)
        assert epoch(loader) == epoch(kind.open(**options)) == expected
    for entry in cache.glob("*/entries/*"):
        entry.write_bytes(entry.read_bytes()[:20])
    assert epoch(kind.open(**options)) == expected
    assert listing == {path: path.stat().st_mtime_ns for path in (tmp_path / "data").rglob("*")}


def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    manifest = KINDS["video"].write(tmp_path, 2)
    with pytest.warns(UserWarning, match="cannot be written"):
        assert len(list(KINDS["video"].open(manifest, cache_dir=manifest / "cache"))) == 2
