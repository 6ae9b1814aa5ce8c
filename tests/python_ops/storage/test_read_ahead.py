"""Bytes are fetched before the workers ask for them: once, many at a time, and within a budget."""

import json
import os
import signal
import threading
import time

import av
import fsspec.asyn
import numpy as np
import psutil
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from dali_pipelines import DuplexLoader, LidarLoader
from python_ops.read_ahead import fetcher
from python_ops.read_ahead.budget import ByteBudget
from python_ops.storage.cache import Cache
from python_ops.storage.files import Storage
from python_ops.storage.held import Held, HeldFile, holding
from python_ops.storage.remote import transfers
from tests.support.compare import epoch, fingerprint
from tests.support.kinds import KINDS, write_tar
from tests.support.servers import relocated
from tests.support.users import Words
from tests.support.video import write_manifest

VIDEO, DUPLEX = KINDS["video"], KINDS["duplex"]


@pytest.fixture
def by_workers(monkeypatch):
    """The requests that worker threads make for themselves."""
    made, with_retries = [], transfers.with_retries

    def note(url, *rest):
        made.extend([url] * threading.current_thread().name.endswith("worker"))
        return with_retries(url, *rest)

    monkeypatch.setattr(transfers, "with_retries", note)
    return made


def fetched(server):
    return sum(size for _, size in server.sent)


def hold_until_four_wait(server, suffix=""):
    """Gives a list that tells, for each request for bytes, whether four were there together."""
    waiting, in_time, four = [], [], threading.Event()

    def hold(request):
        if request.command == "GET" and request.path.endswith(suffix):
            waiting.append(request)
            if len(waiting) >= 4:
                four.set()
            in_time.append(four.wait(10))
            four.set()

    server.gate = hold
    return in_time


def noisy_shar(folder, count, seconds=1):
    """Conversations that all sound different, in one shard."""
    rng, members, cuts = np.random.default_rng(0), {}, []
    for number in range(count):
        soundfile.write(file := folder / "noise.wav", rng.uniform(-1, 1, 16000 * seconds), 16000)
        members[DUPLEX.file(number)] = file.read_bytes()
        cuts.append(DUPLEX.cut(number, "shar") | {"duration": seconds})
        cuts[-1]["recording"] |= {"duration": seconds, "num_samples": 16000 * seconds}
    write_tar(folder / "recording.000000.tar", members)
    write_manifest(folder / "cuts.000000.jsonl", cuts)


def duplex(data, **options):
    return DuplexLoader(data, tokenizer=Words(), device="cpu", **{"num_workers": 1, **options})


@pytest.mark.parametrize("tarred", [False, True])
def test_one_worker_has_many_requests_under_way_and_one_for_each_sample(
    kind, tmp_path, server, by_workers, tarred
):
    data = kind.shards(tmp_path, [3, 3]) if tarred else {"data": kind.write(tmp_path, 6)}
    options = {"num_workers": 1, "prefetch": 1, "train": False}
    expected = epoch(kind.open(**data, **options))
    with kind.open(**relocated(data, tmp_path, f"{server.url}/"), **options) as loader:
        server.sent.clear()
        in_time = hold_until_four_wait(server)
        assert epoch(loader) == expected
        assert 6 <= len(server.sent) <= 6 + 1 and all(in_time)  # with one of the next epoch
    assert not by_workers


def test_fetching_waits_for_room_and_reuses_it(tmp_path, server, by_workers, monkeypatch):
    noisy_shar(tmp_path, 20)
    monkeypatch.setattr(fetcher, "BUDGET_BYTES", budget := 3 * 33_000)
    with duplex(f"{server.url}/", prefetch=1) as loader:
        server.sent.clear()
        first = fingerprint(next(batches := iter(loader)))
        time.sleep(0.1)
        assert fetched(server) <= 2 * 33_000 + budget  # Two samples have been loaded.
        assert [first, *epoch(batches)] == epoch(duplex(tmp_path))
        assert 0 < os.fstat(loader._session._workers.ahead.memory.fileno()).st_size <= budget
    assert not by_workers


