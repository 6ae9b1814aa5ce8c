"""From a configuration as users have it to the loader that it describes."""

import warnings
from collections.abc import Mapping
from typing import Any

from dali_pipelines.config.block import ConfigBlock, unquoted
from dali_pipelines.config.location import Location, find_block, locate, open_config
from dali_pipelines.config.nemo_lhotse import lhotse_loader
from dali_pipelines.config.nemo_manifest import names_speech, speech_loader, video_loader
from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.lidar.lidarverse import build_loader

_LIDAR_TEXTS = ("root", "cache_dir", "fields", "device")


def from_config(config: Any, **overrides: Any) -> BaseLoader:
    """The loader for a NeMo data block or for `loader_config`'s dict.

    Args:
        config: A YAML path, a dict or an OmegaConf node. Of a whole NeMo config, `train_ds` is
            used, or `validation_ds` with `train=False`. An entry of a block's `datasets` inherits
            from that block.
        overrides: Keys of the block or arguments of the loader, such as `tokenizer`.

    Raises:
        ValueError: A key is not supported and may change the data.
    """
    root, train = open_config(config), overrides.get("train", True)
    found = None if train else find_block(root, "validation_ds")
    if not found and (found := find_block(root, "train_ds")) and not train:
        warnings.warn("the config has no validation_ds: reading train_ds", stacklevel=2)
    location = found or locate(root)
    if entries := location.entries():
        if len(entries) > 1:
            raise ValueError(
                f"the block has the datasets {list(entries)}, but from_config makes one loader: "
                "give it one of them from an OmegaConf config, or use DataModule"
            )
        (location,) = entries.values()
    return loader_at(location, overrides)


def loader_at(location: Location, overrides: Mapping[str, Any]) -> BaseLoader:
    block = ConfigBlock(location.node, overrides, location.inherited)
    train = overrides.get("train", location.train)
    if block.has("cuts_path", "shar_path", "input_cfg") or unquoted(block.peek("use_lhotse")):
        return lhotse_loader(block, location.section, location.model, train)
    if "manifest_filepath" in {*block.keys, *overrides}:
        return (speech_loader if names_speech(block) else video_loader)(
            block, location.model, train
        )
    if block.has("root"):
        target = block.take("_target_", "build_loader")
        if not str(target).endswith("build_loader"):
            raise ValueError(f"the config's _target_={target!r} is not dali_pipelines.build_loader")
        given = block.take_all(*(key for key in block.keys if key != "_target_"))
        given |= {key: unquoted(value) for key, value in given.items() if key not in _LIDAR_TEXTS}
        return build_loader(**({} if train else {"validation": True}) | given | block.overrides)
    raise ValueError(
        "the config names no data: it needs manifest_filepath, cuts_path, shar_path, input_cfg or "
        f"for LiDAR root, but its keys are {block.keys}"
    )
