"""A block of a user's configuration, whose every key must be used or known to be harmless."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import msgspec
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


def as_mapping(node: Any) -> Any:
    if not isinstance(node, Mapping):
        arguments.refuse("config", node, "a YAML path, a dict or an OmegaConf node")
    return node


def lookup(node: Any, key: str) -> Any:
    """A key's value in plain Python types, with its interpolations resolved; None if absent."""
    try:
        value = node[key] if node is not None and key in node.keys() else None  # noqa: SIM118
        if isinstance(value, DictConfig | ListConfig):
            return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ValueError(redact(f"the config's {key} has no value: {error}")) from None
    return value


def unquoted(value: Any) -> Any:
    """Reads "4" as 4 and "true" as True, in lists too: `${oc.env:...}` gives only strings."""
    if isinstance(value, list | tuple):
        return [unquoted(item) for item in value]
    for wanted in (int, float, bool) if isinstance(value, str) else ():
        with suppress(ValueError, msgspec.ValidationError):
            return msgspec.convert(value, bool, strict=False) if wanted is bool else wanted(value)
    return value


class ConfigBlock:
    """Values are resolved only when taken, so an override can stand in for a `???`."""

    def __init__(
        self, node: Any, overrides: Mapping[str, Any] | None = None, inherited: Any = None
    ) -> None:
        """`inherited` is the block that holds this one among its `datasets`."""
        self._node, self._inherited = as_mapping(node), inherited or {}
        self.keys = [*{**dict.fromkeys(self._inherited), **dict.fromkeys(node)}]
        if inherited:
            self.keys.remove("datasets")
        self._unused = dict.fromkeys(self.keys)
        self.overrides = dict(overrides or {})
        """The overrides that no key has taken go to the loader."""

    def has(self, *keys: str) -> bool:
        return any(
            self.overrides.get(key) is not None
            or (key in (holder := self._holder(key)) and holder[key] is not None)
            for key in keys
        )

    def peek(self, key: str) -> Any:
        """The value, without counting it as used."""
        if key in self.overrides:
            return self.overrides[key]
        value = lookup(holder := self._holder(key), key)
        if isinstance(value, dict) and holder is self._node and key in self._inherited:
            below = lookup(self._inherited, key)
            return below | value if isinstance(below, dict) else value
        return value

    def take(self, key: str, default: Any = None) -> Any:
        value = self.peek(key)
        self._unused.pop(key, None)
        self.overrides.pop(key, None)
        return default if value is None else value

    def take_all(self, *same: str, **renamed: str) -> dict[str, Any]:
        """The values that are set, under the loader's names (`loader_name="key"`)."""
        values = {
            name: self.take(key) for name, key in {**{key: key for key in same}, **renamed}.items()
        }
        return {name: value for name, value in values.items() if value is not None}

    def take_numbers(self, *same: str, **renamed: str) -> dict[str, Any]:
        """As `take_all`, for numbers and switches, which may be in quotes."""
        return {name: unquoted(value) for name, value in self.take_all(*same, **renamed).items()}

    def finish(
        self, harmless: Collection[str] = (), neutral: Mapping[str, Any] | None = None
    ) -> None:
        """Refuse the keys left, unless they are `harmless`, off, or at a `neutral` value."""
        for key in self._unused:
            if key in harmless or key in _HOUSEKEEPING or key in self.overrides:
                continue
            value = unquoted(self.peek(key))
            if value is not None and value is not False and value != (neutral or {}).get(key):
                raise ValueError(
                    redact(
                        f"the config's {key}={value!r} is not supported, and may change the data: "
                    )
                    + "remove it if it does not matter"
                )

    def _holder(self, key: str) -> Any:
        # OmegaConf's `in` is false for a `???`: as in its merge, the inherited value then wins.
        return self._inherited if key not in self._node and key in self._inherited else self._node
