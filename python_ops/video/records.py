"""Rows in the forms that users have them, each turned into one line of JSON, its record."""

import csv
import datetime
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, tee
from typing import Any

import msgspec
import numpy as np

from python_ops.errors import BadData
from python_ops.storage.files import Storage
from python_ops.storage.lines import json_lines, parse_object, whole_lines
from python_ops.storage.paths import base_name

_PATH_FIELDS = ("video_filepath", "video_filename")
_TEXT_FIELDS = ("text", "text_filepath", "normalized_text", "lang")
_NUMERIC_FIELDS = ("duration", "offset", "shard_id", "token_labels")
KNOWN_FIELDS = frozenset((*_PATH_FIELDS, *_TEXT_FIELDS, *_NUMERIC_FIELDS, "audio_filepath"))

_BROKEN = b"\n"
"""Begins a record that holds a cause in place of a row. No line of a file can begin with it."""

Runs = Iterator[tuple[Sequence[int], list[bytes]]]
"""Records, many at a time, with the numbers by which errors call them."""


def parse_record(record: bytes) -> dict[str, Any]:
    if record.startswith(_BROKEN):
        raise BadData(record[1:].decode())
    return parse_object(record)


def separator_of(path: str) -> str | None:
    """What is between the cells of a CSV or TSV file. None for any other file."""
    suffix = os.path.splitext(base_name(path).lower().removesuffix(".gz"))[1]
    return {".csv": ",", ".tsv": "\t"}.get(suffix)


def file_records(storage: Storage, path: str) -> Runs:
    """A manifest's rows, each numbered by the line on which it starts."""
    if separator := separator_of(path):
        return _in_runs(_table_records(storage.chunks(path), separator))
    return json_lines(storage.chunks(path))


def list_records(rows: Iterable[Any]) -> Runs:
    """Dicts, each numbered by its index."""
    return _in_runs(enumerate(map(_dict_record, rows)))


def _in_runs(numbered: Iterator[tuple[int, bytes]]) -> Runs:
    while run := list(islice(numbered, 4096)):
        yield [number for number, _ in run], [record for _, record in run]


def _broken(cause: str) -> bytes:
    return _BROKEN + cause.encode(errors="backslashreplace")


def _table_records(chunks: Iterable[bytes], separator: str) -> Iterator[tuple[int, bytes]]:
    names = None
    for line, cells in _table_cells(chunks, separator):
        if names is None:
            names = _column_names(cells, line, separator)
        elif isinstance(cells, str):
            yield line, _broken(cells)
        elif len(cells) < len(names) or any(cells[len(names) :]):
            advice = f"; quote a cell that holds {separator!r}" * (len(cells) > len(names))
            yield line, _broken(f"has {len(cells)} cells, but the header has {len(names)}{advice}")
        else:
            yield line, _cells_record(names, cells)


def _table_cells(chunks: Iterable[bytes], separator: str) -> Iterator[tuple[int, list[str] | str]]:
    """The line on which each row starts, and its cells or what is wrong with it."""
    # Bytes that are not UTF-8 are kept for now, so that they spoil only their own row.
    lines: Iterator[str] = (line.decode(errors="surrogateescape") for line in whole_lines(chunks))
    lines, ahead = tee(lines)
    # Under the header "video_filepath, text", the space after a comma is no part of the next cell.
    spaced = f"{separator} " in next(filter(str.strip, ahead), "")
    del ahead  # It would keep every line in memory.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    advice = 'a cell with a " in it must be quoted, and its own quotes doubled'
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
            # Many TSV files are written without quoting. In those, a text that starts with a quote
            # runs on to the next one that ends with a quote.
            if separator == "\t" and reader.line_num > line and any("\t" in c for c in cells):
                raise csv.Error("it holds both tabs and line ends")
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > line:  # Skipping it would lose an unknown number of rows.
                where = f"from line {line} to line {reader.line_num}"
                raise BadData(f"has a quoted cell that runs {where} ({error}): {advice}") from None
            yield line, f"cannot be split into cells ({error}): {advice}"
        else:
            if any(map(str.strip, cells)):
                yield line, cells


def _column_names(cells: list[str] | str, line: int, separator: str) -> list[str]:
    if isinstance(cells, str):
        raise BadData(f"has a header, on line {line}, that {cells}")
    # Spreadsheets have headers such as " Text", which would otherwise be passed over in silence.
    given = [cell.strip() for cell in cells]
    names = [n.lower() if n.lower() in KNOWN_FIELDS - set(given) else n for n in given]
    if not set(_PATH_FIELDS) & set(names):
        found = ", ".join(repr(name[:60]) for name in given[:30])
        raise BadData(
            f"has no column video_filepath: its header, line {line} split at {separator!r}, "
            f"has the columns {found}"
        )
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise BadData(f"has several columns named {twice[0]!r} in its header, line {line}")
    return names


def _cells_record(names: list[str], cells: list[str]) -> bytes:
    fields: dict[str, Any] = {n: cell for n, cell in zip(names, cells, strict=False) if n and cell}
    try:
        for name in fields.keys() & _NUMERIC_FIELDS:
            with suppress(msgspec.DecodeError, RecursionError):  # It is judged with its row.
                fields[name] = msgspec.json.decode(fields[name])
        return msgspec.json.encode(fields)
    except UnicodeError:
        return _broken("is not UTF-8 text")


def _plain(value: Any) -> Any:
    """A value of a type that JSON lacks, as one that it has."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date):  # such as pandas' Timestamp
        return value.isoformat()
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays, and tensors
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is neither text, a number nor a path")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def _dict_record(row: Any) -> bytes:
    if not isinstance(row, Mapping):
        return _broken(f"is a {type(row).__name__}, but a dict is needed")
    fields = {name: value for name, value in row.items() if not _absent(value)}
    try:
        return _encode(fields)
    except (TypeError, ValueError, RecursionError) as error:
        return _broken(f"has a field of the wrong kind: {error}")


def _absent(value: Any) -> bool:
    """pandas gives NaN for an empty cell."""
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value))
