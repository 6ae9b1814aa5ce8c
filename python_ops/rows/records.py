"""The forms that rows come in: JSON lines, tables, dicts, or bare files.

Whatever its form, each row becomes one line of JSON, called its record.
"""

import datetime
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Literal

import msgspec
import numpy as np

from python_ops.errors import BadData, Mismatch
from python_ops.rows.header import Schema, find_header
from python_ops.rows.table import table_rows
from python_ops.storage.files import Storage
from python_ops.storage.lines import Runs, json_lines, parse_object, whole_lines
from python_ops.storage.paths import base_name
from python_ops.storage.tars import TAR_SUFFIXES
from python_ops.storage.text import NOT_TEXT

VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".flv", ".wmv", ".3gp",
)  # fmt: skip
"""These mark a shard's member as a video."""
LOOSE_SUFFIXES = (*VIDEO_SUFFIXES, ".ogv", ".mts", ".m2ts", ".mxf")
"""These mark a file outside a shard as one."""

Form = Literal["manifests", "shards", "videos"]

_PATH_FIELDS = ("video_filepath", "video_filename")
_TEXT_FIELDS = ("text", "text_filepath", "normalized_text", "lang")
_NUMERIC_FIELDS = ("duration", "offset", "shard_id", "token_labels")
KNOWN_FIELDS = frozenset((*_PATH_FIELDS, *_TEXT_FIELDS, *_NUMERIC_FIELDS, "audio_filepath"))
_SCHEMA = Schema(_PATH_FIELDS, KNOWN_FIELDS, seconds=("duration", "offset"))

_BROKEN = b"\n"
"""Begins a record that holds a cause in place of a row. No line of a file can begin with it."""


def form_of(paths: list[str]) -> Form:
    """The one form that all of the files have."""
    first = _form(paths[0])
    for path in paths:
        if (form := _form(path)) != first:
            raise Mismatch(
                path,
                "",
                f"counts among {form} by its name, but {paths[0]} among {first}: narrow the "
                "pattern, or give each kind as a Source of its own",
            )
    return first


def _form(path: str) -> Form:
    name = base_name(path).lower()
    if name.endswith(TAR_SUFFIXES):
        return "shards"
    return "videos" if name.endswith(LOOSE_SUFFIXES) else "manifests"


def video_rows(paths: list[str]) -> Iterator[dict[str, str]]:
    """A row for each whole video, with the local `.txt` file of its name as the text."""
    for path in paths:
        text = os.path.splitext(path)[0] + ".txt"
        yield {"video_filepath": path} | ({"text_filepath": text} if os.path.isfile(text) else {})


def parse_record(record: bytes) -> dict[str, Any]:
    if record.startswith(_BROKEN):
        raise BadData(record[1:].decode())
    return parse_object(record)


def separator_of(path: str) -> str | None:
    """What is usually between the cells of a CSV or TSV file. None for any other file."""
    return {".csv": ",", ".tsv": "\t"}.get(_suffix(path))


def is_table(storage: Storage, path: str) -> bool:
    """Excel names TSV ".txt", so such a file is a table if it has a table's header."""
    if _suffix(path) == ".txt":
        with suppress(BadData):
            return find_header(_lines(storage, path), _SCHEMA, "\t") is not None
    return separator_of(path) is not None


def _suffix(path: str) -> str:
    return os.path.splitext(base_name(path).lower().removesuffix(".gz"))[1]


def file_records(storage: Storage, path: str) -> Runs:
    """A manifest's records, each numbered by the line on which its row starts."""
    if not is_table(storage, path):
        return json_lines(storage.chunks(path), storage.encoding)
    rows = table_rows(partial(_lines, storage, path), _SCHEMA, separator_of(path) or "\t")
    return _in_runs((line, _cells_record(row)) for line, row in rows)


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


def _cells_record(fields: dict[str, Any] | str) -> bytes:
    if isinstance(fields, str):
        return _broken(fields)
    try:
        for name in fields.keys() & _NUMERIC_FIELDS:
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
