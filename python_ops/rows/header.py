"""Finding a table's header, which tells the separator and the names of the columns."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

from python_ops.errors import BadData
from python_ops.rows.columns import Schema, path_column

_SEPARATORS = ",;\t"
_SEPARATOR_LINE = re.compile(r'"?sep=([^\r\n"])')  # Excel's way to name the separator
_COMMENT = re.compile(r"#(?![,;\t])")  # A lone "#" is the name of a column of row numbers.
_MOST_LINES_ABOVE, _MOST_CHARACTERS_ABOVE = 1000, 2**20
_FILE_NAME = re.compile(r".+\.[a-z0-9]{2,4}", re.IGNORECASE)


class NoHeader(BadData):
    """No line near the top of a table names a column of paths."""


@dataclass(frozen=True)
class Header:
    names: list[str]
    """Empty for a column that has no name."""
    path_column: int
    separator: str
    spaced: bool
    """Whether it reads "path, text". The space after a separator is then no part of any cell."""
    quoted: bool
    """Whether any of its names is in quotes."""
    first_line: int
    last_line: int
    is_own: bool = True
    """Whether the file has it. Else the caller has named the columns."""

    def reader(self, lines: Iterable[str]) -> Any:
        """A `csv.reader` for this table's rows."""
        return _reader(lines, self.separator, self.spaced)


def find_header(lines: Iterable[str], schema: Schema, usual: str) -> Header | None:
    """The first row that names a column of paths, preferably at the `usual` separator.

    None if the file is blank.
    """
    head = list(_head(lines))
    if not any(line.strip(_SEPARATORS + " \r\n") for line in head):
        return None
    declared = _SEPARATOR_LINE.match(head[0])
    separators = dict.fromkeys((declared[1] if declared else "") + usual + _SEPARATORS)
    # A comment may list the columns too. It is the header only if there is no other, as in NumPy.
    starts = sorted(range(len(head)), key=lambda start: bool(_COMMENT.match(head[start])))
    with_aliases = replace(schema, known=[*schema.aliases, *schema.known])
    for each, start, separator in product(
        [replace(schema, aliases=()), with_aliases], starts, separators
    ):
        if header := _header_at(head, start, separator, each):
            _refuse_rows_above(head[:start], header)
            return header
    raise NoHeader(
        f"has no column {schema.paths[0]}: {_likeliest(head, separators)}. columns= can name it"
    )


def _head(lines: Iterable[str]) -> Iterator[str]:
    size = 0
    for line in islice(lines, _MOST_LINES_ABOVE + 1):
        yield line
        if (size := size + len(line)) > _MOST_CHARACTERS_ABOVE:
            return


def _reader(lines: Iterable[str], separator: str, spaced: bool) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)


def first_cells(lines: Iterable[str], separator: str) -> tuple[list[str], int]:
    """The first row's trimmed cells, or none if it is malformed; and how many lines it takes."""
    reader = _reader(lines, separator, spaced=separator != " ")
    with suppress(csv.Error):
        return [cell.strip() for cell in next(reader)], reader.line_num
    return [], 1


def _letters(name: str) -> str:
    """The same for "video_filepath", "Video File Path" and "# video-filepath"."""
    return re.sub(r"[\s_#-]", "", name).lower()


def _header_at(head: list[str], start: int, separator: str, schema: Schema) -> Header | None:
    cells, count = first_cells(islice(head, start, None), separator)
    known = {_letters(name): name for name in schema.known if name not in cells}
    names = [name if name in schema.known else known.get(_letters(name), name) for name in cells]
    if not (path := path_column(names, schema)):
        return None
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise BadData(f"has several columns named {twice[0]!r} in its header, line {start + 1}")
    spaced, quoted = f"{separator} " in head[start], '"' in head[start]
    return Header(names, names.index(path), separator, spaced, quoted, start + 1, start + count)


def _refuse_rows_above(lines: list[str], header: Header) -> None:
    """Sorting a table together with its header puts rows there, which must not pass for titles."""
    for number, line in enumerate(lines, 1):
        cells, _ = first_cells([line], header.separator)
        is_full = len(cells) == len(header.names) and not _COMMENT.match(line)
        if is_full and _FILE_NAME.fullmatch(path := cells[header.path_column]):
            others = [cell for cell in cells if cell and cell != path]
            if others or len(cells) == 1:
                raise BadData(
                    f"line {number} looks like a row for {path!r}, but is above the header, line "
                    f"{header.first_line}: move the header to the top, or delete that line"
                )


def _likeliest(head: list[str], separators: Iterable[str]) -> str:
    """Describe the likeliest header for an error: the row near the top with the most cells."""
    rows = (
        (number, separator, first_cells([line], separator)[0])
        for number, line in enumerate(head[:20], 1)
        for separator in separators
    )
    number, separator, cells = max(rows, key=lambda row: sum(map(bool, row[2])))
    found = ", ".join(repr(name[:60]) for name in cells[:30])
    return f"its header, line {number} split at {separator!r}, has the columns {found}"
