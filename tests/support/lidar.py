"""Small clips, and a plain NumPy reading of what their batch should hold."""

import numpy as np

from python_ops.synthetic.lidar import clip_arrays

SWEEP = (128, 1024)


def small_clip(seed=0, sweeps=4, boxes=6):
    """Quick to compress, with every kind of invalid return."""
    arrays, rng = clip_arrays(seed, sweeps, boxes), np.random.default_rng(seed)
    arrays["range_m"] = np.round(arrays["range_m"])
    odd = [np.nan, -np.nan, np.inf, -np.inf, -3, 0, 2.499, 2.5, 100, 100.1, 33.3]
    arrays["range_m"][:, 0, : len(odd)], arrays["valid_mask"][:, 0, : len(odd)] = odd, True
    arrays["ray_directions"] = np.round(arrays["ray_directions"] * 8 + seed % 2) / 8
    arrays["hdmap"][:, 1] = rng.uniform(-1, 1, (sweeps, 1024))
    arrays["pose_sensor_start_end"][..., :3, :] += rng.normal(0, 0.1, (sweeps, 2, 3, 4))
    arrays["pose_sensor_start_end"][..., :2, 3] += 4e6  # map coordinates, beyond float32
    arrays["box_track_id"] = rng.permuted(arrays["box_track_id"], axis=1)
    return arrays


def expected_sample(
    clip, start, frames, tokenizer=False, input_frames=None, hdmap=True, boxes=True, frame_stride=1
):
    window = slice(start, start + frames * frame_stride, frame_stride)
    ranges = clip["range_m"][window].astype(np.float32)
    grid, near, far = ranges.shape[1:], float(clip["min_range_m"]), float(clip["max_range_m"])
    valid = (
        (clip["valid_mask"][window] != 0) & np.isfinite(ranges) & (ranges >= near) & (ranges <= far)
    )
    video = np.where(valid, 2 * (ranges - near) / (far - near) - 1, -1).astype(np.float32)
    keys = {
        "sensor_dataset_id": np.int64(clip["sensor_dataset_id"]),
        "sensor_ray_directions": clip["ray_directions"].astype(np.float32),
        "sensor_depth_bounds": np.float32([near, far]),
        "window_start": np.int64(start),
    }
    if tokenizer:
        video, valid = (np.concatenate([x[:1], x])[None] for x in (video, valid))
        return keys | {
            "video": video,
            "recon_target": video.copy(),
            "loss_mask": valid.astype("f4"),
        }
    if input_frames is not None:
        video[input_frames:] = -1
    poses = clip["pose_sensor_start_end"][window].astype("f8")
    keys |= {
        "video": video[None],
        "lidar_hdmap": (clip["hdmap"][window].astype("f4") if hdmap else np.full_like(video, -1))[
            None
        ],
        "lidar_to_world": poses[:, 0].astype("f4"),
        "pose_sensor_start_end": (np.linalg.inv(poses[:, 1]) @ poses[:, 0]).astype("f4"),
        "fps": np.float32(clip["fps"] / frame_stride),
        "num_frames": np.int64(frames),
        "image_size": np.int64(grid),
        "padding_mask": np.zeros((1, *grid), "f4"),
        "t5_text_embeddings": np.zeros((512, 1024), "f4"),
        "t5_text_mask": np.eye(1, 512, dtype="f4")[0],
    }
    if boxes:
        names = "object_to_world", "lwh", "track_id", "valid"
        fields = {name: clip[f"box_{name}"][window] for name in names}
        moving = set(fields["track_id"][fields["valid"] & clip["box_is_moving"][window]].tolist())
        kept = [
            [n for n, track in enumerate(tracks) if present[n] and track in moving]
            for tracks, present in zip(fields["track_id"].tolist(), fields["valid"], strict=True)
        ]
        for name, values in fields.items():
            out = np.full((frames, 256, *values.shape[2:]), -(name == "track_id"), values.dtype)
            for sweep, slots in enumerate(kept):
                out[sweep, : len(slots)] = values[sweep, slots]
            keys[f"moving_box_{name}"] = out
    return keys


def assert_batch_follows_the_files(batch, root, frames, mode, added=()):
    lists = {"clip_name", "__key__", "data_type", "clip_path"}
    flag = "loss_mask_is_validity" if mode.get("tokenizer") else "is_preprocessed"
    assert batch[flag] is True
    for n, name in enumerate(batch["clip_path"]):
        expected = expected_sample(
            np.load(root / name), int(batch["window_start"][n]), frames, **mode
        )
        assert set(batch) == {*expected, *lists, *added, flag}
        assert batch["clip_name"][n] == batch["__key__"][n] == (root / name).stem
        assert batch["data_type"][n] == "lidar"
        for key, value in expected.items():
            got, value = batch[key][n].numpy(), np.asarray(value)
            assert (got.shape, got.dtype) == (value.shape, value.dtype), key
            np.testing.assert_allclose(got, value, 0, 1e-6, err_msg=key)
