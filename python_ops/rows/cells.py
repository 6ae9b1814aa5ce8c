"""Cutting the lines under a header into cells.

CSV is quoted as in RFC 4180. TSV may be too, as spreadsheets save it, but scripts often join their
texts with tabs and nothing else. A quote is then part of the text, and is called bare here.
"""

import csv
import enum
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, islice, tee

from python_ops.errors import BadData
from python_ops.rows.header import Header

ReadLines = Callable[[], Iterator[str]]
"""Reads a file's lines from its start, with their line ends."""
SplitRows = Iterator[tuple[int, list[str] | str]]
"""The line on which each row starts, and its cells or what is wrong with it."""

_HOW_TO_QUOTE = 'a cell with a " in it must be quoted, and its own quotes doubled'


def split_rows(lines: ReadLines, header: Header) -> SplitRows:
    if header.separator == "\t" and not header.quoted:
        return _TabSeparated(lines, header).rows()
    return _quoted_rows(lines, header)


def _quoted_rows(lines: ReadLines, header: Header) -> SplitRows:
    above = header.last_line
    reader = header.reader(islice(lines(), above, None))
    while True:
        line = above + reader.line_num + 1
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if (last := above + reader.line_num) > line:
                raise _runs_on(line, last, str(error)) from None
            yield line, f"cannot be split into cells ({error}): {_HOW_TO_QUOTE}"


def _runs_on(first: int, last: int, cause: str) -> BadData:
    """An error for the whole file: skipping such a row would lose an unknown number of others."""
    where = f"from line {first} to line {last}"
    return BadData(f"has a quoted cell that runs {where} ({cause}): {_HOW_TO_QUOTE}")


class _Quotes(enum.Enum):
    """What a row's quotes show of the program that wrote it."""

    NONE = enum.auto()
    BARE = enum.auto()
    """No program that quotes cells would write them, as in `"Wait," she said` or `5" nail`."""
    QUOTING = enum.auto()
    """They enclose a path, a tab, a line end or doubled quotes."""
    EITHER = enum.auto()
    """They enclose a plain text, as in `"Wait"`. Only the rest of the file can tell."""


class _TabSeparated:
    """Splits TSV, deciding for each row whether its quotes are text or quoting."""

    def __init__(self, lines: ReadLines, header: Header) -> None:
        self._lines, self._header, self._width = lines, header, len(header.names)

    def rows(self) -> SplitRows:
        for line, quotes, bare, unquoted in self._readings():
            if quotes is _Quotes.EITHER:
                yield line, self._choose(bare, unquoted)
            else:
                yield line, unquoted if quotes is _Quotes.QUOTING else bare

    def _readings(self) -> Iterator[tuple[int, _Quotes, list[str], list[str]]]:
        """Each row's line and kind of quotes, and its cells with quotes as text and as quoting."""
        lines = islice(enumerate(self._lines(), 1), self._header.last_line, None)
        rest: Iterator[tuple[int, str]] = lines
        while numbered := next(rest, None):
            number, line = numbered
            bare = self._split(line)
            if '"' not in line:
                yield number, _Quotes.NONE, bare, bare
                continue
            rest, ahead = tee(rest)
            unquoted, more = self._unquoted(line, (text for _, text in ahead))
            del ahead  # It would keep all later lines in memory.
            quotes = self._judge(number, bare, unquoted, more)
            if quotes is _Quotes.QUOTING:
                for _ in more:
                    next(rest)
            yield number, quotes, bare, unquoted

    def _split(self, line: str) -> list[str]:
        cells = line.rstrip("\r\n").split("\t")
        return [cell.lstrip(" ") for cell in cells] if self._header.spaced else cells

    def _unquoted(self, line: str, ahead: Iterator[str]) -> tuple[list[str], list[str]]:
        """The row by RFC 4180, or no cells if it breaks those rules; and its further lines."""
        ahead, taken = tee(ahead)
        reader = self._header.reader(chain([line], ahead))
        try:
            return next(reader), list(islice(taken, reader.line_num - 1))
        except csv.Error:
            return [], []

    def _judge(self, number: int, bare: list[str], unquoted: list[str], more: list[str]) -> _Quotes:
        if not unquoted:
            return _Quotes.BARE
        if more:
            # A quotation that is spread over several rows leaves each of them whole.
            rows = [bare, *(self._split(line) for line in more if line.strip())]
            if all(len(cells) == self._width for cells in rows):
                return _Quotes.BARE
            if any("\t" in cell for cell in unquoted):
                raise _runs_on(number, number + len(more), "it holds both tabs and line ends")
            return _Quotes.QUOTING
        if len(bare) != len(unquoted):
            return _Quotes.BARE if len(bare) == self._width else _Quotes.QUOTING
        enclosed = _enclosed(bare, unquoted)
        if self._header.path_column in enclosed or any('""' in bare[n] for n in enclosed):
            return _Quotes.QUOTING
        return _Quotes.BARE if any('"' in cell for cell in unquoted) else _Quotes.EITHER

    @cached_property
    def _survey(self) -> tuple[set[_Quotes], set[int]]:
        """The kinds of quotes in the whole file, and the columns that have a cell without any."""
        kinds, plain_columns = set(), set[int]()
        for _, quotes, bare, _ in self._readings():
            kinds.add(quotes)
            plain_columns.update(n for n, cell in enumerate(bare) if cell and '"' not in cell)
        return kinds, plain_columns

    def _choose(self, bare: list[str], unquoted: list[str]) -> list[str] | str:
        kinds, plain_columns = self._survey
        if (_Quotes.BARE in kinds) != (_Quotes.QUOTING in kinds):
            return bare if _Quotes.BARE in kinds else unquoted
        for column in _enclosed(bare, unquoted):
            # Excel quotes a text for its commas or semicolons, and some programs a whole column.
            has_reason = column not in plain_columns or not set(",;").isdisjoint(bare[column])
            if _Quotes.BARE in kinds or not has_reason:
                return (
                    f"is ambiguous: the quotes of {bare[column][:60]} may or may not be part of "
                    'the text. Delete them, or write """ at each end to keep them'
                )
        return unquoted


def _enclosed(bare: list[str], unquoted: list[str]) -> list[int]:
    return [n for n, cell in enumerate(unquoted) if cell != bare[n]]
