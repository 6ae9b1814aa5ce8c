"""Data on HTTP and S3 servers that the tests start on loopback."""

import gzip
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from dali_pipelines import DataError, Source
from python_ops.storage.remote import retries
from tests.support.compare import epoch
from tests.support.kinds import KINDS
from tests.support.servers import relocated
from tests.support.video import row, write_manifest

VIDEO = KINDS["video"]


@pytest.mark.parametrize("tarred", [False, True])
def test_s3_gives_the_batches_of_local_files(kind, tmp_path, s3, tarred):
    data = kind.shards(tmp_path, [2, 3]) if tarred else {"data": kind.write(tmp_path, 5)}
    url = f"s3://bucket/{tmp_path.name}"
    s3.put(f"{tmp_path}/", url, recursive=True)
    local, far = (kind.open(**d, batch_size=2) for d in (data, relocated(data, tmp_path, url)))
    assert epoch(far) == epoch(local)
    assert far.state_dict() == local.state_dict()


def test_a_missing_object_is_a_bad_sample(tmp_path, s3):
    loader = VIDEO.open(write_manifest(tmp_path / "m.jsonl", [row("s3://bucket/gone.mp4", 1)]))
    with pytest.raises(DataError, match="s3://bucket/gone.mp4.*no such file"):
        list(loader)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("layout", ["loose", "tar", "gzip"])
def test_dropped_connections_and_503s_are_retried(tmp_path, server, layout, ranges):
    data = {"data": VIDEO.write(tmp_path, 5)} if layout == "loose" else VIDEO.shards(tmp_path, [5])
    for path in data["tar_filepaths"] if layout == "gzip" else ():
        path.write_bytes(gzip.compress(path.read_bytes()))
    server.faults, server.ranges = itertools.cycle([503, "drop", None, None, 500, None]), ranges
    with VIDEO.open(**relocated(data, tmp_path, server.url), num_workers=1) as loader:
        assert epoch(loader) == epoch(VIDEO.open(**data))


def test_a_server_that_hangs_times_out(tmp_path, server, monkeypatch):
    monkeypatch.setattr(retries, "IDLE_SECONDS", 0.05)
    VIDEO.write(tmp_path, 1)
    server.faults = itertools.repeat("hang")
    with pytest.raises(OSError, match="rows.jsonl.*never answered.*TimeoutError"):
        VIDEO.open(f"{server.url}/rows.jsonl")


def test_many_ranks_download_a_file_once(tmp_path, server):
    data = VIDEO.shards(tmp_path, [8])
    (shard,) = data["tar_filepaths"]
    shard.write_bytes(gzip.compress(shard.read_bytes()))

    def rank(number):
        with VIDEO.open(
            **relocated(data, tmp_path, server.url), global_rank=number, world_size=4
        ) as loader:
            return len(list(loader))

    assert list(ThreadPoolExecutor(4).map(rank, range(4))) == [2] * 4
    assert sorted(name for name, size in server.sent if size > 2) == ["rows.jsonl", shard.name]


def test_a_plain_tar_is_read_in_ranges_and_never_cached(tmp_path, server):
    lidar = KINDS["lidar"]
    data = relocated(lidar.shards(tmp_path, [8]), tmp_path, server.url)
    options = {**data, "cache_max_bytes": 10_000, "global_rank": 0, "world_size": 4}
    lidar.open(**options)
    server.sent.clear()
    with lidar.open(**options, prefetch=1, num_workers=1) as loader:
        next(iter(loader))
    assert 1 <= sum(size for _, size in server.sent) / len(lidar.content(tmp_path)) <= 2.1


def test_downloads_stay_within_cache_max_bytes(tmp_path, server):
    VIDEO.write(tmp_path, 20)
    limit, cache = 4 * (tmp_path / VIDEO.file(0)).stat().st_size, tmp_path / "cache"
    with (
        pytest.warns(UserWarning, match="too small"),
        VIDEO.open(f"{server.url}/rows.jsonl", cache_dir=cache, cache_max_bytes=limit) as loader,
    ):
        assert len(list(loader)) == 20
    assert 0 < sum(path.stat().st_size for path in cache.glob("*/entries/*")) <= limit
    with pytest.raises(DataError, match="cache_max_bytes is 10"):
        VIDEO.open(f"{server.url}/rows.jsonl", cache_max_bytes=10)


def test_credentials_appear_nowhere(tmp_path, server):
    VIDEO.write(tmp_path, 3, bad=[1])
    (tmp_path / VIDEO.file(2)).unlink()
    url = server.url.replace("//", "//me:hunter2@") + "/rows.jsonl?signature=hunter2"
    loader = VIDEO.open(url, train=False, on_error="skip", cache_dir=tmp_path / "cache")
    assert VIDEO.epoch_ids(loader) == [[0]]
    server.faults = itertools.repeat(403)
    with pytest.raises(OSError, match="403") as caught:
        VIDEO.open(url)
    errors = [caught.value, caught.value.__cause__, caught.value.__context__, *loader.stats.skipped]
    shown = f"{errors} {loader.state_dict()} {list(tmp_path.rglob('*'))} {Source(url)}"
    assert VIDEO.file(2) in str(errors) and "hunter2" not in shown
