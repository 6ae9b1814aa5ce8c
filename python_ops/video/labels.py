"""Class labels: whole numbers as they are, and names by their place in a list."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from python_ops.errors import BadData, Misfit

_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?([eE][+-]\d\d?)?")


def label_text(value: Any) -> str | None:
    """One spelling of a label, whether it came from JSON or a table. None if it is no label."""
    if isinstance(value, str):
        return value.strip() or None
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return str(int(value)) if is_whole and abs(value) < 10**18 else None


def _whole_number(text: str) -> int | None:
    """Also "12.0" and "1.2e+01", as pandas and NumPy save a column of floats."""
    if not _NUMBER.fullmatch(text) or abs(number := Decimal(text)) >= 10**18:
        return None
    return int(number) if number == int(number) else None


@dataclass(frozen=True)
class Labels:
    field: str
    classes: list[str] | None
    numbers: Mapping[str, int]
    """For each `label_text` that the data has."""

    @classmethod
    def of(cls, field: str, found: Iterable[str], classes: list[str] | None) -> "Labels":
        """`found` is each `label_text` that the data has, and `classes` the caller's list."""
        found = sorted(found)
        whole = {text: n for text in found if (n := _whole_number(text)) is not None}
        names = [text for text in found if text not in whole]
        if not names and whole.keys().isdisjoint(classes or ()):
            if classes and (last := max(whole.values(), default=0)) >= len(classes):
                raise Misfit(f"has the label {last}, but classes names 0 to {len(classes) - 1}")
            return cls(field, classes, whole)
        if classes is None:
            # One stray "N/A" must not renumber all the others.
            if len(whole) > len(names) and field != "folder":
                raise Misfit(
                    f"most values of {field!r} are numbers, but one is {names[0]!r}: mend those "
                    "rows, or list all the names in classes="
                )
            classes = found
        numbers = {name: number for number, name in enumerate(classes)}
        if unknown := [text for text in found if text not in numbers]:
            raise Misfit(f"has the label {unknown[0]!r}, which is not among classes")
        return cls(field, classes, numbers)

    def number(self, fields: Mapping[str, Any]) -> int:
        if (text := label_text(value := fields.get(self.field))) is None:
            found = "is absent" if value is None else f"is {value!r:.80}"
            raise BadData(f"{self.field} {found}, but label_field needs a whole number or a name")
        return self.numbers[text]