def test_breaking_off_gives_the_room_back(tmp_path, server, by_workers, monkeypatch):
    noisy_shar(tmp_path, 8)
    monkeypatch.setattr(fetcher, "BUDGET_BYTES", 2 * 33_000)
    with duplex(f"{server.url}/", timeout=20) as far, duplex(tmp_path) as local:
        for _ in range(10):
            assert fingerprint(next(iter(far))) == fingerprint(next(iter(local)))
        assert epoch(far) == epoch(local)
    assert not by_workers


def test_the_next_epoch_is_not_fetched_before_it_begins(tmp_path, server):
    noisy_shar(tmp_path, 12)
    with duplex(f"{server.url}/", prefetch=2) as loader:
        server.sent.clear()
        assert len(list(loader)) == 12
        time.sleep(0.1)
        assert len(server.sent) <= 12 + 2


@pytest.mark.parametrize("name", ["video", "lidar"])
def test_what_the_decoded_cache_has_is_not_fetched(tmp_path, server, name):
    data = relocated(KINDS[name].shards(tmp_path, [3]), tmp_path, server.url)
    with KINDS[name].open(**data, cache_decoded=True) as loader:
        expected = epoch(loader)
    with KINDS[name].open(**data, cache_decoded=True) as loader:
        server.sent.clear()
        assert epoch(loader) == expected and not server.sent


def test_only_a_windows_part_of_a_long_wav_is_fetched(tmp_path, server, by_workers):
    noisy_shar(tmp_path, 1, seconds=200)
    with duplex(f"{server.url}/", window=20, prefetch=1) as loader:
        server.sent.clear()
        assert epoch(loader) == epoch(duplex(tmp_path, window=20))
    assert 1 <= fetched(server) / (200 * 32_000) <= 1.2
    assert not by_workers


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_only_a_windows_part_of_a_long_clip_is_fetched(tmp_path, server, by_workers, save):
    shape, rng = (60, 32, 1024), np.random.default_rng(0)
    ranges = rng.uniform(3, 90, shape).astype("f4")
    arrays = {"valid_mask": np.ones(shape, bool), "ray_directions": np.ones((*shape[1:], 3), "f4")}
    sensor = {"min_range_m": 1.0, "max_range_m": 99.0, "fps": 10.0, "sensor_dataset_id": 3}
    sensor["has_prepend"] = False
    save(clip := tmp_path / "a.npz", range_m=ranges, **arrays, **sensor)
    write_tar(tmp_path / "a.tar", {"a.npz": clip.read_bytes()})
    options = {"frames": 4, "tokenizer": True, "any_sensor": True, "device": "cpu"}
    options |= {"prefetch": 1, "num_workers": 1}
    with LidarLoader(f"{server.url}/a.tar", **options) as far, LidarLoader(clip, **options) as near:
        for _ in range(2):  # Until the first has been checked, a clip is fetched whole.
            assert epoch(far) == epoch(near)
        server.sent.clear(), by_workers.clear()
        for _ in range(4):
            assert epoch(far) == epoch(near)
    assert fetched(server) < 5 * 0.4 * clip.stat().st_size and not by_workers


@pytest.mark.parametrize("room", [True, False])
def test_a_tar_of_small_members_is_listed_in_few_requests_and_kept_if_there_is_room(
    tmp_path, server, room
):
    noisy_shar(tmp_path, 60)
    size = (tmp_path / "recording.000000.tar").stat().st_size
    loader = duplex(f"{server.url}/", cache_max_bytes=size * (3 if room else 1), batch_size=6)
    assert len(server.sent) < 20
    assert epoch(loader) == epoch(duplex(tmp_path, batch_size=6))
    assert (fetched(server) < 1.2 * size) == room


