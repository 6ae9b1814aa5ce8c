"""A block of a user's configuration, whose every key must be used or known to be harmless."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from python_ops import arguments
from python_ops.errors import BadData, redact
from python_ops.storage.lines import decode_text

_HOUSEKEEPING = ("name", "pin_memory", "persistent_workers", "prefetch_factor", "defer_setup")


def read_yaml(path: Any) -> Any:
    name = os.path.expanduser(arguments.path("config", path))
    try:
        with open(name, "rb") as file:
            return OmegaConf.create(decode_text(file.read()))
    except (OSError, BadData, yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise ValueError(redact(f"{name} cannot be read as YAML: {error}")) from None


def lookup(node: Any, key: str) -> Any:
    """A key's value in plain Python types, with its interpolations resolved; None if absent."""
    try:
        value = node[key] if node is not None and key in node.keys() else None  # noqa: SIM118
        if isinstance(value, DictConfig | ListConfig):
            return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ValueError(redact(f"the config's {key} has no value: {error}")) from None
    return value


class Block:
    """Values are resolved only when taken, so an override can stand in for a `???`."""

    def __init__(self, node: Any, overrides: dict[str, Any] | None = None) -> None:
        if not isinstance(node, Mapping):
            arguments.refuse("config", node, "a YAML path, a dict or an OmegaConf node")
        self._node, self._unused = node, dict.fromkeys(node)
        self.overrides = dict(overrides or {})
        """Those that are left once the keys are taken go to the loader."""

    def has(self, *keys: str) -> bool:
        return any(
            self.overrides.get(key) is not None
            or (key in self._node and self._node[key] is not None)
            for key in keys
        )

    def take(self, key: str, default: Any = None) -> Any:
        self._unused.pop(key, None)
        value = self.overrides.pop(key) if key in self.overrides else lookup(self._node, key)
        return default if value is None else value

    def take_all(self, *same: str, **renamed: str) -> dict[str, Any]:
        """The values that are set, under the loader's names (`loader_name="key"`)."""
        values = {
            name: self.take(key) for name, key in {**{key: key for key in same}, **renamed}.items()
        }
        return {name: value for name, value in values.items() if value is not None}

    def finish(
        self, harmless: Collection[str] = (), neutral: Mapping[str, Any] | None = None
    ) -> None:
        """Refuse the keys left, unless they are `harmless`, off, or at a `neutral` value."""
        for key in self._unused:
            if key in harmless or key in _HOUSEKEEPING or key in self.overrides:
                continue
            value = lookup(self._node, key)
            if value is not None and value is not False and value != (neutral or {}).get(key):
                raise ValueError(
                    redact(
                        f"the config's {key}={value!r} is not supported, and may change the data: "
                    )
                    + "remove it if it does not matter"
                )
