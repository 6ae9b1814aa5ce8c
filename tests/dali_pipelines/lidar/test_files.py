"""NPZ files as they come, sound and damaged."""

import io
import os
import tracemalloc
import zipfile

import numpy as np
import pytest

from dali_pipelines import DataError, LidarLoader
from tests.support.compare import epoch
from tests.support.lidar import small_clip


@pytest.fixture(scope="module")
def clip():
    arrays = small_clip(0, 3)
    return arrays | {name: arrays[name].astype("f2").astype("f4") for name in ("range_m", "hdmap")}


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asarray(array), version)
    return file.getvalue()


def save(folder, arrays, method=zipfile.ZIP_DEFLATED, version=None):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / "clip.npz", "w", method, compresslevel=1) as file:
        for name, value in arrays.items():
            if value is not None:
                file.writestr(f"{name}.npy", value if type(value) is bytes else npy(value, version))
    return folder


def load(folder, **options):
    with LidarLoader(folder, **{"frames": 2, "seed": 1, "device": "cpu", **options}) as loader:
        return epoch(loader) + epoch(loader)


def each(change):
    return lambda clip: {name: change(np.asarray(value)) for name, value in clip.items()}


VARIANTS = {
    "float64": lambda clip: {
        n: clip[n].astype("f8") for n in ("range_m", "hdmap", "ray_directions")
    },
    "float16": lambda clip: {
        n: clip[n].astype("f2") for n in ("range_m", "hdmap", "ray_directions")
    },
    "big-endian": each(lambda array: array.astype(array.dtype.newbyteorder(">"))),
    "fortran": each(lambda array: array.copy("F")),
    "uint8 mask": lambda clip: {"valid_mask": clip["valid_mask"] * np.uint8(254)},
    "scalars": lambda _: {
        "dataset": np.bytes_("pandar"),
        "fps": np.float32([10]),
        "has_prepend": 0,
    },
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_load_as_the_clean_file(tmp_path, clip, name):
    assert load(save(tmp_path / "v", clip | VARIANTS[name](clip))) == load(
        save(tmp_path / "c", clip)
    )


def test_other_containers_load_as_the_clean_file(tmp_path, clip, monkeypatch):
    clean = load(save(tmp_path / "clean", clip))
    assert load(save(tmp_path / "bzip2", clip, zipfile.ZIP_BZIP2)) == clean
    assert load(save(tmp_path / "npy2", clip, zipfile.ZIP_STORED, (2, 0))) == clean
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 100)
        save(tmp_path / "zip64", clip)
    assert b"PK\x06\x06" in (tmp_path / "zip64" / "clip.npz").read_bytes()[-200:]
    assert load(tmp_path / "zip64") == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": "waymo"}, "dataset is 'waymo', but 'pandar'"),
        ({"fps": 20}, "fps is 20, but 10"),
        ({"has_prepend": True}, "has_prepend is True"),
        ({"dataset": np.array("pandar", object)}, "dataset is an object array"),
        ({"hdmap": None}, "no member hdmap"),
        ({"range_m": np.zeros((1, 128, 1024), "f4")}, "1 sweeps, but frames=2"),
        ({"range_m": np.zeros((3, 64, 1024), "f4")}, r"range_m has shape \(3, 64, 1024\)"),
        ({"range_m": np.zeros((3, 128, 1024), "u2")}, "range_m has dtype uint16"),
        ({"valid_mask": np.zeros((2, 128, 1024), bool)}, "valid_mask has shape"),
        ({"box_lwh": np.zeros((3, 2, 3))}, "box_lwh has shape"),
        ({"pose_sensor_start_end": np.zeros((3, 2, 4, 4))}, "no inverse"),
    ],
)
def test_a_broken_contract_is_named(tmp_path, clip, change, message):
    with pytest.raises(DataError, match=f"clip.npz.*{message}"):
        load(save(tmp_path, clip | change))


def test_a_huge_header_is_refused_without_allocating(tmp_path, clip):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": True, "shape": (10**5, 128, 1024)}
    np.lib.format.write_array_header_1_0(header, fields)
    save(tmp_path, clip | {"range_m": header.getvalue() + bytes(1000)})
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="range_m declares shape .100000"):
            load(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    with pytest.raises(DataError, match="max_sample_bytes"):
        load(save(tmp_path, clip), max_sample_bytes=10**6)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_flipped_byte_outside_the_window_is_found_unless_verify_is_off(tmp_path, clip, method):
    path, options = save(tmp_path, clip, method) / "clip.npz", {"frames": 1, "train": False}
    clean = load(tmp_path, **options)
    with zipfile.ZipFile(path) as file:
        info = file.getinfo("range_m.npy")
    data = bytearray(path.read_bytes())
    data[info.header_offset + info.compress_size - 100] ^= 0x55
    path.write_bytes(data)
    with pytest.raises(DataError, match="range_m is damaged"):
        load(tmp_path, **options)
    assert load(tmp_path, verify=False, **options) == clean


def test_a_damaged_ray_table_is_found_though_a_sound_one_had_its_crc(tmp_path, clip):
    path = save(tmp_path, clip) / "clip.npz"
    load(tmp_path, tokenizer=True)
    with zipfile.ZipFile(path) as file:
        info = file.getinfo("ray_directions.npy")
    data = bytearray(path.read_bytes())
    data[info.header_offset + info.compress_size - 100] ^= 0x55
    path.write_bytes(data)
    with pytest.raises(DataError, match="ray_directions is damaged"):
        load(tmp_path, tokenizer=True)


def test_later_reads_of_an_uncompressed_clip_take_only_the_window(tmp_path, monkeypatch):
    save(tmp_path, small_clip(0, 12), zipfile.ZIP_STORED)
    load(tmp_path, tokenizer=True)
    sizes, pread, preadv = [], os.pread, os.preadv
    monkeypatch.setattr(os, "preadv", lambda *a: sizes.append(len(a[1][0])) or preadv(*a))
    monkeypatch.setattr(os, "pread", lambda *args: sizes.append(args[1]) or pread(*args))
    with LidarLoader(tmp_path, frames=2, tokenizer=True, num_workers=1, prefetch=1) as loader:
        next(iter(loader))
    window = 2 * 5 * 128 * 1024
    assert window <= sum(sizes) < 2.1 * window  # this batch, and perhaps the one prefetched
