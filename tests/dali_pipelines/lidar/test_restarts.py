"""Later epochs start inflating near their window, and get the same sweeps."""

import os
import zipfile

import numpy as np
import pytest

from dali_pipelines import DataError, LidarLoader
from python_ops.lidar import restarts
from python_ops.synthetic.lidar import clip_arrays
from tests.support.compare import epoch

SWEEPS = 10


def save(folder, level=1, **changes):
    with zipfile.ZipFile(folder / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=level) as file:
        for name, array in (clip_arrays(0, SWEEPS) | changes).items():
            with file.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return save(tmp_path_factory.mktemp("clips"))


def from_the_start(folder):
    return {"verify": False, "cache_dir": folder / "empty"}


def load(root, **options):
    options = {"frames": 1, "samples_per_epoch": 16, "num_workers": 1, "device": "cpu", **options}
    with LidarLoader(root, **options) as loader:
        return epoch(loader)


@pytest.mark.parametrize(("level", "worker_type"), [(0, "thread"), (1, "process"), (6, "thread")])
def test_windows_equal_those_inflated_from_the_start(tmp_path, level, worker_type):
    save(tmp_path, level, hdmap=np.random.default_rng(0).random((SWEEPS, 128, 1024), "f4"))
    assert load(tmp_path, worker_type=worker_type) == load(tmp_path, **from_the_start(tmp_path))


def test_real_sweeps(tmp_path, real_data, private_cache):
    with np.load(real_data / "lidar/os1_128_three_sweeps.npz") as file:
        ranges = np.resize(file["range_mm"] / np.float32(1000), (SWEEPS, 128, 1024))
    save(tmp_path, 6, range_m=ranges.astype("f4"))
    assert load(tmp_path) == load(tmp_path, **from_the_start(tmp_path))
    (entry,) = private_cache.rglob("entries/restarts-*")
    assert any(restarts.load(entry.read_bytes()).values())


def test_later_reads_pass_over_most_of_the_file(root, tmp_path, monkeypatch):
    load(root)
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: sizes.append(args[1]) or pread(*args))
    load(root)
    near = sum(sizes)
    load(root, **from_the_start(tmp_path))
    assert near < 0.75 * (sum(sizes) - near)


def test_a_wrong_guess_at_a_block_is_not_kept_and_blames_no_file(root, tmp_path, monkeypatch):
    find = restarts.find_block
    monkeypatch.setattr(restarts, "find_block", lambda data: (find(data) or 0) + 1)
    assert load(root) == load(root, **from_the_start(tmp_path))


def test_damage_just_before_a_restart_is_found_by_the_first_read(root, tmp_path, private_cache):
    """The jump passes over the code that ends a block, so the CRC alone comes out right."""
    load(root, samples_per_epoch=1)
    (entry,) = private_cache.rglob("entries/restarts-*")
    info, content = (
        zipfile.ZipFile(root / "a.npz").getinfo("range_m.npy"),
        (root / "a.npz").read_bytes(),
    )
    restart = restarts.load(entry.read_bytes())[restarts.key_of(info)][0]
    last = info.header_offset + len(info.FileHeader()) + restart.taken - 1
    for bit in 0x10, 0x40, 0x80:
        damaged = content[:last] + bytes([content[last] ^ bit]) + content[last + 1 :]
        (tmp_path / "a.npz").write_bytes(damaged)
        with pytest.raises(DataError, match="range_m is damaged"):
            load(tmp_path, samples_per_epoch=1)


def test_damaged_restarts_in_the_cache_are_not_used(root, private_cache):
    expected = load(root)
    (entry,) = private_cache.rglob("entries/restarts-*")
    content = entry.read_bytes()
    history = next(iter(restarts.load(content).values()))[0].history
    entry.write_bytes(content.replace(history, bytes(len(history))))
    assert load(root) == expected


def test_restarts_of_other_content_are_not_used(root, tmp_path, private_cache):
    load(root)
    (entry,) = private_cache.rglob("entries/restarts-*")
    expected = load(save(tmp_path, **clip_arrays(1, SWEEPS)))
    (other,) = set(private_cache.rglob("entries/restarts-*")) - {entry}
    other.write_bytes(entry.read_bytes())
    assert load(tmp_path) == expected


def test_a_cache_without_room_gives_the_same(root):
    assert load(root, cache_max_bytes=1000) == load(root)
