"""Where a data block lies in a NeMo config, and what it gets from the blocks around it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import DictConfig

from dali_pipelines.config.block import as_mapping, read_yaml
from python_ops import arguments

_NOT_TRAINING = ("validation", "test", "predict")


@dataclass(frozen=True)
class Location:
    node: Any
    name: str = ""
    """Such as "validation_ds", also for an entry of that block's `datasets`."""
    section: Any = None
    """The mapping that holds the block: `data`, or `model`."""
    model: Any = None
    inherited: Any = None
    """For an entry of `datasets`, the block."""

    @property
    def train(self) -> bool:
        return not self.name.startswith(_NOT_TRAINING)

    def entries(self) -> dict[str, "Location"] | None:
        """The block's `datasets` by name, if it has any."""
        listed = None if self.inherited else self.node.get("datasets")
        if listed is None:
            return None
        if not (isinstance(listed, Mapping) and listed):
            arguments.refuse("datasets", listed, "a mapping of names to blocks")
        return {name: replace(self, node=listed[name], inherited=self.node) for name in listed}


def open_config(config: Any) -> Any:
    return as_mapping(read_yaml(config) if isinstance(config, str | os.PathLike) else config)


def find_block(root: Any, name: str) -> Location | None:
    """The block of this name in a whole config, or in its `data` or `model` section."""
    for section in root, root.get("data"), root.get("model"):
        if isinstance(section, Mapping) and section.get(name) is not None:
            return Location(as_mapping(section[name]), name, section, _model(root, section))
    return None


def locate(node: Any) -> Location:
    """A block that was given alone. One from an OmegaConf tree still knows what is around it."""
    parent = node._get_parent() if isinstance(node, DictConfig) else None
    if not isinstance(parent, DictConfig):
        return Location(node)
    if parent._key() == "datasets":
        block = parent._get_parent()
        return replace(locate(block), node=node, inherited=block)
    return Location(node, str(node._key()), parent, _model(parent, None))


def _model(node: Any, default: Any) -> Any:
    root: Any = node._get_root() if isinstance(node, DictConfig) else {}
    for holder in node, root:
        if isinstance(holder, Mapping) and isinstance(holder.get("model"), Mapping):
            return holder["model"]
    return default
