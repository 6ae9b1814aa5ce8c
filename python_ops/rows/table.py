"""A CSV or TSV file's rows, as cells by column name, with numbers in any locale's spelling."""

import re
from collections.abc import Iterator
from functools import cache, partial

from python_ops.errors import BadData
from python_ops.rows.cells import ReadLines, SplitRows, split_rows
from python_ops.rows.columns import Schema
from python_ops.rows.header import Header, find_header
from python_ops.storage.text import HAS_NUL

_EITHER = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,])\d{3}")
"""Such as 1,234, which is a little over 1 in Paris and over 1000 in London."""
_NUMBER = re.compile(
    r"(?P<whole>\d+|[1-9]\d{0,2}(?P<group>[.,'’\s])\d{3}(?:(?P=group)\d{3})*)"
    r"(?:(?!(?P=group))(?P<mark>[.,])(?P<fraction>\d+(?:[eE][+-]?\d+)?))?"
)


NamedRows = Iterator[tuple[int, dict[str, str] | str]]
"""The line on which each row starts, and its cells that are not empty or what is wrong."""


def table_rows(lines: ReadLines, schema: Schema, usual_separator: str) -> NamedRows:
    if header := find_header(lines(), schema, usual_separator):
        yield from named_rows(lines, schema, header, split_rows(lines, header))


def named_rows(lines: ReadLines, schema: Schema, header: Header, rows: SplitRows) -> NamedRows:
    names, decimals = header.names, Decimals(header.separator)
    width, least = len(names), 1 + max(n for n, name in enumerate(names) if name)
    seconds = [name for name in names if name in schema.seconds]
    may_end_empty = cache(partial(_may_end_empty, lines, header))
    for line, cells in rows:
        if isinstance(cells, str):
            yield line, cells
        elif not (content := "".join(cells).strip()):
            continue
        elif "\0" in content:
            yield line, HAS_NUL
        elif (
            len(cells) < least
            or any(cells[width:])
            or (len(cells) > width and cells[width - 1] and may_end_empty())
        ):
            advice = f"; quote a cell that holds {header.separator!r}" * (len(cells) > width)
            named = "the header has" if header.is_own else "columns names"
            yield line, f"has {len(cells)} cells, but {named} {width}{advice}"
        elif least < len(cells) and _is_cut_off(cells[least], names[least - 1] in seconds, header):
            advice = f"quote a cell that holds {header.separator!r}, or name that column"
            yield line, f"has {cells[least][:60]!r} in a column with no name: {advice}"
        else:
            row = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell}
            for name in seconds:
                if name in row:
                    row[name] = decimals.with_point(row[name], name, line)
            yield line, row
    decimals.check()


def _is_cut_off(cell: str, follows_time: bool, header: Header) -> bool:
    """Whether a cell after the last named column looks cut off from it, as by `hello, world` or
    `1,5`. Any other is a remark in the margin."""
    if follows_time and header.separator == "," and cell.isdigit():
        return True
    return cell.startswith(" ") and bool(cell.strip())


def _may_end_empty(lines: ReadLines, header: Header) -> bool:
    """Whether any row of the right width has an empty last cell. A longer row that ends so may then
    have been shifted by a separator in a text or a number, and not just have one to spare."""
    rows = (cells for _, cells in split_rows(lines, header) if isinstance(cells, list))
    return any(len(cells) == len(header.names) and any(cells) and not cells[-1] for cells in rows)


class Decimals:
    """Reads one table's numbers, which may be written 1,5 or 1.234,5 or 1,234.5.

    An ambiguous mark is read as a decimal mark. `check` then raises unless the rest agree.
    """

    def __init__(self, separator: str) -> None:
        # Spreadsheets put semicolons between cells where the comma is taken by numbers.
        self._usual = ".," if separator == ";" else "."
        self._decimal_marks: set[str] = set()
        self._group_marks: set[str] = set()
        self._first_unclear: dict[str, tuple[int, str, str]] = {}
        """For each ambiguous mark, its first line, column name and cell."""

    def with_point(self, cell: str, name: str, line: int) -> str:
        """The number as JSON spells it. A cell that is not a number is returned unchanged."""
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
