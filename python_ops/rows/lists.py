"""Tables that have no header, such as the `path label` lists of action recognition."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from python_ops.rows.cells import ReadLines, SplitRows, split_rows
from python_ops.rows.columns import Schema, path_column
from python_ops.rows.header import Header, first_cells

_SEPARATORS = "\t,;"
_LINES_LOOKED_AT = 50
_NUMBERS = re.compile(r"[-\d.]+(\s+[-\d.]+)+")


def lists_media(lines: ReadLines, schema: Schema) -> bool:
    """Whether a text file begins as such a table does: most of its lines name a media file."""
    head = [line for _, line in _head(lines)]
    if not schema.suffixes or any(line.lstrip().startswith(("{", "[")) for line in head):
        return False
    return 2 * sum(_names_media(line, schema) for line in head) > len(head)


def list_rows(
    lines: ReadLines, names: Sequence[str], schema: Schema, has_root: bool
) -> tuple[Header, SplitRows]:
    """A header of these `names`, and the rows. `has_root` is whether the caller has given one."""
    head, column = _head(lines), names.index(path_column(names, schema) or "")
    blanks = _Blanks(names, column, schema)

    def cells(line: str, separator: str) -> list[str]:
        found = blanks.split(line) if separator == " " else first_cells([line], separator)[0]
        return found if any(found[len(names) :]) else found[: len(names)]

    def is_row(line: str, separator: str) -> bool:
        found = cells(line, separator)
        return len(found) == len(names) and found[column].lower().endswith(schema.suffixes)

    def fit(separator: str) -> tuple[int, int, int]:
        """How many lines are rows; and if that ties, have the right width, or are split at all."""
        widths = [len(cells(line, separator)) for _, line in head]
        rows = sum(is_row(line, separator) for _, line in head)
        return rows, widths.count(len(names)), len(widths) - widths.count(1)

    separator, above, folder = max(f"{_SEPARATORS} ", key=fit), 0, ""
    if head[1:] and is_row(head[1][1], separator) and not _names_media(head[0][1], schema):
        number, first = head[0][0], head[0][1].strip()
        found = cells(first, separator)
        if len(names) > 1 and first.startswith(("/", ".")) and not re.search("[\t,;]", first):
            above, folder = number, first  # fairseq's manifests begin with their root.
        elif len(found) == len(names) and not re.search(r"[./]|\b\d", first):
            above = number  # a header, whose names give way to the caller's
    spaced = all(f"{separator} " in line for number, line in head if number > above)
    header = Header(list(names), column, separator, spaced, False, above, above, is_own=False)
    rows = blanks.rows(lines, above) if separator == " " else split_rows(lines, header)
    files = [n for n, name in enumerate(names) if n == column or name in schema.files]
    return header, _under(folder, files, rows) if folder and not has_root else rows


def _head(lines: ReadLines) -> list[tuple[int, str]]:
    numbered = islice(enumerate(lines(), 1), _LINES_LOOKED_AT)
    return [(number, line) for number, line in numbered if line.strip()]


def _names_media(line: str, schema: Schema) -> bool:
    return bool(re.search(rf"\S{_ending(schema)}([\s\",;]|$)", line, re.IGNORECASE))


def _ending(schema: Schema) -> str:
    return f"(?:{'|'.join(map(re.escape, schema.suffixes))})"


def _under(folder: str, columns: list[int], rows: SplitRows) -> SplitRows:
    for line, cells in rows:
        if isinstance(cells, list):
            for column in columns:
                if column < len(cells) and cells[column]:
                    cells[column] = posixpath.join(folder, cells[column])
        yield line, cells


class _Blanks:
    """Splits a line at its spaces. A path may hold some, and so may a text in the last column."""

    def __init__(self, names: Sequence[str], column: int, schema: Schema) -> None:
        path = rf"\"[^\"]+\"|.+?{_ending(schema)}|\S+"
        pattern = rf"((?:\S+\s+){{{column}}})({path})(?:\s+(.*))?"
        self._pattern, self._after = re.compile(pattern, re.IGNORECASE), len(names) - column - 1
        self._ends_in_list = names[-1] in schema.numeric

    def rows(self, lines: ReadLines, above: int) -> Iterator[tuple[int, list[str]]]:
        return ((n, self.split(line)) for n, line in islice(enumerate(lines(), 1), above, None))

    def split(self, line: str) -> list[str]:
        if not (match := self._pattern.fullmatch(line.strip())):
            return line.split()
        before, path, rest = match.groups("")
        after = rest.split(None, self._after - 1)
        if after and _NUMBERS.fullmatch(after[-1]) and not self._ends_in_list:
            after = rest.split()  # "a.mp4 300 12" has a column more, and not the label "300 12".
        return [*before.split(), path.strip('"'), *after]
