"""Masking, scaling and first-sweep doubling."""

from dataclasses import dataclass

import numpy as np
import torch

from dali_pipelines.engine.columns import Origin
from dali_pipelines.engine.graph_steps import GraphStep, Tensors
from dali_pipelines.engine.lazy_dali import fn, types
from dali_pipelines.engine.pipeline import Feeds, Inputs, Node
from python_ops.errors import Mismatch
from python_ops.lidar.clip import Mode
from python_ops.lidar.ranges import PANDAR_BOUNDS, normalize, scale_of
from python_ops.samples.sample import Empty, Sample


@dataclass(frozen=True)
class SweepGraph:
    """Takes "bits", (1, F, H, W) float32 ranges viewed as int32, and "mask", a byte for each.

    "sensor" is the nearest range, the farthest, and the scale. Read as int32, positive floats keep
    their order, and NaN and infinity lie above them all or below 0. So integer comparisons give
    validity, and no NaN reaches a multiplication.
    """

    tokenizer: bool

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        bits, mask = inputs.device("bits"), inputs.device("mask")
        if self.tokenizer:
            bits, mask = (fn.cat(node[:, 0:1], node, axis=1) for node in (bits, mask))
        sensor = inputs.host("sensor")
        bounds = fn.reinterpret(sensor, dtype=types.INT32)
        valid = (bits >= bounds[0]) & (bits <= bounds[1]) & (mask != 0)
        ranges = fn.reinterpret(bits * valid, dtype=types.FLOAT)
        validity = fn.cast(valid, dtype=types.FLOAT)
        video = (ranges - sensor[0]) * sensor[2] * validity - np.float32(1)
        if not self.tokenizer:
            return {"video": video}
        return {"video": video, "recon_target": fn.copy(video), "loss_mask": validity}


class SweepStep(GraphStep):
    def __init__(self, samples: list[Sample], mode: Mode, origin: Origin) -> None:
        self._ranges = [sample.fields["range_m"] for sample in samples]
        self._masks = [sample.fields["valid_mask"] for sample in samples]
        self._bounds = [
            sample.fields["sensor_depth_bounds"] if mode.any_sensor else PANDAR_BOUNDS
            for sample in samples
        ]
        self.size, self.shape = len(samples), (len(samples), *self._ranges[0].shape)
        self.graph: SweepGraph = SweepGraph(mode.tokenizer)
        for sample, ranges in zip(samples, self._ranges, strict=True):
            if ranges.shape != self.shape[1:]:
                cause = f"its range_m is {ranges.shape}, but its batch's first is {self.shape[1:]}"
                raise Mismatch(*origin(sample.draw.row), cause)

    def feeds(self) -> Feeds:
        return {
            "bits": [ranges.view(np.int32)[None] for ranges in self._ranges],
            "mask": [mask.view(np.uint8)[None] for mask in self._masks],
            "sensor": np.array([[*bounds, scale_of(bounds)] for bounds in self._bounds]),
        }

    def on_cpu(self, empty: Empty) -> Tensors:
        doubled, (count, frames, *sweep) = int(self.graph.tokenizer), self.shape
        keys = ("video", "recon_target", "loss_mask") if doubled else ("video",)
        shape = (count, 1, frames + doubled, *sweep)
        out = {key: empty(shape, np.float32) for key in keys}
        for row, (ranges, mask) in enumerate(zip(self._ranges, self._masks, strict=True)):
            valid = normalize(ranges, mask, self._bounds[row], out["video"][row, 0, doubled:])
            if doubled:
                out["video"][row, 0, 0] = out["video"][row, 0, 1]
                out["recon_target"][row] = out["video"][row]
                out["loss_mask"][row, 0, 0], out["loss_mask"][row, 0, 1:] = valid[0], valid
        return {key: torch.from_numpy(array) for key, array in out.items()}
