"""Transfers that end early, files replaced between reads, slow servers and proxies."""

import gzip
import hashlib
import itertools
import os
import tracemalloc

import fsspec
import numpy as np
import pytest

from dali_pipelines import DataError, VideoTextLoader
from python_ops.errors import Unreachable
from python_ops.storage import remote
from python_ops.storage.cache import Cache
from python_ops.storage.files import Storage
from python_ops.storage.remote import retries
from python_ops.storage.tar.reading import list_shard, open_member
from tests.support.compare import epoch
from tests.support.kinds import KINDS, write_tar
from tests.support.servers import relocated, serve
from tests.support.video import LABELS, clips, loader_of, numbers, row, write_video

VIDEO = KINDS["video"]
pytestmark = pytest.mark.filterwarnings("ignore:a server gives no", "ignore:waiting up to")


def laid_out(layout, folder):
    """Four rows of one length, so that half of the manifest is two sound rows."""
    data = VIDEO.shards(folder, [4]) if "tar" in layout else {"data": VIDEO.write(folder, 4)}
    lines = data["data"].read_text().splitlines()
    data["data"].write_text("".join(f"{line:200}\n" for line in lines))
    for path in [data["data"], *data.get("tar_filepaths", ())] if "gzip" in layout else ():
        path.write_bytes(gzip.compress(path.read_bytes()))
    return data


@pytest.mark.parametrize("layout", ["loose", "tar", "gzip tar"])
@pytest.mark.parametrize(
    ("framing", "fault", "validator"),
    [
        ("length", "reset", "ETag"),
        ("chunked", "drop", "ETag"),
        ("chunked", "reset", None),
        ("close", "drop", "Last-Modified"),
        ("close", "reset", None),
    ],
)
def test_a_transfer_that_ends_early_is_made_again(
    tmp_path, server, layout, framing, fault, validator
):
    data, cut = laid_out(layout, tmp_path), set()

    def cut_each_files_first_download(request):
        first = request.command == "GET" and request.headers["Range"] != "bytes=0-0"
        if first and request.path not in cut and (tmp_path / request.path[1:]).exists():
            cut.add(request.path)
            return fault
        return None

    server.ranges, server.framing, server.validator = False, framing, validator
    server.gate = cut_each_files_first_download
    far = VIDEO.open(**relocated(data, tmp_path, server.url), num_workers=1)
    assert epoch(far) == epoch(VIDEO.open(**data))
    assert len(cut) == (5 if layout == "loose" else 2)


@pytest.mark.parametrize("layout", ["loose", "tar", "gzip tar"])
@pytest.mark.parametrize("framing", ["length", "chunked", "close"])
def test_a_server_that_always_ends_early_poisons_nothing(tmp_path, server, layout, framing):
    data = laid_out(layout, tmp_path)
    far = relocated(data, tmp_path, server.url)
    server.ranges, server.framing, server.body_faults = False, framing, itertools.repeat("drop")
    if (layout, framing) == ("tar", "close"):
        # Each reply is the same two sound rows, and their members. Nothing can show the loss.
        with pytest.warns(UserWarning, match="no Content-Length"):
            assert len(epoch(VIDEO.open(**far))) == 2
    else:
        # Where only a close ends a body, a copy that is always cut off looks like a damaged file.
        with pytest.raises(DataError if framing == "close" else TimeoutError):
            epoch(VIDEO.open(**far, timeout=0.3))
    server.body_faults = iter(())
    assert epoch(VIDEO.open(**far)) == epoch(VIDEO.open(**data))


def test_a_folder_whose_listing_breaks_off_is_not_taken_for_empty(tmp_path, server):
    lidar = KINDS["lidar"]
    lidar.write(tmp_path / "clips", 1)
    lidar.write(tmp_path / "clips/more", 2, first=1)
    server.faults = iter([None, "drop", "drop"])
    loader = lidar.open(f"{server.url}/clips/", train=False)
    assert lidar.epoch_ids(loader) == lidar.epoch_ids(lidar.open(tmp_path / "clips", train=False))


def test_a_server_that_gives_no_length_is_warned_of_once(tmp_path, server):
    VIDEO.write(tmp_path, 3)
    server.ranges, server.framing = False, "close"
    with pytest.warns(UserWarning, match="no Content-Length") as caught:
        assert len(list(VIDEO.open(f"{server.url}/rows.jsonl"))) == 3
    assert len(caught) == 1


def test_a_long_download_goes_on_where_it_broke_off(tmp_path, server):
    content = np.random.default_rng(0).bytes(16 * 2**20)
    (tmp_path / "big").write_bytes(content)
    server.body_faults = iter(["drop", "drop"])
    with Storage(Cache(str(tmp_path / "cache"), 2**30)).open(f"{server.url}/big") as extent:
        assert extent.read(0, extent.size) == content
    lengths = [length for _, length in server.sent]
    assert len(lengths) == 3 and lengths[0] > lengths[1] > lengths[2]


