"""Masking, scaling and first-sweep doubling on the device."""

from dataclasses import dataclass

import numpy as np
from nvidia.dali import fn, types

from dali_pipelines.engine.graph import Inputs, Node
from python_ops.lidar.ranges import FARTHEST_BITS, NEAREST_BITS, NEAREST_M, SCALE


@dataclass(frozen=True)
class SweepGraph:
    """Takes "bits", the float32 ranges viewed as int32, and "mask", a byte for each."""

    tokenizer: bool

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        bits, mask = inputs.device("bits"), inputs.device("mask")
        if self.tokenizer:
            bits, mask = (fn.cat(node[0:1], node, axis=0) for node in (bits, mask))
        valid = (bits >= int(NEAREST_BITS)) & (bits <= int(FARTHEST_BITS)) & (mask != 0)
        ranges = fn.reinterpret(bits * valid, dtype=types.FLOAT)
        validity = fn.cast(valid, dtype=types.FLOAT)
        video = (ranges - np.float32(NEAREST_M)) * SCALE * validity - np.float32(1)
        return {"video": video, "loss_mask": validity} if self.tokenizer else {"video": video}
