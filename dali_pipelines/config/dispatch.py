"""From a configuration as users have it to the loader that it describes."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig

from dali_pipelines.config.block import Block, read_yaml
from dali_pipelines.config.nemo_lhotse import duplex_loader
from dali_pipelines.config.nemo_video import video_loader
from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.lidar.lidarverse import build_loader


def from_config(config: Any, **overrides: Any) -> BaseLoader:
    """The loader for a NeMo data block or for `loader_config`'s dict.

    Args:
        config: A YAML path, a dict or an OmegaConf node. Of a whole NeMo config, `train_ds` is
            used, or `validation_ds` with `train=False`.
        overrides: Keys of the block or arguments of the loader, such as `tokenizer`.

    Raises:
        ValueError: A key is not supported and may change the data.
    """
    root = read_yaml(config) if isinstance(config, str | os.PathLike) else config
    Block(root)  # refuses what is no mapping
    node, section, model = _find_block(root, overrides.get("train", True))
    name = str(node._key()) if isinstance(node, DictConfig) else ""
    train = not name.startswith(("validation", "test"))
    block = Block(node, overrides)
    if block.has("cuts_path", "shar_path", "input_cfg"):
        return duplex_loader(block, section, model, train)
    if "manifest_filepath" in {*node, *overrides}:
        return video_loader(block, model, train)
    if block.has("root"):
        target = block.take("_target_", "build_loader")
        if not str(target).endswith("build_loader"):
            raise ValueError(f"the config's _target_={target!r} is not dali_pipelines.build_loader")
        return build_loader(
            **(block.take_all(*(key for key in node if key != "_target_")) | block.overrides)
        )
    raise ValueError(
        "the config names no data: it needs manifest_filepath (video), cuts_path, shar_path or "
        f"input_cfg (duplex), or root (LiDAR), but its keys are {list(node)}"
    )


def _find_block(root: Any, train: bool) -> tuple[Any, Any, Any]:
    """The data block, the section that holds it, and the model's section."""
    model = root.get("model")
    for name in ("train_ds",) if train else ("validation_ds", "train_ds"):
        for section in root, root.get("data"), model:
            if isinstance(section, Mapping) and section.get(name) is not None:
                if name == "train_ds" and not train:
                    warnings.warn("the config has no validation_ds: reading train_ds", stacklevel=3)
                return section[name], section, model if isinstance(model, Mapping) else section
    # A block taken from an OmegaConf tree still knows the settings around it.
    section = root._get_parent() if isinstance(root, DictConfig) else None
    if isinstance(section, DictConfig):
        top: Any = section._get_root()
        return root, section, top.get("model")
    return root, None, None