def test_many_small_tars_together_take_at_most_half_of_the_cache(tmp_path, server):
    members = {f"{number}.npz": bytes(30_000) for number in range(50)}
    shards = [write_tar(tmp_path / f"{number}.tar", members) for number in range(8)]
    size, cache = shards[0].stat().st_size, tmp_path / "cache"
    urls = [f"{server.url}/{shard.name}" for shard in shards]
    LidarLoader(urls, cache_dir=cache, cache_max_bytes=5 * size)
    assert 1 <= len(list(cache.rglob("entries/inflated-*"))) <= 2


@pytest.mark.parametrize("suffix", [".tar", ".jsonl"])
def test_shar_shards_are_indexed_many_at_a_time(tmp_path, server, suffix):
    DUPLEX.shards(tmp_path, [1] * 6)
    in_time = hold_until_four_wait(server, suffix)
    assert len(duplex(f"{server.url}/")) == 6 and in_time and all(in_time)


def test_a_read_ahead_that_keeps_failing_says_so_and_changes_no_batch(
    tmp_path, server, monkeypatch
):
    noisy_shar(tmp_path, 18)
    monkeypatch.setattr(os, "pwrite", lambda *_: 0)  # as when memory has run out
    with pytest.warns(UserWarning, match="reading ahead keeps failing.*MemoryError") as caught:
        assert epoch(duplex(f"{server.url}/", batch_size=6)) == epoch(
            duplex(tmp_path, batch_size=6)
        )
    assert len(caught) == 1


def test_closing_ends_the_downloads_that_were_ahead(tmp_path, server):
    VIDEO.write(tmp_path, 4)
    with VIDEO.open(f"{server.url}/rows.jsonl", train=False, prefetch=1, num_workers=1) as loader:
        server.gate = lambda request: "trickle" if request.path.endswith("3.mp4") else None
        next(iter(loader))
        while VIDEO.file(3) not in dict(server.sent):
            time.sleep(0.01)
    assert not [thread for thread in threading.enumerate() if thread.name.endswith("-fetch")]
    assert not loader._kind.dataset.storage.has_downloaded(f"{server.url}/{VIDEO.file(3)}")


def test_a_held_version_that_is_known_to_be_replaced_is_not_taken_up_again(tmp_path, server):
    storage, url = Storage(Cache(str(tmp_path / "cache"), 2**20)), f"{server.url}/a"
    (tmp_path / "a").write_bytes(b"old")
    old, held = storage.version(url), Held(-1, [HeldFile(url, storage.stamp(url), ())])
    (tmp_path / "a").write_bytes(b"newer")
    storage.refresh(url)
    storage._described.clear()  # as while another thread's refresh waits for the server
    with holding(held):
        assert storage.version(url) != old and old in storage.cache.outdated


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_fetcher_that_dies_or_stalls_is_replaced(tmp_path, server, monkeypatch, fate):
    monkeypatch.setattr("python_ops.read_ahead.process.STALL_SECONDS", 2)
    noisy_shar(tmp_path, 12)
    before = set(psutil.Process().children())
    with (
        duplex(f"{server.url}/", worker_type="process", map=None) as far,
        duplex(tmp_path, map=None) as local,
    ):
        server.sent.clear()
        in_time = hold_until_four_wait(server)
        assert epoch(far) == epoch(local) and len(server.sent) <= 12 + 2 and all(in_time)
        (forker,) = set(psutil.Process().children()) - before
        max(forker.children(), key=psutil.Process.num_threads).send_signal(fate)
        with pytest.warns(UserWarning, match="fetcher of remote files is replaced"):
            assert [epoch(far), epoch(far)] == [epoch(local), epoch(local)]
        in_time = hold_until_four_wait(server)
        assert epoch(far) == epoch(local) and all(in_time)
    assert set(psutil.Process().children()) == before


