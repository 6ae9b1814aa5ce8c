"""The two entry points that LiDARverse's trainers call."""

import os
import warnings
from typing import Any

import yaml
from omegaconf import DictConfig

from dali_pipelines.lidar.loader import LidarLoader
from python_ops import arguments

_QUICK_START = "data/bidir_quick_start/nvidia_pai"


class _Config(DictConfig, dict):  # type: ignore[misc]
    """An OmegaConf node, as LiDARverse's is, that still passes for the dict it has been here.

    A dict with attributes would not do: OmegaConf takes no subclass of dict into a config.
    """

    def __init__(self, content: dict[str, Any]) -> None:
        DictConfig.__init__(self, content, flags={"allow_objects": True})
        dict.update(self, content)  # `json` looks there to see whether it is empty.

    def __ior__(self, other: Any) -> "_Config":
        """OmegaConf 2.3 has none, and dict's would change nothing that is ever read."""
        self.update(other)
        return self

    def __reduce__(self) -> tuple:
        return _Config, (dict(self),)


for _dumper in yaml.Dumper, yaml.SafeDumper:
    _dumper.add_representer(_Config, lambda dumper, config: dumper.represent_dict(dict(config)))


def build_loader(
    root: Any,
    frames: int = 21,
    tokenizer: bool = False,
    validation: bool = False,
    num_workers: int | None = 2,
    batch_size: int = 1,
    **options: Any,
) -> LidarLoader:
    """A `LidarLoader` whose ranks take equally many steps, in validation too."""
    defaults: dict[str, Any] = {
        "train": not arguments.flag("validation", validation),
        "even_steps": True,
    }
    return LidarLoader(
        root,
        frames=frames,
        tokenizer=tokenizer,
        num_workers=num_workers,
        batch_size=batch_size,
        **(defaults | options),
    )


def loader_config(*, tokenizer: bool = False, validation: bool = False) -> dict[str, Any]:
    """`build_loader`'s arguments, with a Hydra `_target_`, as keys and as attributes.

    The root comes from `LIDARVERSE_PAI_TRAIN_DATA`, or for validation `LIDARVERSE_PAI_VAL_DATA`.
    """
    variable = (
        f"LIDARVERSE_PAI_{'VAL' if arguments.flag('validation', validation) else 'TRAIN'}_DATA"
    )
    root = os.environ.get(variable)
    if validation and not root:
        warnings.warn(
            f"{variable} is not set, so validation reads {_QUICK_START}, which is also the default "
            "for training",
            stacklevel=2,
        )
    settings = {
        "_target_": "dali_pipelines.build_loader",
        "root": root or _QUICK_START,
        "frames": 8 if arguments.flag("tokenizer", tokenizer) else 21,
        "tokenizer": tokenizer,
        "validation": validation,
        "num_workers": 2,
        "batch_size": 1,
    }
    return _Config(settings)
