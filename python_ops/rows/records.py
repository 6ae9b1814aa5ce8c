"""The forms that rows come in: JSON lines, tables in text or Parquet, or dicts.

Whatever its form, each row becomes one line of JSON, called its record.
"""

import datetime
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import compress, islice
from typing import Any

import msgspec
import numpy as np

from python_ops.errors import BadData
from python_ops.rows.columns import Columns, Schema, path_column
from python_ops.rows.frames import parquet_rows
from python_ops.rows.header import NoHeader, find_header
from python_ops.rows.lists import list_rows, lists_media
from python_ops.rows.table import named_rows, table_rows
from python_ops.storage.files import Storage
from python_ops.storage.lines import Runs, json_lines, parse_object, whole_lines
from python_ops.storage.paths import base_name
from python_ops.storage.text import NOT_TEXT

_BROKEN = b"\n"
"""Begins a record that holds a cause in place of a row. No line of a file can begin with it."""
_AS_NAMED = Columns()
_OTHER_KINDS = {
    b"PAR1": "a Parquet file, whose name must end in .parquet",
    b"ARROW1": "an Arrow file: load it with pandas.read_feather, and pass the frame",
    b"\xff\xff\xff\xff": "an Arrow stream: load it with datasets, and pass the Dataset",
    b"PK\x03\x04": "a zip archive, such as an NPZ file or a workbook: save a workbook as CSV",
    b"\x93NUMPY": "a NumPy array",
    b"\x89HDF": "an HDF5 file",
    **{bytes([0x80, protocol]): "a pickle, which is never read" for protocol in range(2, 6)},
    **dict.fromkeys([b"RIFF", b"fLaC", b"ID3\x03", b"ID3\x04", b"OggS"], "a media file"),
}
"""By the bytes that they begin with."""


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
            if not is_media_list(storage, path, schema):  # In prose, "video" is only a word.
                schema = replace(schema, aliases=())
            return find_header(_lines(storage, path), schema, "\t") is not None
    return separator_of(path) is not None


def _suffix(path: str) -> str:
    return os.path.splitext(base_name(path).lower().removesuffix(".gz"))[1]


def is_parquet(path: str) -> bool:
    return _suffix(path) == ".parquet"


def is_media_list(storage: Storage, path: str, schema: Schema) -> bool:
    """Whether it is text in which most lines name a media file, with or without a header."""
    return lists_media(partial(_lines, storage, path), schema)


def file_records(
    storage: Storage,
    path: str,
    schema: Schema,
    columns: Columns = _AS_NAMED,
    has_root: bool = False,
) -> Runs:
    """A manifest's records, each numbered by the line on which its row starts, or in Parquet by its
    index. `has_root` is whether the caller has said where relative paths start."""
    runs = _file_records(storage, path, columns.applied_to(schema), columns.names, has_root)
    return _with_our_names(runs, schema, columns)


def list_records(rows: Iterable[Any], schema: Schema, columns: Columns = _AS_NAMED) -> Runs:
    """The records of some dicts, each numbered by its index."""
    return _with_our_names(_dict_records(rows), schema, columns)


def _file_records(
    storage: Storage, path: str, schema: Schema, names: tuple[str, ...], has_root: bool
) -> Runs:
    if names and _suffix(path) in (".json", ".jsonl", ".parquet"):
        raise BadData("names its own fields: give columns as a mapping, and not as a list")
    if is_parquet(path):
        return _dict_records(parquet_rows(storage, path))
    refuse_other_kinds(storage, path)
    lines = partial(_lines, storage, path)
    if names:
        rows = named_rows(lines, schema, *list_rows(lines, names, schema, has_root))
    elif _lacks_header(storage, path, schema):
        raise BadData(
            f"is a list of media files with no column {schema.paths[0]}: name its columns, as "
            f"with columns={[schema.paths[0], 'label']}"
        )
    elif is_table(storage, path, schema):
        rows = table_rows(lines, schema, separator_of(path) or "\t")
    else:
        return json_lines(storage.chunks(path), storage.encoding)
    return _in_runs((line, _cells_record(row, schema)) for line, row in rows)


def refuse_other_kinds(storage: Storage, path: str) -> None:
    with closing(storage.chunks(path)) as chunks:  # type: ignore[type-var]
        start = next(chunks, b"")
    for magic, kind in _OTHER_KINDS.items():
        if start.startswith(magic):
            raise BadData(f"is not a manifest, but {kind}")


def _lacks_header(storage: Storage, path: str, schema: Schema) -> bool:
    """Whether it is a list of media files, and nothing near its top names their column."""
    if _suffix(path) in (".json", ".jsonl") or not is_media_list(storage, path, schema):
        return False
    try:
        find_header(_lines(storage, path), schema, ",")
    except NoHeader:
        # Under a header of other names, the table's own error lists them.
        first = next(filter(str.strip, _lines(storage, path)))
        is_row = lists_media(lambda: iter([first]), schema) or first.startswith("/")
        return is_row or not separator_of(path)
    return False


def _with_our_names(runs: Runs, schema: Schema, columns: Columns) -> Runs:
    """The records, with the fields that `columns` maps, and with the path under its usual name."""
    usual, seen = schema.paths[0], set[str]()
    # A record that has this needs no change, and is not parsed for it.
    mark = None if columns.renames else f'"{usual}"'.encode()

    def named(record: bytes) -> bytes:
        try:
            own = parse_record(record)
        except BadData:
            return record
        seen.update(own)
        try:
            fields = columns.renamed(own)
            if (name := path_column(fields, schema)) in schema.aliases:
                fields[usual] = fields[name]
            return record if fields == own else msgspec.json.encode(fields)
        except (BadData, UnicodeError) as error:
            return _broken(str(error))

    for numbers, records in runs:
        records = [each if mark and mark in each else named(each) for each in records]
        yield _not_skipped(numbers, records, schema.skip_field)
    columns.check_found(seen)


def _not_skipped(
    numbers: Sequence[int], records: list[bytes], name: str | None
) -> tuple[Sequence[int], list[bytes]]:
    if name is None:
        return numbers, records
    mark, kept = name.encode(), [True] * len(records)
    for index, record in enumerate(records):
        if mark in record:
            with suppress(BadData):
                kept[index] = not parse_record(record).get(name)
    return list(compress(numbers, kept)), list(compress(records, kept))


def _dict_records(rows: Iterable[Any]) -> Runs:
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