def test_a_loader_that_is_freed_on_fsspecs_thread_does_not_hold_it_up(tmp_path, server):
    """The garbage collector runs on any thread, and every request needs that one."""
    VIDEO.write(tmp_path, 8)
    asked, answer, before = threading.Event(), threading.Event(), threading.enumerate()

    def hold_the_last(request):
        if "0007" in request.path:
            asked.set()
            answer.wait(20)

    server.gate = hold_the_last
    loaders = [VIDEO.open(f"{server.url}/rows.jsonl", train=False, worker_type="thread")]
    next(iter(loaders[0]))
    assert asked.wait(20)

    async def free():
        loaders.clear()
        return [t for t in threading.enumerate() if "closing" in t.name and t not in before]

    try:
        (closing,) = fsspec.asyn.sync(fsspec.asyn.get_loop(), free)
    finally:
        answer.set()
    closing.join()
    assert all(t in before for t in threading.enumerate() if t.name == "dali-pipelines-fetch")


@settings(max_examples=40)
@given(st.lists(st.integers(0, 12), max_size=20), st.randoms(use_true_random=False))
def test_claims_never_overlap_and_the_oldest_always_has_room(sizes, random):
    room = ByteBudget(10)
    claims = [room.queue() for _ in sizes]
    for claim, size in random.sample(list(zip(claims, sizes, strict=True)), len(sizes)):
        claim.answered.wait = lambda: None  # One thread stands for all.
        room.take(claim, size)
    while claims:
        assert claims[0].start is not None
        granted = [claim for claim in claims if claim.start is not None]
        places = [place for c in granted for place in range(c.start, c.start + c.size)]
        assert len(places) == len(set(places)) and set(places) <= set(range(10))
        claims.remove(done := random.choice(claims))
        for step in random.sample([room.fetched, room.release], 2):
            step(done)


@pytest.mark.parametrize("store", ["http", "s3", "gs"], indirect=True)
def test_a_new_loose_file_takes_one_request_and_a_cached_one_no_download(tmp_path, store):
    rows = [json.loads(line) for line in VIDEO.write(tmp_path, 6).read_text().splitlines()]
    expected = epoch(VIDEO.open(rows, root=tmp_path, train=False))
    for downloads in 6, 0:
        store.asked.clear(), store.sent.clear()
        with VIDEO.open(rows, root=store.root, train=False) as loader:
            assert epoch(loader) == expected
        assert (len(store.asked), len(store.sent)) == (6, downloads)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".flac", ".mp3", ".wav"])
def test_a_segment_of_a_long_member_is_read_ahead(tmp_path, server, by_workers, suffix):
    rng, path = np.random.default_rng(0), tmp_path / f"long{suffix}"
    if is_video := suffix in (".mp4", ".mkv"):
        with av.open(path, "w") as container:
            stream = container.add_stream(
                "mpeg4", 25, width=96, height=96, bit_rate=10**7, gop_size=12
            )
            for picture in rng.integers(0, 255, (2500, 96, 96, 3), np.uint8):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
            container.mux(stream.encode())
    else:
        quality = {"compression_level": 0, "bitrate_mode": "CONSTANT"} if suffix == ".mp3" else {}
        soundfile.write(path, rng.uniform(-0.5, 0.5, 44100 * 120), 44100, **quality)
    shard = write_tar(tmp_path / "s.tar", {path.name: path.read_bytes()})
    kind, field = (VIDEO, "video_filepath") if is_video else (KINDS["speech"], "audio_filepath")
    rows = [{field: path.name, "offset": at, "duration": 3, "text": "a"} for at in (20, 55, 90)]
    options = {"train": False, "num_workers": 1}
    expected = epoch(kind.open(rows, tar_filepaths=shard, **options))
    with kind.open(rows, tar_filepaths=f"{server.url}/s.tar", **options) as loader:
        if suffix == ".mp3":  # Its first use reads all of it, for an index.
            epoch(loader)
            by_workers.clear(), server.sent.clear()
        assert epoch(loader) == expected
    assert not by_workers
    assert max(size for _, size in server.sent) < path.stat().st_size / 5
