"""PyTorch loaders on NVIDIA DALI for video with transcripts, speech and LiDAR sweeps."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dali_pipelines.config.dispatch import from_config
    from dali_pipelines.duplex.kind import DuplexBatch, DuplexStats
    from dali_pipelines.duplex.loader import DuplexLoader
    from dali_pipelines.engine.source import Source
    from dali_pipelines.engine.stats import Stats
    from dali_pipelines.integrations.nemo import DataModule
    from dali_pipelines.lidar.kind import LidarBatch, LidarStats
    from dali_pipelines.lidar.lidarverse import build_loader, loader_config
    from dali_pipelines.lidar.loader import LidarLoader
    from dali_pipelines.loader import Loader
    from dali_pipelines.speech.kind import SpeechBatch, SpeechStats
    from dali_pipelines.speech.loader import SpeechLoader
    from dali_pipelines.speech.logmel import LogMel
    from dali_pipelines.video.buckets import Bucket
    from dali_pipelines.video.kind import VideoBatch, VideoStats
    from dali_pipelines.video.loader import VideoTextLoader
    from dali_pipelines.video.transform import VideoTransform
    from python_ops.errors import DataError

__version__ = "0.2.0"
__all__ = [
    "Bucket",
    "DataError",
    "DataModule",
    "DuplexBatch",
    "DuplexLoader",
    "DuplexStats",
    "LidarBatch",
    "LidarLoader",
    "LidarStats",
    "Loader",
    "LogMel",
    "Source",
    "SpeechBatch",
    "SpeechLoader",
    "SpeechStats",
    "Stats",
    "VideoBatch",
    "VideoStats",
    "VideoTextLoader",
    "VideoTransform",
    "build_loader",
    "from_config",
    "loader_config",
]
if importlib.util.find_spec("lightning") is None:  # or `import *` would fail
    __all__.remove("DataModule")

# Imported on first use: torch and DALI take seconds to load.
_HOMES = {
    "Bucket": "dali_pipelines.video.buckets",
    "DataError": "python_ops.errors",
    "DataModule": "dali_pipelines.integrations.nemo",
    "DuplexBatch": "dali_pipelines.duplex.kind",
    "DuplexLoader": "dali_pipelines.duplex.loader",
    "DuplexStats": "dali_pipelines.duplex.kind",
    "LidarBatch": "dali_pipelines.lidar.kind",
    "LidarLoader": "dali_pipelines.lidar.loader",
    "LidarStats": "dali_pipelines.lidar.kind",
    "Loader": "dali_pipelines.loader",
    "LogMel": "dali_pipelines.speech.logmel",
    "Source": "dali_pipelines.engine.source",
    "SpeechBatch": "dali_pipelines.speech.kind",
    "SpeechLoader": "dali_pipelines.speech.loader",
    "SpeechStats": "dali_pipelines.speech.kind",
    "Stats": "dali_pipelines.engine.stats",
    "VideoBatch": "dali_pipelines.video.kind",
    "VideoStats": "dali_pipelines.video.kind",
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
