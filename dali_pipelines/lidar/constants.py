"""The keys that are the same in every batch, made on the device."""

from typing import Any

import numpy as np
import torch

from python_ops.lidar.clip import CONTRACT, Mode
from python_ops.lidar.ranges import FARTHEST_M, NEAREST_M, SWEEP


def constants(mode: Mode, count: int, device: torch.device) -> dict[str, Any]:
    """Fresh tensors each time, because the caller may write to them."""

    def full(value: float, *shape: int, dtype: str = "float32") -> torch.Tensor:
        if device.type == "cuda":
            return torch.full((count, *shape), value, dtype=getattr(torch, dtype), device=device)
        # NumPy's zeros are untouched pages, which cost nothing until someone writes to them.
        array = np.zeros((count, *shape), dtype)
        if value:
            array[:] = value
        return torch.from_numpy(array)

    def pair(first: float, second: float, dtype: str) -> torch.Tensor:
        tensor = full(first, 2, dtype=dtype)
        tensor[:, 1] = second
        return tensor

    keys: dict[str, Any] = {
        "sensor_dataset_id": full(0, dtype="int64"),
        "sensor_depth_bounds": pair(NEAREST_M, FARTHEST_M, "float32"),
        "data_type": ["lidar"] * count,
    }
    if mode.tokenizer:
        return keys | {"loss_mask_is_validity": True}
    text_mask = full(0, 512)
    text_mask[:, 0] = 1
    if not mode.hdmap:
        keys["lidar_hdmap"] = full(-1, 1, mode.frames, *SWEEP)
    return keys | {
        "fps": full(CONTRACT["fps"]),
        "num_frames": full(mode.frames, dtype="int64"),
        "image_size": pair(*SWEEP, "int64"),
        "padding_mask": full(0, 1, *SWEEP),
        "t5_text_embeddings": full(0, 512, 1024),
        "t5_text_mask": text_mask,
        "is_preprocessed": True,
    }
