"""The keys that are the same in every batch, made on the device."""

from typing import Any

import numpy as np
import torch

from python_ops.lidar.clip import Mode
from python_ops.lidar.ranges import FARTHEST_M, NEAREST_M
from python_ops.lidar.sensor import PANDAR


def constants(mode: Mode, shape: tuple[int, ...], device: torch.device) -> dict[str, Any]:
    """For ranges of `shape`, (B, F, H, W). Fresh each time, as the caller may write to them."""
    count, frames, *sweep = shape

    def full(value: float, *shape: int, dtype: str = "float32", first: Any = None) -> torch.Tensor:
        """With `first`, each row begins with that value."""
        if on_gpu := device.type == "cuda":
            array: Any = torch.zeros((count, *shape), dtype=getattr(torch, dtype), device=device)
        else:  # NumPy's zeros are untouched pages, which cost nothing until someone writes to them.
            array = np.zeros((count, *shape), dtype)
        if value:
            array[:] = value
        if first is not None:
            array[:, 0] = first
        return array if on_gpu else torch.from_numpy(array)

    keys: dict[str, Any] = {
        "sensor_dataset_id": full(0, dtype="int64"),
        "sensor_depth_bounds": full(FARTHEST_M, 2, first=NEAREST_M),
        "data_type": ["lidar"] * count,
    }
    if mode.tokenizer:
        return keys | {"loss_mask_is_validity": True}
    if not mode.hdmap:
        keys["lidar_hdmap"] = full(-1, 1, frames, *sweep)
    return keys | {
        "fps": full(PANDAR["fps"] / mode.stride),
        "num_frames": full(frames, dtype="int64"),
        "image_size": full(sweep[1], 2, dtype="int64", first=sweep[0]),
        "padding_mask": full(0, 1, *sweep),
        "t5_text_embeddings": full(0, 512, 1024),
        "t5_text_mask": full(0, 512, first=1),
        "is_preprocessed": True,
    }
