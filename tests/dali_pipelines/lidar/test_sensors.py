"""Clips of other sensors, and windows by `hop` and `frame_stride`."""

import numpy as np
import pytest

from dali_pipelines import DataError, LidarLoader, Source
from tests.support.cli import command
from tests.support.compare import epoch
from tests.support.kinds import flat, through_json, write_tar
from tests.support.lidar import assert_batch_follows_the_files, small_clip

# Subtracting this rounds the next float after 120 onto the same value as 120.
NEAR = float(np.float32(1 + 2**-18))


def clip_of(seed, sweeps, grid=(32, 600), near=NEAR, far=120.0, **scalars):
    clip, rng = small_clip(seed, sweeps), np.random.default_rng(seed)
    for name in "range_m", "valid_mask", "hdmap":
        clip[name] = clip[name][:, : grid[0], : grid[1]].copy()
    clip["ray_directions"] = clip["ray_directions"][: grid[0], : grid[1]]
    edges = np.float32([near, far])
    clip["range_m"][:, 1, :6] = flat(
        [edges, *(np.nextafter(edges, np.float32(n)) for n in (0, 999))]
    )
    clip["valid_mask"][:, 1, :6] = True
    other = {"dataset": "other", "sensor_dataset_id": 3, "fps": 20, **scalars}
    intensity = rng.integers(255, size=clip["range_m"].shape, dtype="u1")
    return clip | other | {"min_range_m": near, "max_range_m": far, "intensity": intensity}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sensors")
    pandar = small_clip(1, 5) | {"intensity": np.zeros((5, 128, 1024), "u1")}
    np.savez_compressed(folder / "a.npz", **clip_of(0, 12))
    np.savez_compressed(folder / "b.npz", **pandar)
    np.savez(folder / "c.npz", **clip_of(2, 7, near=0, far=60.5, sensor_dataset_id=4, fps=12.5))
    fortran = {"range_m": np.asfortranarray(clip_of(3, 6)["range_m"].astype(">f8"))}
    np.savez_compressed(folder / "d.npz", **clip_of(3, 6) | fortran)
    return folder


def opened(root, **options):
    return LidarLoader(root, **{"any_sensor": True, "frames": 3, "device": "cpu", **options})


def windows(loader):
    return [
        list(zip(batch["clip_name"], batch["window_start"].tolist(), strict=True))
        for batch in loader
    ]


@pytest.mark.parametrize("rehearse", [False, True])
@pytest.mark.parametrize(
    "mode",
    [{"tokenizer": True}, {}, {"frame_stride": 2}, {"frame_stride": 2, "input_frames": 2}],
)
def test_two_sensors_in_one_folder_agree_with_numpy(root, mode, rehearse):
    loader = opened(root, batch_size=3, fields=["intensity"], **mode)
    loader._rehearse = rehearse
    for _ in range(2):  # The second epoch reads from restarts.
        batches = list(loader)
        assert [sorted(batch["clip_name"]) for batch in batches] == [["a", "c", "d"], ["b"]]
        for batch in batches:
            assert_batch_follows_the_files(batch, root, 3, mode, added=["intensity"])
            names, starts = batch["clip_path"], batch["window_start"]
            for name, start, found in zip(names, starts, batch["intensity"], strict=True):
                whole = np.load(root / name)["intensity"]
                assert np.array_equal(found, whole[start :: mode.get("frame_stride", 1)][:3])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"hop": 4}, {"a": [0, 4, 8], "b": [0], "c": [0, 4], "d": [0]}),
        ({"hop": 2, "frame_stride": 2}, {"a": [0, 2, 4, 6], "b": [0], "c": [0, 2], "d": [0]}),
    ],
)
@pytest.mark.parametrize("train", [False, True])
def test_hop_makes_every_window_a_sample(root, options, expected, train):
    loader = opened(root, train=train, batch_size=2, tokenizer=True, **options)
    mode = {"tokenizer": True, "frame_stride": options.get("frame_stride", 1)}
    for batch in (batches := list(loader)):
        assert_batch_follows_the_files(batch, root, 3, mode)
    assert len(batches) == len(loader)
    assert sorted(flat(windows(batches))) == [(c, n) for c in expected for n in expected[c]]


