"""NeMo's video manifest: one row's fields, and the index of all rows."""

import hashlib
import math
from typing import Annotated, Any

import msgspec

from python_ops.errors import BadData, blame
from python_ops.storage.files import Storage
from python_ops.storage.lines import MOST_SECONDS, json_lines, parse_object, parse_seconds
from python_ops.storage.tables import Table, TableWriter, cached_table

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=MOST_SECONDS)]
_Path = Annotated[str, msgspec.Meta(min_length=1)]


class TextSpan(msgspec.Struct, gc=False):
    text: str = msgspec.field(name="str")
    lang: str | None = None


class Row(msgspec.Struct, gc=False, omit_defaults=True):
    video_filepath: _Path
    duration: _Seconds | None
    offset: _Seconds | None = None
    text: str | list[TextSpan] | None = None
    text_filepath: str | None = None
    normalized_text: str | None = None
    token_labels: list[Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]] | None = None
    lang: str | None = None
    shard_id: int | None = None


_decode_row = msgspec.json.Decoder(Row).decode


def parse_row(fields: dict[str, Any], needs_duration: bool = True) -> Row:
    path = fields.get("video_filepath") or fields.get("video_filename")
    if not isinstance(path, str):
        raise BadData(f"video_filepath is {path!r}, but a path is needed")
    if needs_duration and fields.get("duration") is None:
        raise BadData("has no duration")
    plain = {**fields, "video_filepath": path}
    for name in "duration", "offset":
        plain[name] = None if fields.get(name) is None else parse_seconds(name, fields[name])
    if type(fields.get("text")) is int:
        plain["text"] = str(fields["text"])
    if not str(fields.get("shard_id")).isdecimal():
        plain["shard_id"] = None
    try:
        row = msgspec.convert(plain, Row, strict=False)
        msgspec.json.encode(row)  # fails on half of a surrogate pair
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadData(f"has a field of the wrong kind: {error}") from None
    return row


def parse_lines(lines: list[bytes]) -> list[Row | None]:
    """None for a broken line, whose error is raised when a batch needs it."""
    try:
        return [row if row.duration is not None else None for row in map(_decode_row, lines)]
    except (ValueError, msgspec.DecodeError, RecursionError):
        return [_parse_line(line) for line in lines]


def _parse_line(line: bytes) -> Row | None:
    try:
        return parse_row(parse_object(line))
    except BadData:
        return None


class RowDigest:
    """A hash of rows that ignores their folders, their shards and how the JSON was spelled."""

    def __init__(self) -> None:
        self._hash = hashlib.sha1(usedforsecurity=False)
        self._encode = msgspec.json.Encoder().encode_lines

    def add(self, rows: list[Row | None]) -> None:
        """The rows are changed."""
        for row in filter(None, rows):
            row.video_filepath = row.video_filepath.partition("?")[0].rpartition("/")[2]
            row.offset, row.shard_id = row.offset or None, None
            if row.text_filepath:
                row.text_filepath = row.text_filepath.partition("?")[0].rpartition("/")[2]
        self._hash.update(self._encode(rows))

    def __str__(self) -> str:
        return self._hash.hexdigest()


def index_manifests(storage: Storage, paths: list[str]) -> tuple[Table, object]:
    """The manifests' lines with their `duration` and `line`, and a cache key that stands for them.

    The table holds its own copy of the lines, so rewriting a manifest cannot shift a running job's
    rows. Its notes give the `digest`, and where each manifest `starts`.
    """

    def fill(table: TableWriter) -> None:
        durations, numbers = table.column("duration", "d"), table.column("line", "I")
        digest, starts = RowDigest(), []
        for path in paths:
            starts.append(len(table))
            with blame(path):
                for line_numbers, lines in json_lines(storage.chunks(path)):
                    rows = parse_lines(lines)
                    table.add(lines)
                    numbers.extend(line_numbers)
                    durations.extend([row.duration if row else math.nan for row in rows])
                    digest.add(rows)
        table.notes.update(digest=str(digest), starts=starts)

    key = storage.versions(paths)
    table = cached_table(storage.cache, "video-rows", key, fill)
    return table, (key, storage.versions(paths))  # They differ if one was replaced meanwhile.