def test_what_the_first_release_downloaded_is_not_trusted(tmp_path, server):
    manifest, url = VIDEO.write(tmp_path, 4), f"{server.url}/rows.jsonl"
    server.framing, server.validator = "chunked", None
    key = (url, repr((None, repr([None] * 7))))
    entries = tmp_path / "cache/cache-v1/entries"
    entries.mkdir(parents=True)
    entry = entries / f"download-{hashlib.sha256(repr(key).encode()).hexdigest()[:40]}"
    entry.write_text(manifest.read_text().splitlines()[0])
    assert len(VIDEO.open(url, cache_dir=tmp_path / "cache")) == 4


@pytest.mark.parametrize("packed", [False, True])
def test_a_server_that_ignores_ranges_sends_a_shard_once_and_to_disk(tmp_path, server, packed):
    data = VIDEO.shards(tmp_path, [4])
    (shard,), expected = data["tar_filepaths"], epoch(VIDEO.open(**data))
    content = shard.read_bytes() + bytes(40 * 2**20)
    shard.write_bytes(gzip.compress(content, 0) if packed else content)
    server.ranges = False
    far = relocated(data, tmp_path, server.url)
    VIDEO.open(f"{server.url}/rows.jsonl")  # Importing aiohttp takes memory too.
    tracemalloc.start()
    try:
        loader = VIDEO.open(**far)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * 2**20
    assert epoch(loader) == epoch(VIDEO.open(**far)) == expected
    assert [name for name, _ in server.sent].count(shard.name) == 1


def test_a_server_may_refuse_head_or_stop_answering_ranges(tmp_path, server):
    data = VIDEO.shards(tmp_path, [3])
    server.head = False
    loader = VIDEO.open(**relocated(data, tmp_path, server.url))
    server.ranges = False
    assert epoch(loader) == epoch(VIDEO.open(**data))


def test_a_server_may_call_every_reply_a_new_version(tmp_path, server):
    manifest, times = VIDEO.write(tmp_path, 2), itertools.count(1)
    server.before = lambda _: os.utime(manifest, (0, next(times)))
    assert epoch(VIDEO.open(f"{server.url}/rows.jsonl")) == epoch(VIDEO.open(manifest))


def test_the_time_out_is_for_silence_and_not_for_a_slow_transfer(tmp_path, server, monkeypatch):
    monkeypatch.setattr(retries, "IDLE_SECONDS", 0.7)
    VIDEO.write(tmp_path, 3)
    server.body_faults = itertools.repeat("trickle")  # 1.2 s for each body
    assert len(VIDEO.open(f"{server.url}/rows.jsonl")) == 3


@pytest.fixture(params=["ETag", "Last-Modified", "size", "s3", "memory"])
def publish(request, tmp_path):
    """A function that puts a tar at a URL, in place of the last. Only one sign of that is given."""
    way, turns = request.param, itertools.count(1)

    def put(members):
        path, turn = write_tar(tmp_path / "v.tar", members), next(turns)
        if way in ("s3", "memory"):
            store = request.getfixturevalue("s3") if way == "s3" else fsspec.filesystem("memory")
            store.pipe(url := f"{way}://bucket/{tmp_path.name}/v.tar", path.read_bytes())
            return url
        server = request.getfixturevalue("server")
        server.validator = None if way == "size" else way
        path.write_bytes(path.read_bytes() + bytes(512 * turn * (way == "size")))
        os.utime(path, (0, 1000 * turn))
        return f"{server.url}/v.tar"

    return put