def test_the_default_sensor_with_hop_and_stride(root):
    loader = LidarLoader(root / "b.npz", frames=2, hop=2, frame_stride=2, train=False, batch_size=2)
    (batch,) = loader
    assert (batch["window_start"].tolist(), batch["fps"].tolist()) == ([0, 2], [5, 5])
    assert_batch_follows_the_files(batch, root, 2, {"frame_stride": 2})


def test_grids_stay_apart_across_sources_shards_and_a_resume(root, tmp_path):
    shard = write_tar(tmp_path / "s.tar", {n: (root / n).read_bytes() for n in ("b.npz", "c.npz")})
    sources = [Source(root / "a.npz"), Source(shard)]
    options = {"hop": 1, "batch_size": 4, "tokenizer": True}
    first = opened(sources, **options)
    next(batches := iter(first))
    state, rest = through_json(first.state_dict()), epoch(batches)
    second = opened(sources, **options)
    second.load_state_dict(state)
    assert epoch(second) == rest
    assert all(len({name == "b" for name, _ in batch}) == 1 for batch in windows(second))
    with pytest.raises(ValueError, match="hop was 1 and is 2"):
        opened(sources, **options | {"hop": 2}).load_state_dict(state)


def test_the_error_for_another_sensor_names_the_option(root, tmp_path):
    np.savez(tmp_path / "grid.npz", **small_clip(0, 3) | {"range_m": np.ones((3, 64, 1024), "f4")})
    for path in root / "a.npz", tmp_path / "grid.npz":
        with pytest.raises(DataError, match=f"{path.name}.*any_sensor=True"):
            list(LidarLoader(path, frames=3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"min_range_m": 130}, "not 0 <= min < max"),
        ({"max_range_m": np.nan}, "max_range_m is nan"),
        ({"fps": 0}, "fps is 0"),
        ({"sensor_dataset_id": "ouster"}, "sensor_dataset_id is 'ouster'"),
        ({"has_prepend": True}, "has_prepend is True"),
        ({"ray_directions": np.ones((64, 600, 3))}, "ray_directions has shape"),
        ({"range_m": np.ones((2, 32, 600))}, "has 2 sweeps"),
        ({"range_m": np.ones((3, 0, 600))}, "sweeps are empty"),
        ({"range_m": np.ones(3)}, "range_m has shape"),
    ],
)
def test_a_bad_clip_is_one_bad_sample(tmp_path, change, message):
    np.savez(tmp_path / "bad.npz", **clip_of(0, 3) | change)
    np.savez(tmp_path / "good.npz", **clip_of(0, 4))
    (tmp_path / "junk.npz").write_bytes(b"junk")
    loader = opened(tmp_path, hop=1, train=False, on_error="skip")
    assert flat(windows(loader)) == [("good", 0), ("good", 1)]
    assert [message in error.cause for error in loader.stats.skipped] == [True, False]


def test_a_clip_that_has_changed_is_surveyed_again(tmp_path):
    for sweeps in 3, 5:
        np.savez(tmp_path / "a.npz", **clip_of(0, sweeps))
        loader = opened(tmp_path, hop=1, train=False)
        assert len(loader) == sweeps - 2
    np.savez(tmp_path / "a.npz", **clip_of(0, 4))
    with pytest.raises(DataError, match="fewer than when the loader was built"):
        list(loader)


def test_check_counts_each_clip_once_at_its_own_rate(root):
    settings = flat(("--set", each) for each in ("any_sensor=true", "hop=1", "frames=3"))
    report = command("check", root, "--json", *settings)
    assert report["hours"] * 3600 == pytest.approx(12 / 20 + 5 / 10 + 7 / 12.5 + 6 / 20)
