"""Memory that runs out, a disk that fails and a cache in trouble are no faults of the data."""

import errno
import gzip
import hashlib
import os
import resource
import shutil
import subprocess
import sys
import threading
import warnings
from contextlib import contextmanager

import msgspec
import numpy as np
import pytest

from dali_pipelines import DataError, VideoTextLoader
from dali_pipelines.engine.kind import Target
from python_ops import errors
from python_ops.errors import BadData, blame
from python_ops.plan.steps import first_draw
from python_ops.samples.loading import SampleLoader
from python_ops.storage.cache import Cache
from python_ops.workers import pickling
from tests.support.compare import epoch
from tests.support.kinds import KINDS, flat
from tests.support.servers import relocated
from tests.support.video import clips, loader_of, row, write_video

VIDEO = KINDS["video"]


def gzip_shards(kind, folder, sizes):
    data = kind.shards(folder, sizes)
    for path in folder.glob("*.tar"):
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    return data


@contextmanager
def limited(which, most):
    before = resource.getrlimit(which)
    resource.setrlimit(which, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(which, before)


@contextmanager
def failing(call, number, cache):
    """`os.<call>` fails with this errno on the files of the cache."""
    real = getattr(os, call)

    def fail(file, *rest, **options):
        path = os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else os.fspath(file)
        if path.startswith(str(cache)):
            raise OSError(number, os.strerror(number))
        return real(file, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, call, fail)
        yield


def check_blames_the_cache(caught, cache, number):
    assert not isinstance(caught.value, DataError)
    assert f"cache_dir {cache}" in str(caught.value) and caught.value.errno == number


def test_a_disk_that_fills_once_marks_no_shard_as_damaged(kind, tmp_path):
    options = {**gzip_shards(kind, tmp_path, [2, 2]), "cache_dir": tmp_path / ".cache"}
    with limited(resource.RLIMIT_FSIZE, 2000), pytest.raises(OSError) as caught:
        kind.open(**options, on_error="skip")
    check_blames_the_cache(caught, options["cache_dir"], errno.EFBIG)
    assert sorted(flat(kind.epoch_ids(kind.open(**options)))) == [0, 1, 2, 3]


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("far", [False, True])
@pytest.mark.parametrize(
    ("call", "number"),
    [
        ("pwrite", errno.ENOSPC),
        ("dup", errno.EDQUOT),
        ("replace", errno.EROFS),
        ("pread", errno.EIO),
        ("open", errno.EMFILE),
    ],
)
def test_no_fault_of_the_cache_is_skipped_or_stored(tmp_path, server, call, number, far, indexed):
    data, cache = gzip_shards(VIDEO, tmp_path, [2]), tmp_path / "cache"
    options = {**(relocated(data, tmp_path, server.url) if far else data), "cache_dir": cache}
    loader = VIDEO.open(**options, on_error="skip") if indexed else None
    shutil.rmtree(cache, ignore_errors=True)
    with failing(call, number, cache), pytest.raises(OSError) as caught:
        list(loader or VIDEO.open(**options, on_error="skip"))
    check_blames_the_cache(caught, cache, number)
    assert sorted(flat(VIDEO.epoch_ids(VIDEO.open(**options)))) == [0, 1]


def test_running_out_of_open_files_at_any_point_is_not_stored(tmp_path):
    (shard,) = gzip_shards(VIDEO, tmp_path, [2])["tar_filepaths"]
    options = {"tar_filepaths": shard, "min_duration": 0.1, "device": "cpu"}
    VideoTextLoader(None, **options)
    failures = 0
    for spare in range(14):
        options["cache_dir"] = tmp_path / f"cache{spare}"
        free = [os.dup(0) for _ in range(spare + 1)]
        for descriptor in free:
            os.close(descriptor)
        try:
            with limited(resource.RLIMIT_NOFILE, free[-1]):
                VideoTextLoader(None, **options)
        except OSError as error:
            assert error.errno == errno.EMFILE
            failures += 1
        assert len(clips(VideoTextLoader(None, **options))) == 2
    assert 4 < failures < 14


def test_a_fault_that_a_library_calls_damage_is_still_the_machines():
    def decode(number):
        with blame("a.mp4"):
            try:
                raise OSError(number, os.strerror(number))
            except OSError:
                raise BadData("is damaged") from None

    with pytest.raises(OSError, match="ulimit") as caught:
        decode(errno.EMFILE)
    try:
        raise caught.value
    except OSError:  # One that the caller is handling says nothing about a later sample.
        with pytest.raises(DataError, match="is damaged"):
            decode(errno.EINVAL)


@pytest.mark.parametrize("tarred", [False, True])
@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO, errno.ENOTCONN], ids=os.strerror)
def test_a_disk_that_denies_or_fails_is_never_skipped(kind, tmp_path, number, tarred):
    data = kind.shards(tmp_path, [2]) if tarred else {"data": kind.write(tmp_path, 2)}
    with kind.open(**data, on_error="skip", train=False) as loader:
        with failing("open", number, tmp_path), pytest.raises(OSError) as caught:
            list(loader)
        assert caught.value.errno == number and str(tmp_path) in str(caught.value)
        assert flat(kind.epoch_ids(loader)) == [0, 1]


