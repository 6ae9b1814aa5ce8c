"""Clips of a drive down a street, which compress about as real ones do."""

from pathlib import Path
from typing import Any

import numpy as np

from python_ops.lidar.ranges import SWEEP
from python_ops.lidar.sensor import PANDAR


def ray_directions() -> np.ndarray:
    up = np.radians(np.linspace(15, -25, SWEEP[0]))[:, None]
    around = np.linspace(np.pi, -np.pi, SWEEP[1], endpoint=False)
    parts = np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up) + 0 * around
    return np.stack(parts, axis=-1).astype(np.float32)


def clip_arrays(seed: int, sweeps: int = 21, boxes: int = 12) -> dict[str, Any]:
    rng, rays = np.random.default_rng(seed), ray_directions()
    half_width, bays = rng.uniform(7, 14), rng.uniform(0, 4, 64)
    ranges = np.empty((sweeps, *SWEEP), np.float32)
    with np.errstate(divide="ignore"):
        ground = np.where(rays[..., 2] < 0, -1.9 / rays[..., 2], np.inf)
        sideways = np.minimum(1 / np.abs(rays[..., 1]), 1e3)
    for sweep, out in enumerate(ranges):
        along = (half_width * sideways * rays[..., 0] + sweep) // 6
        wall = (half_width + bays[along.astype(int) % len(bays)]) * sideways
        out[:] = np.minimum(np.minimum(ground, wall), 200) + rng.normal(0, 0.02, SWEEP)
    valid = (ranges < 120) & (rng.random(ranges.shape, np.float32) > 0.12)
    poses = np.tile(np.eye(4), (sweeps, 2, 1, 1))
    poses[..., 0, 3] = np.arange(sweeps)[:, None] + [0, 1]
    to_world = np.tile(np.eye(4, dtype=np.float32), (sweeps, boxes, 1, 1))
    to_world[..., :2, 3] = rng.uniform(-6, 6, (boxes, 2)) * [6, 1]
    lanes = (np.abs(ground * np.abs(rays[..., 1]).clip(1e-6) - 2) < 0.2) * 2.0 - 1
    return {
        **PANDAR,
        "range_m": ranges * valid,
        "valid_mask": valid,
        "ray_directions": rays,
        "hdmap": np.tile(lanes.astype(np.float32), (sweeps, 1, 1)),
        "pose_sensor_start_end": poses,
        "box_object_to_world": to_world,
        "box_lwh": np.tile(rng.uniform(1.5, 4.5, (boxes, 3)).astype(np.float32), (sweeps, 1, 1)),
        "box_valid": rng.random((sweeps, boxes)) < 0.8,
        "box_is_moving": rng.random((sweeps, boxes)) < 0.15,
        "box_track_id": np.tile(rng.permutation(boxes) + 100, (sweeps, 1)),
    }


def write_clips(folder: Path, count: int = 4, sweeps: int = 21) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        np.savez_compressed(folder / f"clip{number}.npz", **clip_arrays(number, sweeps, 8 + number))
    return folder
