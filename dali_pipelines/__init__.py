"""PyTorch loaders on NVIDIA DALI for video with transcripts, duplex speech and LiDAR sweeps."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dali_pipelines.config.dispatch import from_config
    from dali_pipelines.duplex.loader import DuplexLoader
    from dali_pipelines.engine.source import Source
    from dali_pipelines.lidar.lidarverse import build_loader, loader_config
    from dali_pipelines.lidar.loader import LidarLoader
    from dali_pipelines.video.loader import VideoTextLoader
    from dali_pipelines.video.transform import VideoTransform
    from python_ops.errors import DataError

__all__ = [
    "DataError",
    "DuplexLoader",
    "LidarLoader",
    "Source",
    "VideoTextLoader",
    "VideoTransform",
    "build_loader",
    "from_config",
    "loader_config",
]

# Imported on first use: torch and DALI take seconds to load.
_HOMES = {
    "DataError": "python_ops.errors",
    "DuplexLoader": "dali_pipelines.duplex.loader",
    "LidarLoader": "dali_pipelines.lidar.loader",
    "Source": "dali_pipelines.engine.source",
    "VideoTextLoader": "dali_pipelines.video.loader",
    "VideoTransform": "dali_pipelines.video.transform",
    "build_loader": "dali_pipelines.lidar.lidarverse",
    "from_config": "dali_pipelines.config.dispatch",
    "loader_config": "dali_pipelines.lidar.lidarverse",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
