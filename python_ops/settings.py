"""A mapping of options with defaults, whose values are checked as they are read."""

import warnings
from collections.abc import Mapping
from typing import Any

from python_ops import arguments


class Settings:
    """The keys of `defaults`, with the values of the option `name`. None means the default."""

    def __init__(self, name: str, given: Any, defaults: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping | None):
            arguments.refuse(name, given, "a mapping")
        given = given or {}
        self.others = [key for key in given if key not in defaults]
        """The keys that were given, but are not among the defaults."""
        self._values = {
            key: default if given.get(key) is None else given[key]
            for key, default in defaults.items()
        }

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def flag(self, key: str) -> bool:
        return arguments.flag(key, self[key])

    def probability(self, key: str) -> float:
        return arguments.number(key, self[key], 0, 1)

    def decibels(self, low: str, high: str) -> tuple[float, float]:
        least = arguments.number(low, self[low], -200, 200)
        return least, arguments.number(high, self[high], least, 200)

    def stage(self, switch: str, key: str) -> float:
        """The probability of an augmentation stage; 0 if it is switched off."""
        if not self.flag(switch):
            return 0.0
        if not self.probability(key):
            warnings.warn(f"{switch} is on, but {key} is 0, so it never applies", stacklevel=6)
        return self.probability(key)
