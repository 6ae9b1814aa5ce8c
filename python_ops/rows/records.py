"""The forms that rows come in: JSON lines, CSV and TSV tables, or dicts.

Whatever its form, each row becomes one line of JSON, called its record.
"""

import datetime
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from python_ops.errors import BadData
from python_ops.rows.header import Schema, find_header
from python_ops.rows.table import table_rows
from python_ops.storage.files import Storage
from python_ops.storage.lines import Runs, json_lines, parse_object, whole_lines
from python_ops.storage.paths import base_name
from python_ops.storage.text import NOT_TEXT

_BROKEN = b"\n"
"""Begins a record that holds a cause in place of a row. No line of a file can begin with it."""


def parse_record(record: bytes) -> dict[str, Any]:
    if record.startswith(_BROKEN):
        raise BadData(record[1:].decode())
    return parse_object(record)


def separator_of(path: str) -> str | None:
    """What is usually between the cells of a CSV or TSV file. None for any other file."""
    return {".csv": ",", ".tsv": "\t"}.get(_suffix(path))


def is_table(storage: Storage, path: str, schema: Schema) -> bool:
    """Excel names TSV ".txt", so such a file is a table if it has a table's header."""
    if _suffix(path) == ".txt":
        with suppress(BadData):
            return find_header(_lines(storage, path), schema, "\t") is not None
    return separator_of(path) is not None


def _suffix(path: str) -> str:
    return os.path.splitext(base_name(path).lower().removesuffix(".gz"))[1]


def file_records(storage: Storage, path: str, schema: Schema) -> Runs:
    """A manifest's records, each numbered by the line on which its row starts."""
    if not is_table(storage, path, schema):
        return json_lines(storage.chunks(path), storage.encoding)
    rows = table_rows(partial(_lines, storage, path), schema, separator_of(path) or "\t")
    return _in_runs((line, _cells_record(row, schema)) for line, row in rows)


def list_records(rows: Iterable[Any]) -> Runs:
    """The records of some dicts, each numbered by its index."""
    return _in_runs(enumerate(map(_dict_record, rows)))


def _in_runs(numbered: Iterator[tuple[int, bytes]]) -> Runs:
    while run := list(islice(numbered, 4096)):
        yield [number for number, _ in run], [record for _, record in run]


def _broken(cause: str) -> bytes:
    return _BROKEN + cause.encode(errors="backslashreplace")


def _lines(storage: Storage, path: str) -> Iterator[str]:
    # Bytes that could not be decoded are kept for now, so that they spoil only their own row.
    lines = whole_lines(storage.chunks(path), storage.encoding)
    return (line.decode(errors="surrogatepass") for line in lines)


def _cells_record(fields: dict[str, Any] | str, schema: Schema) -> bytes:
    if isinstance(fields, str):
        return _broken(fields)
    try:
        for name in fields.keys() & schema.numeric:
            with suppress(msgspec.DecodeError, RecursionError):  # It is judged with its row.
                fields[name] = msgspec.json.decode(fields[name])
        return msgspec.json.encode(fields)
    except UnicodeError:
        return _broken(NOT_TEXT)


def _as_json_type(value: Any) -> Any:
    """Convert a value of a type that JSON lacks to one that it has."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date):  # such as pandas' Timestamp
        return value.isoformat()
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays, and tensors
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is neither text, a number nor a path")


_encode = msgspec.json.Encoder(enc_hook=_as_json_type).encode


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
