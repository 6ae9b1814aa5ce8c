"""From windows of sweeps to LiDARverse's batch."""

from dataclasses import dataclass
from typing import Any, TypedDict

import torch

from dali_pipelines.engine.job import Job
from dali_pipelines.engine.kind import Kind
from dali_pipelines.engine.stats import Stats
from dali_pipelines.lidar.constants import constants
from dali_pipelines.lidar.graph import SweepStep
from python_ops.lidar.dataset import LidarDataset


@dataclass
class LidarStats(Stats):
    """`Stats`, and what only the LiDAR loader counts."""

    verified: int = 0
    """Samples whose file was read whole, to check its CRCs."""
    from_cache: int = 0


class LidarBatch(TypedDict, total=False):
    """The keys of both modes. docs/lidar.md says which each has, and their shapes."""

    video: torch.Tensor
    sensor_ray_directions: torch.Tensor
    sensor_dataset_id: torch.Tensor
    sensor_depth_bounds: torch.Tensor
    window_start: torch.Tensor
    clip_name: list[str]
    clip_path: list[str]
    data_type: list[str]
    __key__: list[str]

    recon_target: torch.Tensor
    loss_mask: torch.Tensor
    loss_mask_is_validity: bool

    lidar_hdmap: torch.Tensor
    lidar_to_world: torch.Tensor
    pose_sensor_start_end: torch.Tensor
    moving_box_object_to_world: torch.Tensor
    moving_box_lwh: torch.Tensor
    moving_box_track_id: torch.Tensor
    moving_box_valid: torch.Tensor
    fps: torch.Tensor
    num_frames: torch.Tensor
    image_size: torch.Tensor
    padding_mask: torch.Tensor
    t5_text_embeddings: torch.Tensor
    t5_text_mask: torch.Tensor
    is_preprocessed: bool


class LidarKind(Kind):
    name, stats_type, small_batches = "lidar", LidarStats, True
    dataset: LidarDataset

    def batch(self, job: Job) -> dict[str, Any]:
        samples, collator, mode = job.samples, job.collator, self.dataset.mode
        tags = {  # These stay lists, even of numbers.
            name: [sample.fields.get(name) for sample in samples]
            for name in self.dataset.tag_names
            if name not in mode.fields
        }
        step = SweepStep(samples, mode, collator.origin)
        batch = collator.collate(samples, step, taken={*self.dataset.arrays, *tags})
        # A key of the samples, such as a text embedding from `map`, takes the constant's place.
        return tags | constants(mode, step.shape, collator.device) | batch