def test_a_read_that_fails_inside_ffmpeg_is_not_taken_for_damage(tmp_path):
    """FFmpeg meets half of a file, as when a mount fails while it reads."""
    content = write_video(tmp_path / "a.mp4").read_bytes()
    (tmp_path / "a.mp4").write_bytes(content[: len(content) // 2])
    with loader_of(tmp_path, [row("a.mp4", 1)], on_error="skip") as loader:
        with failing("pread", errno.EIO, tmp_path), pytest.raises(OSError, match="Input/output"):
            list(loader)
        assert not list(loader) and len(loader.stats.skipped) == 1


def test_memory_that_runs_out_is_never_taken_for_damage(tmp_path):
    """FFmpeg's H.264 decoder says "invalid data" when it is refused a frame. A fresh process has
    no freed memory to draw on."""
    write_video(
        tmp_path / "a.mp4",
        2,
        images=[np.zeros((1440, 2560, 3), "u1")] * 2,
        options={"preset": "ultrafast"},
    )
    loader = loader_of(tmp_path, [row("a.mp4", 0.08)])
    given = SampleLoader(loader._kind.dataset, None, {}), first_draw(loader._planner.options, 0, 0)
    program = """
import pickle, resource, sys
loader, draw, route = pickle.load(sys.stdin.buffer)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for spare in range(16, 100, 4):
    resource.setrlimit(resource.RLIMIT_AS, (used + spare * 2**20, -1))
    try:
        loader.look(draw, route)
        print("loaded")
        break
    except Exception as error:
        print(type(error).__name__, error)
"""
    route = loader._kind.prepare(Target(loader.device, "never"), given[1])
    command, parcel = [sys.executable, "-c", program], pickling.dumps((*given, route))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output(command, input=parcel, env=environment).decode()
    *failures, last = output.splitlines()
    assert last == "loaded" and all(line.startswith("MemoryError while") for line in failures)
    assert any("is damaged" in line for line in failures)


def test_a_missing_file_is_skipped_though_memory_is_short(tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "_LARGEST_FRAME_BYTES", 2**60)
    loader = loader_of(tmp_path, [row("gone.mp4", 1)], on_error="skip")
    assert not list(loader) and "No such file" in loader.stats.skipped[0].cause


def test_what_the_first_release_stored_as_damage_is_not_trusted(tmp_path):
    data, entries = gzip_shards(VIDEO, tmp_path, [2]), tmp_path / "cache/cache-v1/entries"
    (shard,) = data["tar_filepaths"]
    status = shard.stat()
    key = (str(shard), f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    index = {"members": [], "damage": "the shard is cut off or not a tar: No space left on device"}
    entries.mkdir(parents=True)
    name = f"tar-{hashlib.sha256(repr(key).encode()).hexdigest()[:40]}"
    (entries / name).write_bytes(msgspec.msgpack.encode(index))
    assert len(list(VIDEO.open(**data, cache_dir=tmp_path / "cache"))) == 2


@pytest.mark.parametrize("kept", ["", "tar-", "video-"])
def test_copies_torn_by_a_power_cut_are_made_again(tmp_path, server, kept):
    data = gzip_shards(VIDEO, tmp_path, [3])
    options = {**relocated(data, tmp_path, server.url), "cache_dir": tmp_path / "cache"}
    VIDEO.open(**options)
    for entry in tmp_path.glob("cache/*/entries/*"):
        if not (kept and entry.name.startswith(kept)):
            entry.write_bytes(entry.read_bytes()[:20])
    assert epoch(VIDEO.open(**options)) == epoch(VIDEO.open(**data))


def test_a_file_larger_than_the_cache_is_never_skipped(tmp_path, server):
    write_video(tmp_path / "a.mp4")
    options = {"on_error": "skip", "cache_dir": tmp_path / "cache", "cache_max_bytes": 1000}
    loader = loader_of(tmp_path, [row(f"{server.url}/a.mp4", 1)], **options)
    for read in list, lambda loader: list(loader._outcomes()):  # The second is for `check`.
        with pytest.raises(ValueError, match=f"a.mp4.*cache_dir {tmp_path}.*cache_max_bytes"):
            read(loader)
    data = gzip_shards(VIDEO, tmp_path, [2])
    with pytest.raises(ValueError, match="shard0.tar.*cache_dir"):
        VIDEO.open(**data, **options)
    assert len(list(VIDEO.open(**data, cache_dir=tmp_path / "cache"))) == 2


def test_the_cache_may_be_deleted_over_and_over(tmp_path):
    done, cache = threading.Event(), Cache(str(tmp_path / "cache"), 500)

    def delete():
        while not done.is_set():
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)

    deleter = threading.Thread(target=delete)
    deleter.start()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for number in range(150):
                content = b"%100d" % number
                with cache.open("a", number, lambda out, c=content: out.write(c)) as entry:
                    assert entry.read() == content
                Cache(cache.folder, 500).offer("b", number, lambda out: out.write(b"x"))
                cache.temporary().close()
    finally:
        done.set()
        deleter.join()


@pytest.mark.parametrize("limit", ["above the cache", "above the room left", "of the disk"])
@pytest.mark.filterwarnings("ignore:.*takes no more")
def test_one_oversized_entry_does_not_stop_the_caching_of_others(tmp_path, limit):
    write_video(tmp_path / "a.mp4", 75, size=(32, 32))
    frame = 32 * 32 * 3
    rows = [row("a.mp4", 0.4), row("a.mp4", 3), *(row("a.mp4", 0.2, n / 5) for n in range(4))]
    room = frame * {"above the cache": 50, "above the room left": 80, "of the disk": 1000}[limit]
    loader = loader_of(tmp_path, rows, cache_decoded=True, cache_max_bytes=room, num_workers=1)
    with limited(resource.RLIMIT_FSIZE, 50 * frame if limit == "of the disk" else 2**30):
        first, second = clips(loader), clips(loader)
    assert loader.stats.decoded_by["cache"] == 5
    assert all(map(np.array_equal, first, second))


def test_a_full_cache_fills_again_once_it_has_been_deleted(tmp_path):
    cache = Cache(str(tmp_path / "cache"), 1000)
    for number in range(11):
        cache.offer("a", number, lambda out: out.write(bytes(100)))
    assert cache.full and not cache.has("a", 10)
    shutil.rmtree(tmp_path / "cache")
    cache.offer("a", 10, lambda out: out.write(bytes(100)))
    assert cache.has("a", 10)


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_a_cache_too_small_for_the_gzip_shards_warns_once(tmp_path, worker_type):
    options = {**gzip_shards(VIDEO, tmp_path, [3] * 4), "cache_dir": tmp_path / "cache"}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        expected = epoch(VIDEO.open(**options))
    copies = list(tmp_path.rglob("inflated-*"))
    room = int(2.5 * copies[0].stat().st_size)
    for copy in copies:  # The indexes stay, so that only the workers inflate.
        copy.unlink()
    with (
        pytest.warns(UserWarning, match="cache_dir .* too small.*gzip") as caught,
        VIDEO.using(worker_type).open(**options, cache_max_bytes=room) as loader,
    ):
        assert epoch(loader) == expected
    assert len(caught) == 1


def test_a_disk_that_takes_no_decoded_samples_only_warns_once(tmp_path):
    manifest, cache = VIDEO.write(tmp_path, 6), tmp_path / "cache"
    expected = epoch(VIDEO.open(manifest))
    loader = VIDEO.open(manifest, cache_dir=cache, cache_decoded=True)
    with (
        failing("pwrite", errno.ENOSPC, cache),
        pytest.warns(UserWarning, match="cache_dir .* No space left") as caught,
    ):
        assert epoch(loader) == expected
    assert len(caught) == 1
