"""Checks of the caller's arguments. Each returns the value in its plain Python type."""

import math
import numbers
import os
from collections.abc import Collection
from typing import Any, NoReturn

import numpy as np

from python_ops.errors import redact


def refuse(name: str, value: object, allowed: str) -> NoReturn:
    raise ValueError(redact(f"{name}={value!r} is not allowed: it must be {allowed}"))


def integer(name: str, value: Any, least: int | None = 0, most: int | None = None) -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or (least is not None and value < least):
        refuse(name, value, "an integer" if least is None else f"an integer of at least {least}")
    if most is not None and value > most:
        refuse(name, value, f"at most {most:,}")
    return int(value)


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not least <= value <= most:
        refuse(name, value, f"a number from {least:g} to {most:g}")
    return _float(name, value)


def positive(name: str, value: Any) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not 0 < value < math.inf:
        refuse(name, value, "a finite number above 0")
    return _float(name, value)


def _float(name: str, value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        refuse(name, value, "a number that a float can hold")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        refuse(name, value, "True or False")
    return bool(value)


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        refuse(name, value, "one of " + ", ".join(map(repr, allowed)))
    return value


def path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        refuse(name, value, "a path")
    return os.fsdecode(value)


def duration_range(shortest: Any, longest: Any) -> tuple[float | None, float | None]:
    """`min_duration` and `max_duration`, with None for a bound that excludes nothing."""
    low = 0.0 if shortest is None else number("min_duration", shortest, 0)
    high = math.inf if longest is None else number("max_duration", longest, low)
    return low or None, None if high == math.inf else high
