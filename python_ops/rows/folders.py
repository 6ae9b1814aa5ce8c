"""Rows for media files that no manifest lists."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from python_ops.errors import Mismatch, blame
from python_ops.rows.manifest import Layout, parse_row
from python_ops.rows.records import file_records, parse_record
from python_ops.storage.files import Storage
from python_ops.storage.paths import base_name, is_remote, resolve

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
"""What Hugging Face's `videofolder` and `audiofolder` call the files that describe the others."""


def file_rows(paths: list[str], layout: Layout) -> Iterator[dict[str, Any]]:
    """A row for each whole file, with the local `.txt` file of its name as the text."""
    for path in paths:
        text = os.path.splitext(path)[0] + ".txt"
        yield {layout.path_field: path} | ({"text_filepath": text} if os.path.isfile(text) else {})


def is_folder(path: str) -> bool:
    """A store has no folders of its own, so there it is a name that ends in a slash."""
    return path.endswith("/") if is_remote(path) else os.path.isdir(path)


def folder_rows(storage: Storage, folder: str, layout: Layout) -> Iterator[dict[str, Any]]:
    """The `file_rows` of all the media under a folder, with the fields from its `METADATA`."""
    with blame(folder):
        files = storage.list_files(folder)
    schema = layout.schema
    if not (media := [path for path in files if path.lower().endswith(schema.folder_suffixes)]):
        advice = "For other files, manifests or shards give a pattern, such as 'data/*.tar'"
        raise Mismatch(folder, "", f"is a folder with no {schema.noun} under it. {advice}")
    described = defaultdict(list)
    for path in (path for path in files if base_name(path) in METADATA):
        for fields in _metadata(storage, path, layout):
            described[os.path.normpath(fields[layout.path_field])].append(fields)
    for row in file_rows(media, layout):
        key = os.path.normpath(row[layout.path_field])
        yield from (row | fields for fields in described.pop(key, [{}]))
    for rows in described.values():  # Their files are images, or are missing and will be named.
        yield from rows


def _metadata(storage: Storage, path: str, layout: Layout) -> Iterator[dict[str, Any]]:
    """Each row's fields, with absolute paths."""
    with blame(path):
        runs = list(file_records(storage, path, layout.schema, layout.columns))
    for numbers, records in runs:
        for number, record in zip(numbers, records, strict=True):
            with blame(path, f"line {number}"):
                fields = parse_record(record)
                fields[layout.path_field] = parse_row(fields, layout).path
            for name in layout.path_field, *layout.schema.files:
                if isinstance(fields.get(name), str):
                    fields[name] = resolve(fields[name], path, os.path.dirname(path))
            # These rows are mapped again with the folder's others, which must keep the paths.
            fields |= {old: fields[new] for new, old in layout.columns.renames if old in fields}
            yield fields
