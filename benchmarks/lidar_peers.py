"""`np.load` and NumPy in a DataLoader, and inflation that throws the bytes away."""

import random
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from isal import igzip_lib

from benchmarks import peers
from benchmarks.trial import Batches

_SWEEP_BYTES = {"range_m": 4 << 17, "valid_mask": 1 << 17, "hdmap": 4 << 17}


def _sample(
    path: Path, frames: int, tokenizer: bool, train: bool, whole: bool
) -> dict[str, np.ndarray]:
    """`whole` inflates every member, as LiDARverse's loader does, not only those needed."""
    with np.load(path) as file:
        clip = dict(file) if whole else file
        ranges = clip["range_m"]
        start = random.randint(0, len(ranges) - frames) if train else 0
        window = np.array([start] * tokenizer + list(range(start, start + frames)))
        ranges = ranges[window]
        valid = clip["valid_mask"][window] & (ranges >= 2.5) & (ranges <= 100)
        video = np.where(valid, (ranges - 2.5) * np.float32(2 / 97.5) - 1, np.float32(-1))[None]
        sample = {"video": video, "sensor_ray_directions": clip["ray_directions"]}
        if tokenizer:
            return sample | {"recon_target": video.copy(), "loss_mask": valid[None].astype("f4")}
        poses = clip["pose_sensor_start_end"][window]
        sample |= {
            "lidar_hdmap": clip["hdmap"][window][None],
            "lidar_to_world": poses[:, 0].astype("f4"),
            "pose_sensor_start_end": (np.linalg.inv(poses[:, 1]) @ poses[:, 0]).astype("f4"),
            "padding_mask": np.zeros((1, 128, 1024), "f4"),
            "t5_text_embeddings": np.zeros((512, 1024), "f4"),
        }
        names = "object_to_world", "lwh", "track_id", "valid"
        boxes = {name: clip[f"box_{name}"][window] for name in names}
        moving = boxes["track_id"][boxes["valid"] & clip["box_is_moving"][window]]
    kept = boxes["valid"] & np.isin(boxes["track_id"], moving)
    for name, values in boxes.items():
        packed = np.full((frames, 256, *values.shape[2:]), -(name == "track_id"), values.dtype)
        packed[np.arange(256) < kept.sum(1, keepdims=True)] = values[kept]
        sample[f"moving_box_{name}"] = packed
    return sample


def load(
    folder: str, frames: int, tokenizer: bool, whole: bool, train: bool = True, **loading: Any
) -> Batches:
    paths = sorted(Path(folder).glob("*.npz"))

    def batch(number: int) -> tuple[float, dict]:
        sample = _sample(paths[number % len(paths)], frames, tokenizer, train, whole)
        return 1, {key: torch.from_numpy(value[None]) for key, value in sample.items()}

    return peers.data_loader(batch, **loading)


def bare(folder: str, frames: int, tokenizer: bool, workers: int) -> Batches:
    """ISA-L on the sweeps' members, up to the end of a random window."""
    clips = [(path, zipfile.ZipFile(path).NameToInfo) for path in Path(folder).glob("*.npz")]

    def inflate(number: int) -> int:
        path, members = clips[number % len(clips)]
        stop = random.randint(frames, members["range_m.npy"].file_size // _SWEEP_BYTES["range_m"])
        with path.open("rb", buffering=0) as file:
            for name in list(_SWEEP_BYTES)[: 3 - tokenizer]:
                file.seek(members[f"{name}.npy"].header_offset + 26)
                file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
                inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_DEFLATE)
                left = stop * _SWEEP_BYTES[name]
                while left:
                    data = file.read(1 << 18) if inflater.needs_input else b""
                    left -= len(inflater.decompress(data, min(left, 1 << 19)))
        return 1

    return peers.bare(inflate, workers, 1)
