"""NPZ files as they come, sound and damaged."""

import io
import os
import tracemalloc
import zipfile

import numpy as np
import pytest

from dali_pipelines import DataError, LidarLoader
from python_ops.lidar.boxes import MEMBERS
from tests.support.compare import epoch
from tests.support.lidar import small_clip


@pytest.fixture(scope="module")
def clip():
    arrays = small_clip(0, 3)
    arrays["box_valid"][:, :2], arrays["box_is_moving"][:, :2] = [True, False], True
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
    "float flags": lambda clip: {
        "valid_mask": clip["valid_mask"].astype("f4"),
        "box_valid": clip["box_valid"].astype("f2"),
        "box_is_moving": clip["box_is_moving"].astype("f8"),
    },
    "float mask in fortran order": lambda clip: {
        "valid_mask": clip["valid_mask"].astype(">f2", "F")
    },
    "empty mask": lambda clip: {
        "valid_mask": np.array([]),
        "range_m": np.where(clip["valid_mask"], clip["range_m"], 0),
    },
    "NaN where there is no box": lambda clip: {
        name: np.where(clip["box_valid"].T, clip[name].T, np.nan).T
        for name in MEMBERS
        if name != "box_valid"
    },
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
        ({"valid_mask": np.full((3, 128, 1024), np.nan, "f2")}, "valid_mask holds nan"),
        ({"box_valid": np.full((3, 6), 0.5)}, "box_valid holds 0.5"),
        ({"box_is_moving": np.full((3, 6), np.nan)}, "box_is_moving holds nan"),
        ({"box_track_id": np.full((3, 6), 1.5)}, "box_track_id holds 1.5"),
        ({"box_track_id": np.full((3, 6), np.nan)}, "box_track_id holds nan"),
        ({"box_track_id": np.full((3, 6), 2**24 + 1, "f4")}, "whole numbers below 16777216"),
        ({"box_valid": np.array([])}, r"box_is_moving has shape \(3, 6\), but \(3, 0\)"),
        ({"box_is_moving": np.array([])}, r"box_is_moving has shape \(0,\)"),
    ],
)
def test_a_broken_contract_is_named(tmp_path, clip, change, message):
    with pytest.raises(DataError, match=f"clip.npz.*{message}"):
        load(save(tmp_path, clip | change))


@pytest.mark.parametrize("nothing", [[], [[], [], []], np.empty((0, 4, 4), int)])
def test_empty_lists_are_no_boxes(tmp_path, clip, nothing):
    clean = save(tmp_path / "c", clip | {name: clip[name][:, :0] for name in MEMBERS})
    assert load(save(tmp_path / "v", clip | dict.fromkeys(MEMBERS, nothing))) == load(clean)


@pytest.mark.parametrize(
    ("member", "value"),
    [
        ("hdmap", np.nan),
        ("hdmap", 1e39),  # It is infinite in float32.
        ("ray_directions", np.nan),
        ("pose_sensor_start_end", np.nan),
        ("box_object_to_world", -np.inf),
        ("box_lwh", np.nan),
        ("intensity", np.nan),
    ],
)
def test_nan_that_would_reach_the_batch_is_refused(tmp_path, clip, member, value):
    clip = clip | {"intensity": clip["hdmap"]}
    spoilt = clip[member].astype("f8")
    spoilt[1].flat[0] = value
    save(tmp_path, clip | {member: spoilt}, zipfile.ZIP_STORED)
    with pytest.raises(DataError, match=f"clip.npz: {member} .*NaN or infinity"):
        load(tmp_path, fields=["intensity"])


def test_nan_outside_the_window_or_replaced_by_map_does_no_harm(tmp_path, clip):
    spoilt = {name: clip[name].copy() for name in ("hdmap", "pose_sensor_start_end", "box_lwh")}
    for values in spoilt.values():
        values[2] = np.nan
    clean = load(save(tmp_path / "c", clip), train=False)
    assert load(save(tmp_path / "v", clip | spoilt), train=False) == clean

    def fill(sample, _):
        return sample | {"lidar_hdmap": np.nan_to_num(sample["lidar_hdmap"], nan=-1)}

    save(tmp_path / "v", clip | {"hdmap": spoilt["hdmap"]})
    (batch,) = LidarLoader(tmp_path / "v", frames=3, map=fill, device="cpu")
    assert batch["lidar_hdmap"][0, 0, 2].unique().tolist() == [-1]


def test_motion_in_map_coordinates_is_exact_from_float32_poses(tmp_path, clip):
    cos, sin, east, north = np.float32([0.6, 0.8, 400_000, 5_400_000]).tolist()
    poses = np.tile(np.eye(4, dtype="f4"), (3, 2, 1, 1))
    poses[..., :2, :] = [[cos, -sin, 0, east], [sin, cos, 0, north]]
    poses[:, 1, :2, 3] += [1.5, 2]  # 2.5 m straight ahead
    save(tmp_path, clip | {"pose_sensor_start_end": poses})
    (batch,) = LidarLoader(tmp_path, frames=1, device="cpu")
    expected = np.eye(4)
    expected[0, 3] = -2.5
    np.testing.assert_allclose(batch["pose_sensor_start_end"][0, 0], expected, 0, 1e-6)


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