def test_a_member_is_never_part_old_and_part_new(tmp_path, publish):
    storage, size = Storage(Cache(str(tmp_path / "cache"), 2**30)), 3 * 2**20
    url = publish({"a": b"o" * size})
    (member,) = list_shard(storage, url).members
    with pytest.raises(Unreachable, match="replaced"), open_member(storage, url, member) as extent:
        assert extent.read(0, 4) == b"oooo"
        publish({"a": b"n" * size})
        with pytest.raises(Unreachable):  # as a decoder would, that takes it for the file's end
            extent.read(size - 4, 4)
    with pytest.warns(UserWarning, match="replaced"), open_member(storage, url, member) as extent:
        assert extent.read(0, 4) + extent.read(size - 4, 4) == b"n" * 8


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Of one length, so that their tar headers are the same. Video n starts with frame 100 n."""
    folder = tmp_path_factory.mktemp("videos")
    found = [write_video(folder / f"{n}.mp4", 5, first=100 * n).read_bytes() for n in range(3)]
    size = max(map(len, found)) + 8
    return [
        v + (size - len(v)).to_bytes(4, "big") + b"free".ljust(size - len(v) - 4) for v in found
    ]


def check_no_new_video_gets_the_old_text(put, videos):
    def pairs(loader):
        return [(numbers(batch[0][0])[0], LABELS[batch[2].item()]) for batch in loader]

    kept = {"0.mp4": videos[0], "0.txt": b"a"}
    options = {"labels": LABELS, "train": False, "on_error": "skip", "device": "cpu"}
    shard = put({**kept, "1.mp4": videos[1], "1.txt": b"b"})
    running = VideoTextLoader(None, tar_filepaths=shard, **options)
    put({**kept, "1.mp4": videos[2], "1.txt": b"c"})
    assert pairs(running) == [(0, "a")]
    assert "replaced" in running.stats.skipped[0].cause
    assert pairs(VideoTextLoader(None, tar_filepaths=shard, **options)) == [(0, "a"), (200, "c")]


def test_a_replaced_remote_video_does_not_get_the_old_text(publish, videos):
    with pytest.warns(UserWarning, match="replaced"):
        check_no_new_video_gets_the_old_text(publish, videos)


def test_a_replaced_local_video_does_not_get_the_old_text(tmp_path, videos):
    check_no_new_video_gets_the_old_text(lambda each: write_tar(tmp_path / "v.tar", each), videos)


@pytest.mark.filterwarnings("ignore:.*was replaced")
@pytest.mark.parametrize("ranges", [True, False])
def test_new_bytes_are_not_cached_as_the_old_versions(tmp_path, server, videos, ranges):
    """The file is replaced, read, and then put back with its old time."""

    def put(number):
        os.utime(write_tar(tmp_path / "v.tar", {"a.mp4": videos[number]}), (0, 1000 * number))

    def build():
        options = {"tar_filepaths": f"{server.url}/v.tar", "cache_decoded": True}
        return loader_of(tmp_path, [row("a.mp4", 0.2)], cache_dir=tmp_path / "cache", **options)

    put(1)
    server.ranges = ranges
    with build() as running:
        for copy in (tmp_path / "cache").rglob("inflated-*"):
            copy.unlink()
        put(2)
        assert numbers(clips(running)[0])[0] == 200
    put(1)
    assert numbers(clips(build())[0])[0] == 100


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with serve(tmp_path) as running:
        yield running


@pytest.mark.parametrize(("name", "scheme"), [("HTTP_PROXY", "http://"), ("http_proxy", "")])
def test_http_proxy_is_obeyed(tmp_path, server, proxy, monkeypatch, name, scheme):
    data = VIDEO.shards(tmp_path, [2])
    monkeypatch.setenv(name, proxy.url.replace("http://", scheme))
    assert epoch(VIDEO.open(**relocated(data, tmp_path, server.url))) == epoch(VIDEO.open(**data))
    assert ("GET", f"{server.url}/shard0.tar") in proxy.asked and not server.asked


@pytest.mark.parametrize("with_port", [False, True])
def test_no_proxy_is_obeyed(tmp_path, server, proxy, monkeypatch, with_port):
    VIDEO.write(tmp_path, 2)
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1" + f":{server.server_port}" * with_port)
    assert len(VIDEO.open(f"{server.url}/rows.jsonl")) == 2
    assert server.asked and not proxy.asked


def test_https_proxy_is_obeyed_and_its_password_is_not_shown(server, proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//me:hunter2@"))
    with pytest.raises(OSError, match="403") as caught:
        VIDEO.open(f"{server.url}/rows.jsonl".replace("http:", "https:"))
    assert set(proxy.asked) == {("CONNECT", f"127.0.0.1:{server.server_port}")}
    assert "hunter2" not in str(caught.value)


def test_s3_obeys_the_proxy_and_has_no_time_out_for_a_slow_transfer(
    tmp_path, server, proxy, monkeypatch
):
    """Plain HTTP servers are enough to stand in for a bucket that is only read."""
    VIDEO.write(tmp_path / "bucket", 3)
    settings = {"endpoint_url": server.url, "key": "k", "secret": "s"}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    remote.describe("s3://bucket/rows.jsonl")  # The first request also makes the client.
    monkeypatch.setattr(retries, "IDLE_SECONDS", 0.7)
    proxy.body_faults = itertools.chain(["drop"], itertools.repeat("trickle"))
    assert len(VIDEO.open("s3://bucket/rows.jsonl")) == 3
    assert proxy.asked and not server.asked


def test_fsspecs_settings_for_http_are_used(tmp_path, server, monkeypatch):
    VIDEO.write(tmp_path, 1)
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Token": "t"}})
    tokens = set()
    server.before = lambda request: tokens.add(request.headers["X-Token"])
    assert len(list(VIDEO.open(f"{server.url}/rows.jsonl"))) == 1
    assert tokens == {"t"}
