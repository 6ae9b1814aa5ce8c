"""Numbers as a spreadsheet writes them in its user's language: 1,5 or 1.234,5 or 1,234.5."""

import re

from python_ops.errors import BadData

_EITHER = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,])\d{3}")
"""Such as 1,234, which is a little over 1 in Paris and over 1000 in London."""
_NUMBER = re.compile(
    r"(?P<whole>\d+|[1-9]\d{0,2}(?P<group>[.,'’\s])\d{3}(?:(?P=group)\d{3})*)"
    r"(?:(?!(?P=group))(?P<mark>[.,])(?P<fraction>\d+(?:[eE][+-]?\d+)?))?"
)


class Decimals:
    """The numbers of one table. Each mark that could be either is read as a decimal mark, and
    `check` says at the end whether the other numbers bear that out."""

    def __init__(self, separator: str) -> None:
        # Spreadsheets put semicolons between cells where the comma is taken by numbers.
        self._usual = ".," if separator == ";" else "."
        self._decimal_marks: set[str] = set()
        self._group_marks: set[str] = set()
        self._first_unclear: dict[str, tuple[int, str, str]] = {}
        """For each mark, a line, the name of a column, and the cell."""

    def with_point(self, cell: str, name: str, line: int) -> str:
        """The number as JSON spells it. A cell that is none stays as it is."""
        if "." in self._decimal_marks and cell.replace(".", "", 1).isdecimal():
            return cell
        if either := _EITHER.fullmatch(cell.strip()):
            self._first_unclear.setdefault(either["mark"], (line, name, either[0]))
            return cell.replace(",", ".")
        if not (number := _NUMBER.fullmatch(cell.strip())):
            return cell
        whole, group, mark, fraction = number.groups()
        if group:
            self._group_marks.add(group)
            whole = whole.replace(group, "")
        if mark:
            self._decimal_marks.add(mark)
        return f"{whole}.{fraction}" if mark else whole

    def check(self) -> None:
        for mark, (line, name, cell) in self._first_unclear.items():
            alone = not self._decimal_marks and len(self._first_unclear) == 1
            is_decimal = mark in self._decimal_marks or (alone and mark in self._usual)
            if mark in self._group_marks or not is_decimal:
                raise BadData(
                    f"is ambiguous: {name} {cell!r} on line {line} may be "
                    f"{cell.replace(mark, '.')} or {cell.replace(mark, '')} seconds. Save the "
                    "numbers with one kind of decimal mark, best a point, and no thousands marks"
                )
