"""Rows of video or speech: their files, the fields of NeMo's manifest, and their index."""

import datetime
import functools
import hashlib
import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from python_ops import arguments
from python_ops.errors import BadData, Mismatch, blame
from python_ops.rows.columns import Columns, Schema
from python_ops.rows.records import file_records, list_records, parse_record
from python_ops.storage.files import Storage
from python_ops.storage.lines import MOST_SECONDS, Runs, parse_seconds
from python_ops.storage.paths import absolute, base_name, is_remote
from python_ops.storage.tables import Table, TableWriter, cached_table
from python_ops.storage.tar.members import TAR_SUFFIXES

Form = Literal["manifests", "shards", "media files"]

_TEXT_FIELDS = ("text", "text_filepath", "normalized_text", "lang")
_NUMERIC_FIELDS = ("duration", "offset", "shard_id", "token_labels")


def schema_of(
    paths: tuple[str, ...],
    sound_field: str | None = None,
    skip_field: str | None = None,
    **others: Any,
) -> Schema:
    """NeMo's manifest, for the media files that the fields `paths` name."""
    files = (*filter(None, [sound_field]), "text_filepath")
    numeric = (*_NUMERIC_FIELDS, *filter(None, [skip_field]))
    known = frozenset((*paths, *_TEXT_FIELDS, *numeric, *files))
    others |= {"files": files, "sound_field": sound_field, "skip_field": skip_field}
    return Schema(paths, known, ("duration", "offset"), numeric, **others)


@dataclass(frozen=True)
class Layout:
    """The options that say how to read the rows."""

    schema: Schema
    text_field: str = "text"
    columns: Columns = field(default_factory=Columns)
    root: str | None = None
    """Where relative paths start. It may name fields of the row, as in "/data/{dataset}"."""

    @classmethod
    def of(
        cls, schema: Schema, text_field: Any = "text", columns: Any = None, root: Any = None
    ) -> "Layout":
        """From the caller's arguments."""
        if not isinstance(text_field, str) or not text_field:
            arguments.refuse("text_field", text_field, "the name of a field")
        folder = None if root is None else absolute(arguments.path("root", root))
        if folder and not (is_remote(folder) or "{" in folder or os.path.isdir(folder)):
            arguments.refuse("root", root, "a folder that exists")
        return cls(schema, text_field, Columns.of(columns, schema), folder)

    @property
    def path_field(self) -> str:
        return self.schema.paths[0]


LIST_NAME = "the list of rows"
"""What errors call rows that come from no manifest."""
NO_SHARD, BROKEN_ROW = -1, -2
"""In the column of shard ids."""

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=MOST_SECONDS)]
_Path = Annotated[str, msgspec.Meta(min_length=1)]


def form_of(paths: list[str], schema: Schema) -> Form:
    """The one form that all of the files have."""
    first = _form(paths[0], schema)
    for path in paths:
        if (form := _form(path, schema)) != first:
            raise Mismatch(
                path,
                "",
                f"counts among {form} by its name, but {paths[0]} among {first}: narrow the "
                "pattern, or give each kind as a Source of its own",
            )
    return first


def _form(path: str, schema: Schema) -> Form:
    name = base_name(path).lower()
    if name.endswith(TAR_SUFFIXES):
        return "shards"
    return "media files" if name.endswith(schema.suffixes) else "manifests"


class TextSpan(msgspec.Struct, gc=False):
    """A stretch of a transcript that is in one language."""

    text: str = msgspec.field(name="str")
    lang: str | None = None


class Row(msgspec.Struct, gc=False, omit_defaults=True):
    path: _Path
    # With a plain default, None would be left out of the digest that saved states hold.
    duration: _Seconds | None = msgspec.field(default_factory=lambda: None)
    """None for all that follows the offset."""
    offset: _Seconds | None = None
    text: str | list[TextSpan] | None = None
    text_filepath: str | None = None
    normalized_text: str | None = None
    token_labels: list[Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]] | None = None
    lang: str | None = None
    shard_id: int | None = None

    @property
    def has_transcript(self) -> bool:
        texts = self.text, self.text_filepath, self.normalized_text, self.token_labels
        return any(text is not None for text in texts)


@functools.cache
def _row_type(path_field: str) -> Any:
    """A `Row` whose path has this name in JSON."""
    return msgspec.defstruct("Row", [("path", _Path)], bases=(Row,), rename={"path": path_field})


def parse_row(fields: dict[str, Any], layout: Layout) -> Row:
    usual, text_field = layout.path_field, layout.text_field
    path = fields.get(usual) or fields.get(layout.schema.paths[1])
    if not isinstance(path, str):
        raise BadData(f"{usual} is {path!r}, but a path is needed{_why_no_path(fields, layout)}")
    text = fields.get(text_field)
    plain = {**fields, usual: path, "text": str(text) if type(text) is int else text}
    for name in "duration", "offset":
        plain[name] = None if fields.get(name) is None else _seconds(name, fields[name])
    if isinstance(ids := fields.get("token_labels"), str) or type(ids) is int:
        plain["token_labels"] = str(ids).split()  # "7 8", as auto_avsr writes them
    if not str(fields.get("shard_id")).isdecimal():
        plain["shard_id"] = None
    try:
        row = msgspec.convert(plain, _row_type(usual), strict=False)
        msgspec.json.encode(row)  # fails on half of a surrogate pair
    except (msgspec.ValidationError, UnicodeError) as error:
        cause = str(error).replace("`$.text`", f"`$.{text_field}`")
        raise BadData(f"has a field of the wrong kind: {cause}") from None
    return row


