"""Masking, scaling and first-sweep doubling."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dali_pipelines.engine.columns import Origin
from dali_pipelines.engine.graph_steps import GraphStep, Tensors
from dali_pipelines.engine.lazy_dali import dali, fn, types
from dali_pipelines.engine.pipeline import Feeds, Inputs, Node
from python_ops.errors import Mismatch
from python_ops.lidar.clip import Mode
from python_ops.lidar.ranges import PANDAR_BOUNDS, normalize, scale_of
from python_ops.samples.sample import Empty, Sample


@dataclass(frozen=True)
class SweepGraph:
    """Takes "ranges", (F, H, W) float32, and "mask", a byte for each.

    "sensor" is the nearest range, the farthest, and the scale. The tokenizer's sweeps are put in
    "order". Each operator is a pass over the data, so there are as few as can be.
    """

    tokenizer: bool

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        ranges, mask = inputs.device("ranges", "FHW"), inputs.device("mask", "FHW")
        sensor = inputs.host("sensor")
        bounds = _bits(sensor)
        # Ranges that are too near wrap round, and so come out above those that are too far.
        in_bounds = _bits(ranges) - bounds[0] <= bounds[1] - bounds[0]
        valid = dali.math.min(in_bounds, mask)  # A stored bool may be any byte; this is 0 or 1.
        # As floats, NaN times 0 would stay NaN.
        beyond_nearest = fn.reinterpret(_bits(ranges - sensor[0]) * valid, dtype=types.FLOAT)
        video = beyond_nearest * sensor[2] - np.float32(1)
        if not self.tokenizer:
            return {"video": video}
        order = inputs.host("order")
        video, valid = (fn.sequence_rearrange(node, new_order=order) for node in (video, valid))
        loss_mask = fn.cast(valid, dtype=types.FLOAT)
        return {"video": video, "recon_target": fn.copy(video), "loss_mask": loss_mask}


def _bits(floats: Node) -> Node:
    """As uint32, floats from 0 up keep their order, and NaN and negative ones lie above them."""
    return fn.reinterpret(floats, dtype=types.UINT32)


class SweepStep(GraphStep):
    tolerance = 1e-6  # A GPU multiplies and adds without rounding in between.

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
        feeds: dict[str, Any] = {
            "ranges": self._ranges,
            "mask": [mask.view(np.uint8) for mask in self._masks],
            "sensor": np.abs([[*bounds, scale_of(bounds)] for bounds in self._bounds]),  # no -0.0
        }
        if self.graph.tokenizer:
            feeds["order"] = np.array([[0, *range(self.shape[1])]] * self.size, np.int32)
        return feeds

    def finish(self, outputs: Tensors) -> Tensors:
        return {key: sweeps.unsqueeze(1) for key, sweeps in outputs.items()}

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
