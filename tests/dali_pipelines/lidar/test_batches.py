import numpy as np
import pytest

from dali_pipelines import DataError, LidarLoader, Source, build_loader, loader_config
from tests.support.compare import epoch
from tests.support.lidar import assert_batch_follows_the_files, small_clip

NAMES = ["a/x.1.npz", "a/y.npz", "b.npz"]
MODES = [
    {"tokenizer": True},
    {},
    {"input_frames": 1, "hdmap": False},
    {"input_frames": 0, "boxes": False},
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    (folder / "a").mkdir()
    (folder / "a" / "._y.npz").write_bytes(b"resource fork")
    for n, (name, save) in enumerate(zip(NAMES, [np.savez_compressed, np.savez] * 2, strict=False)):
        save(folder / name, **small_clip(n, 5, [0, 9, 300][n]), never_read=np.array([{}]))
    return folder


@pytest.mark.parametrize("rehearse", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_every_key_agrees_with_numpy(root, mode, rehearse):
    for verified in 3, 0:
        loader = LidarLoader(
            root, frames=3, batch_size=3, device="cpu", seed=verified, prefetch=1, **mode
        )
        loader._rehearse = rehearse
        (batch,) = loader
        assert (sorted(batch["clip_path"]), loader.stats.verified) == (NAMES, verified)
        assert_batch_follows_the_files(batch, root, 3, mode)
    if mode.get("tokenizer"):
        batch["video"].zero_()
        assert batch["recon_target"].any()


@pytest.mark.parametrize("mode", MODES[:2])
def test_the_graph_and_the_shortcut_are_equal(root, mode):
    shortcut, graph = (LidarLoader(root, frames=2, device="cpu", **mode) for _ in range(2))
    graph._rehearse = True
    assert epoch(graph) == epoch(shortcut)


@pytest.mark.parametrize("nearest", [-0.0, 0.3])
def test_the_graph_at_the_very_bounds_and_with_any_byte_for_true(tmp_path, nearest):
    clip, bounds = small_clip(0, 1), np.float32([nearest, 64.1])
    edges = [np.nextafter(bounds, -1), np.abs(bounds), np.nextafter(bounds, 99), [-1, np.nan]]
    clip["range_m"][0, 2:6, :8] = np.concatenate(edges)
    clip["valid_mask"].view(np.uint8)[0, 2:6] = [[1], [2], [255], [0]]
    np.savez(tmp_path / "a.npz", **clip | {"min_range_m": bounds[0], "max_range_m": bounds[1]})
    loader = LidarLoader(tmp_path, frames=1, tokenizer=True, any_sensor=True, device="cpu")
    loader._rehearse = True
    (batch,) = loader
    assert batch["loss_mask"][0, 0, 1, 4, :8].tolist() == [0, 1, 1, 1, 1, 0, 0, 0]
    assert_batch_follows_the_files(batch, tmp_path, 1, {"tokenizer": True})


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_clip_of_real_sweeps(tmp_path, real_data, mode):
    millimetres = np.load(real_data / "lidar" / "os1_128_three_sweeps.npz")["range_mm"]
    real = {"range_m": (millimetres / 1000).astype("f4"), "valid_mask": millimetres > 0}
    np.savez_compressed(tmp_path / "real.npz", **(small_clip(0, 3) | real))
    (batch,) = LidarLoader(tmp_path, frames=2, device="cpu", **mode)
    assert_batch_follows_the_files(batch, tmp_path, 2, mode)


def test_windows_are_uniform_in_training_and_first_otherwise(root):
    options = {"frames": 3, "tokenizer": True, "samples_per_epoch": 90, "batch_size": 5}
    starts = [n for batch in LidarLoader(root, **options) for n in batch["window_start"].tolist()]
    assert len(np.bincount(starts)) == 3 and np.bincount(starts).min() > 15
    (batch,) = LidarLoader([Source(root, tags={"city": "x"})], frames=3, train=False, batch_size=3)
    assert (batch["clip_path"], batch["window_start"].tolist()) == (NAMES, [0, 0, 0])
    assert batch["city"] == ["x"] * 3


def test_more_than_256_moving_boxes(tmp_path):
    for count in 256, 257:
        everything = dict.fromkeys(["box_valid", "box_is_moving"], np.ones((1, count), bool))
        np.savez(tmp_path / f"{count}.npz", **(small_clip(0, 1, count) | everything))
    batches = iter(LidarLoader(tmp_path, frames=1, train=False))
    assert next(batches)["moving_box_valid"].all()
    with pytest.raises(DataError, match="257.npz.*257 boxes.*256"):
        next(batches)


@pytest.mark.parametrize("mode", MODES[:2])
def test_batches_are_identical_from_the_decoded_cache(root, tmp_path, mode):
    plain = LidarLoader(root, frames=2, **mode)
    cached = LidarLoader(root, frames=2, cache_decoded=True, cache_dir=tmp_path, **mode)
    for _ in range(3):
        assert epoch(cached) == epoch(plain)
    assert cached.stats.from_cache == 2  # The third is uncompressed already.
    cached.close()
    for entry in tmp_path.rglob("decoded-*"):
        entry.write_bytes(entry.read_bytes()[:9999])
    assert epoch(cached) == epoch(plain)


def test_lidarverse_entry_points(root, monkeypatch):
    monkeypatch.setenv("LIDARVERSE_PAI_TRAIN_DATA", str(root))
    monkeypatch.delenv("LIDARVERSE_PAI_VAL_DATA", raising=False)
    config = loader_config(tokenizer=True)
    assert config.pop("_target_") == "dali_pipelines.build_loader"
    assert (config["frames"], config["root"], loader_config()["frames"]) == (8, str(root), 21)
    with pytest.warns(UserWarning, match="LIDARVERSE_PAI_VAL_DATA"):
        assert loader_config(validation=True)["root"] == "data/bidir_quick_start/nvidia_pai"
    config |= {"frames": 2, "validation": True}
    ranks = [build_loader(**config, global_rank=rank, world_size=2) for rank in range(2)]
    assert [[batch["clip_name"][0] for batch in rank] for rank in ranks] == [
        ["x.1", "b"],
        ["y", "b"],
    ]
