"""Data packed by release 0.1.0 loads to the values that went into it.

`stored/packed_video/` and `stored/packed_clip.npz.xz` were written by `dali-pipelines pack` at
commit bcce352 and are never regenerated. The clip was compressed with xz afterwards. Commit
8c17b97 packs the same clip byte for byte, and wrote the shards in `stored/8c17b97/`.
"""

import lzma
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dali_pipelines import LidarLoader, VideoTextLoader
from python_ops.storage.tar import reading
from tests.release.data import LABELS, STORED, clip_arrays, painted

# Video, first frame, frames and text, as the manifest listed them. Video 1 has several rows.
ROWS = [
    (0, 0, 40, "red"),
    (1, 0, 10, "green left"),
    (2, 13, 9, "blue"),
    (1, 25, 15, "white up"),
    (3, 5, 20, ""),
    (1, 8, 6, "right"),
]


@pytest.mark.parametrize(
    ("manifest", "rows"),
    [
        (STORED / "packed_video/manifest.jsonl", ROWS),
        (None, sorted(ROWS, key=lambda row: row[0])),
    ],
    ids=["with the manifest", "shards alone"],
)
def test_packed_video_gives_each_row_its_frames_and_text(manifest, rows):
    shards = f"{STORED}/packed_video/shard-{{000000..000001}}.tar"
    options = {"labels": LABELS, "train": False, "device": "cpu"}
    with VideoTextLoader(manifest, tar_filepaths=shards, **options) as loader:
        for batch, (video, first, count, text) in zip(loader, rows, strict=True):
            frames, length, tokens, token_length = (tensor[0].numpy() for tensor in batch)
            assert length == count
            assert_array_equal(frames, painted(video, first, count), strict=True)
            assert "".join(LABELS[token] for token in tokens[:token_length]) == text


@pytest.mark.parametrize("listed", [True, False], ids=["with the manifest", "shards alone"])
def test_packed_sound_files_stay_with_their_rows(listed):
    """Row n came with a sawtooth of step 3 + n, and three rows share one video."""
    folder = STORED / "8c17b97/packed_video"
    rows = list(enumerate(ROWS)) if listed else sorted(enumerate(ROWS), key=lambda row: row[1][0])
    options = {"audio": True, "return_dict": True, "train": False, "device": "cpu"}
    manifest, shards = folder / "manifest.jsonl" if listed else None, f"{folder}/*.tar"
    with VideoTextLoader(manifest, tar_filepaths=shards, **options) as loader:
        for batch, (number, (video, first, count, text)) in zip(loader, rows, strict=True):
            assert_array_equal(batch["video"][0], painted(video, first, count))
            samples = np.arange(640 * first, 640 * (first + count)) * (3 + number) % 32749 - 16374
            assert_array_equal(batch["audio"][0] * 32768, samples)
            assert batch["text"] == [text]


def test_the_first_shard_index_gives_each_row_its_frames_and_text(tmp_path, monkeypatch):
    """`stored/index_v1/` is of `stored/packed_video/`, by 0.2.0. It is never regenerated."""
    shutil.copytree(STORED / "packed_video", tmp_path / "shards")
    shutil.copytree(STORED / "index_v1", tmp_path / "shards/.dali-index")
    monkeypatch.setattr(reading, "scan", None)
    options = {"return_dict": True, "train": False, "device": "cpu"}
    with VideoTextLoader(tmp_path / "shards/*.tar", **options) as loader:
        plan = loader.state_dict()["plan"]
        assert plan["rows"] == "6 rows in indexed shards, digest 6a3b72e22a2245c3be5034f6"
        rows = sorted(ROWS, key=lambda row: row[0])
        for batch, (video, first, count, text) in zip(loader, rows, strict=True):
            assert_array_equal(batch["video"][0], painted(video, first, count))
            assert batch["text"] == [text]


def test_video_that_was_encoded_again_gives_each_row_its_frames():
    folder = STORED / "8c17b97/reencoded_video"
    options = {"return_dict": True, "train": False, "device": "cpu"}
    shards = folder / "shard-000000.tar"
    with VideoTextLoader(folder / "manifest.jsonl", tar_filepaths=shards, **options) as loader:
        for batch, (video, first, count, text) in zip(loader, ROWS, strict=True):
            errors = batch["video"][0].numpy() - painted(video, first, count).astype(int)
            assert np.abs(errors).mean() < 5 and batch["text"] == [text]


@pytest.fixture(scope="module")
def packed_clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    (folder / "clip4.npz").write_bytes(
        lzma.decompress((STORED / "packed_clip.npz.xz").read_bytes())
    )
    return folder


@pytest.mark.parametrize("verify", [True, False], ids=["read whole", "window alone"])
def test_a_packed_clip_gives_its_windows(verify, packed_clips):
    clip = clip_arrays(4)
    options = {"frames": 2, "samples_per_epoch": 6, "verify": verify, "device": "cpu"}
    with LidarLoader(packed_clips, **options) as loader:
        batches = list(loader)
    starts = [int(batch["window_start"]) for batch in batches]
    assert len(set(starts)) > 1

    for batch, start in zip(batches, starts, strict=True):
        window = slice(start, start + 2)
        ranges, poses = clip["range_m"][window], clip["pose_sensor_start_end"][window]
        valid = clip["valid_mask"][window] & (ranges >= 2.5) & (ranges <= 100)
        expected = {
            "video": np.where(valid, 2 * (ranges - 2.5) / 97.5 - 1, -1)[None],
            "lidar_hdmap": clip["hdmap"][None, window],
            "sensor_ray_directions": clip["ray_directions"],
            "lidar_to_world": poses[:, 0],
            "pose_sensor_start_end": np.linalg.inv(poses[:, 1]) @ poses[:, 0],
        }
        for name, padding in {"object_to_world": 0, "lwh": 0, "track_id": -1, "valid": 0}.items():
            moving = clip[f"box_{name}"][window, 2]
            boxes = expected[f"moving_box_{name}"] = np.full(
                (2, 256, *moving.shape[1:]), padding, moving.dtype
            )
            boxes[:, 0] = moving
        assert batch["clip_name"] == ["clip4"]
        for key, values in expected.items():
            assert_allclose(batch[key].numpy(), values[None], rtol=0, atol=1e-6, err_msg=key)