def _why_no_path(fields: dict[str, Any], layout: Layout) -> str:
    if isinstance(fields.get(layout.path_field), dict):
        return ". Media that lie within a table must be saved as files"
    if not fields.keys().isdisjoint(layout.schema.paths):
        return ""
    if "supervisions" in fields or "tracks" in fields:
        return ". This is a Lhotse cut: give SpeechLoader or DuplexLoader a manifest of cuts alone"
    if "audio_filepath" in fields:
        return ". This is a row of speech, which SpeechLoader reads"
    return f". columns= can name it among the fields {list(fields)[:30]}"


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, str) and value.startswith("P"):  # ISO 8601, such as WebVid's PT00H00M17S
        with suppress(msgspec.ValidationError):
            value = msgspec.convert(value, datetime.timedelta).total_seconds()
    return parse_seconds(name, value)


def parse_lines(lines: list[bytes], layout: Layout) -> list[Row | None]:
    """The row of each record. A broken one gives None, and raises once a batch needs it."""
    try:
        decode = msgspec.json.Decoder(_row_type(layout.path_field)).decode
        rows: list[Any] = list(map(decode, lines))
        if (text_field := layout.text_field) != "text":
            for row, found in zip(rows, map(_text_decoder(text_field), lines), strict=True):
                row.text = found.text
    except (ValueError, msgspec.DecodeError, RecursionError):
        return [_parse_line(line, layout) for line in lines]
    return rows


@functools.cache
def _text_decoder(name: str) -> Callable[[bytes], Any]:
    text: Any = ("text", str | None, None)
    return msgspec.json.Decoder(msgspec.defstruct("Text", [text], rename={"text": name})).decode


def _parse_line(line: bytes, layout: Layout) -> Row | None:
    try:
        return parse_row(parse_record(line), layout)
    except BadData:
        return None


class RowDigest:
    """A hash of rows that ignores their folders, their shards and how the JSON was spelled."""

    def __init__(self) -> None:
        self._hash = hashlib.sha1(usedforsecurity=False)
        self._encode = msgspec.json.Encoder().encode_lines

    def add(self, rows: list[Row | None]) -> None:
        """Hash the rows. This strips their folders and shards in place."""
        for row in filter(None, rows):
            row.path = row.path.partition("?")[0].rpartition("/")[2]
            row.offset, row.shard_id = row.offset or None, None
            if row.text_filepath:
                row.text_filepath = row.text_filepath.partition("?")[0].rpartition("/")[2]
        self._hash.update(self._encode(rows))

    def __str__(self) -> str:
        return self._hash.hexdigest()


def index_manifests(storage: Storage, paths: list[str], layout: Layout) -> tuple[Table, object]:
    """The manifests' lines with their `duration`, `line` and `shard_id`, and a cache key for them.

    The table holds its own copy of the lines, so rewriting a manifest cannot shift a running job's
    rows. Its notes give the `digest`, where each manifest `starts`, and whether any row `has_text`
    in its `text_field`, or `has_transcript` in any way.
    """

    def records(path: str) -> Runs:
        yield from file_records(storage, path, layout.schema, layout.columns, bool(layout.root))

    def fill(table: TableWriter) -> None:
        _fill(table, ((path, records(path)) for path in paths), layout)

    key = storage.versions(paths), layout, storage.encoding
    table = cached_table(storage.cache, "rows", key, fill)
    # The versions differ if a manifest was replaced meanwhile.
    return table, (key, storage.versions(paths))


def index_list(storage: Storage, rows: Iterable[Any], layout: Layout) -> Table:
    """As `index_manifests`, for dicts. Not cached, as nothing tells whether they have changed."""

    def fill(table: TableWriter) -> None:
        _fill(table, [(LIST_NAME, list_records(rows, layout.schema, layout.columns))], layout)

    return cached_table(storage.cache, "rows", None, fill)


def _fill(table: TableWriter, manifests: Iterable[tuple[str, Runs]], layout: Layout) -> None:
    durations, numbers = table.column("duration", "d"), table.column("line", "I")
    shard_ids = table.column("shard_id", "i")
    # In saved states, a row with no duration among rows that have one is hashed as a broken row.
    # Where no row has one, that would tell no two manifests apart, so all rows are hashed.
    timed_digest, untimed_digest, starts = RowDigest(), RowDigest(), []
    has_duration = has_text = has_transcript = False
    for path, runs in manifests:
        starts.append(len(table))
        with blame(path):
            for line_numbers, lines in runs:
                rows = parse_lines(lines, layout)
                timed = [row if row and row.duration is not None else None for row in rows]
                table.add(lines)
                numbers.extend(line_numbers)
                ids = [row.shard_id if row else BROKEN_ROW for row in rows]
                shard_ids.extend([NO_SHARD if n is None or abs(n) >= 2**31 else n for n in ids])
                durations.extend([row.duration if row else math.nan for row in timed])
                has_text = has_text or any(row and row.text is not None for row in rows)
                has_transcript = has_transcript or any(row and row.has_transcript for row in rows)
                has_duration = has_duration or any(timed)
                timed_digest.add(timed)
                if not has_duration:
                    untimed_digest.add(rows)
    digest = timed_digest if has_duration else untimed_digest
    table.notes.update(digest=str(digest), starts=starts)
    table.notes.update(has_text=has_text, has_transcript=has_transcript)
