"""Signed URLs, and the versions and ranges of Google Cloud Storage and the Hugging Face Hub."""

import os
import sys
from urllib.parse import parse_qs, urlsplit

import fsspec
import numpy as np
import pytest
from fsspec.spec import AbstractBufferedFile

from python_ops.storage import remote
from python_ops.storage.files import default_storage
from python_ops.storage.tar import reading
from tests.support.compare import epoch
from tests.support.kinds import KINDS
from tests.support.servers import blob_id, relocated

VIDEO = KINDS["video"]
CONTENT = np.random.default_rng(0).bytes(6 * 2**20)
SIGNED = "/a%2Bb%3D%7E.bin?key=a%2Fb%3Ac%2b%7e~&name=x%3B+y%2A%3DUTF-8%27%27z&empty="


def only(*protocols):
    return pytest.mark.parametrize("store", protocols, indirect=True)


def content_of(url):
    return b"".join(default_storage().chunks(url))


@pytest.mark.parametrize("way", ["direct", "relative", "absolute", "twice"])
def test_a_signed_url_is_requested_exactly_as_given(tmp_path, server, way):
    (tmp_path / "a+b=~.bin").write_bytes(b"content")
    moves = {"/relative": SIGNED, "/absolute": server.url + SIGNED, "/twice": "/absolute"}

    def answer(request):
        if request.path in moves:
            return 302, {"Location": moves[request.path]}
        return None if request.path == SIGNED else 403

    server.gate = answer
    assert content_of(server.url + (SIGNED if way == "direct" else f"/{way}")) == b"content"


@pytest.mark.parametrize("path", ["/moved", "/é 100%.bin?a b", "/x/../é 100%.bin?a"])
def test_a_url_that_is_not_escaped_still_works(tmp_path, server, path):
    (tmp_path / "é 100%.bin").write_bytes(b"content")
    location = "/é 100%.bin?a b".encode().decode("latin-1")  # which sends it as UTF-8
    server.gate = lambda request: (302, {"Location": location}) if "moved" in request.path else None
    assert content_of(server.url + path) == b"content"


def test_a_loop_of_redirects_is_an_error_at_once(server):
    server.gate = lambda request: (302, {"Location": request.path})
    with pytest.raises(OSError, match="TooManyRedirects"):
        remote.describe(f"{server.url}/a")


@only("gs", "hf")
def test_a_glob_of_shards_gives_the_batches_of_local_files(tmp_path, store):
    data = VIDEO.shards(tmp_path, [2, 2])
    far = relocated(data, tmp_path, store.root) | {"tar_filepaths": f"{store.root}/*.tar"}
    assert epoch(VIDEO.open(**far)) == epoch(VIDEO.open(**data))


@only("gs", "hf")
@pytest.mark.parametrize("name", ["a b#%.tar", "a.txt"])
@pytest.mark.parametrize("hashes", [True, False])
def test_a_file_replaced_by_one_of_its_size_is_another_version(tmp_path, store, name, hashes):
    url, path, store.hashes = f"{store.root}/{name}", tmp_path / name, hashes
    path.write_bytes(b"old")
    stamp = remote.describe(url)
    assert stamp.etag == (blob_id(path) if store.protocol == "hf" else str(path.stat().st_mtime_ns))
    assert content_of(url) == b"old"
    path.write_bytes(b"new")
    os.utime(path, (0, 1))
    with pytest.raises(remote.Changed):
        remote.read(url, stamp, 1, 2, 20)
    assert content_of(url) == b"new"


@only("gs", "hf")
@pytest.mark.parametrize("name", ["a.tar", "a.bin"])
def test_a_small_read_is_one_small_request(tmp_path, store, name):
    (tmp_path / name).write_bytes(CONTENT)
    stamp = remote.describe(url := f"{store.root}/{name}")
    sender = store.cdn if (store.protocol, name) == ("hf", "a.tar") else store
    store.asked.clear(), sender.sent.clear()
    assert remote.read(url, stamp, 1000, 32768, 20) == CONTENT[1000:33768]
    assert sender.sent == [(name, 32768)] and len(store.asked) == 1
    if store.protocol == "gs":
        assert parse_qs(urlsplit(store.asked[0][1]).query)["generation"] == [stamp.etag]


@only("gs")
def test_a_long_download_does_not_ask_for_the_version_again(tmp_path, store):
    (tmp_path / "a").write_bytes(CONTENT)
    assert content_of(f"{store.root}/a") == CONTENT and len(store.asked) == 1


@only("hf")
def test_the_hubs_token_goes_to_the_hub_alone(tmp_path, store):
    (tmp_path / "a.tar").write_bytes(b"content")
    hub, cdn = set(), set()
    store.before = lambda request: hub.add(request.headers["Authorization"])
    store.cdn.before = lambda request: cdn.add((request.headers["Authorization"], request.path))
    assert content_of(f"{store.root}/a.tar") == b"content"
    assert hub == {"Bearer hf_hunter2"} and cdn == {(None, "/a.tar?Signature=a%2Fb%3D")}


def test_other_file_systems_do_not_read_ahead_either(monkeypatch):
    fetched = []

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(end - start)
            return CONTENT[start:end]

    class Buffered(fsspec.AbstractFileSystem):
        def info(self, path, **_):
            return {"name": path, "type": "file", "size": len(CONTENT), "blob_id": "1"}

        def _open(self, path, mode="rb", **options):
            return File(self, path, mode, **options)

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "buffered", Buffered)
    stamp = remote.describe("buffered://a")
    assert remote.read("buffered://a", stamp, 5, 32768, 20) == CONTENT[5:32773]
    assert fetched == [32768] and stamp.etag == "1"


def test_a_server_that_gives_only_sizes_leaves_no_stale_copy(tmp_path, server):
    server.validator = None
    for content in b"old", b"new":
        (tmp_path / "a").write_bytes(content)
        with pytest.warns(UserWarning, match="no ETag or modification time"):
            assert content_of(f"{server.url}/a") == content


@pytest.mark.filterwarnings("ignore:.*was replaced")
def test_a_shard_replaced_halfway_through_a_sample_loses_no_sample(tmp_path, server, monkeypatch):
    monkeypatch.setattr(
        reading, "ONE_REQUEST", 0
    )  # The header is one request, and the video others.
    data = VIDEO.shards(tmp_path, [1])
    loader, ranges = VIDEO.open(**relocated(data, tmp_path, server.url)), []

    def replace_after_the_header(request):
        ranges.append(request.headers["Range"])
        if len(ranges) == 2:
            os.utime(data["tar_filepaths"][0], (0, 1))

    server.before = replace_after_the_header
    assert np.array_equal(loader.sample(0)["video"], VIDEO.open(**data).sample(0)["video"])
    assert len(ranges) > 3
