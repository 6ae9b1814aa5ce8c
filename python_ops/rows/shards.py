"""Finding rows' files in tar shards."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np

from python_ops.errors import BadData
from python_ops.rows.manifest import BROKEN_ROW, Layout, Row, parse_lines
from python_ops.storage.files import Storage
from python_ops.storage.lines import parse_object
from python_ops.storage.paths import is_remote
from python_ops.storage.tables import Table, TableWriter, cached_table
from python_ops.storage.tar.index import index_versions
from python_ops.storage.tar.lazy import ShardTables
from python_ops.storage.tar.matching import (
    Found,
    Members,
    member_named,
    members_by_name,
    shard_places,
)
from python_ops.storage.tar.members import Member

AUDIO_SUFFIXES = (".wav", ".flac", ".m4a", ".mp3", ".opus", ".aac")
"""Of the member that holds a video's sound."""
_MOST_SEARCHED = 1000
"""Shards, for a file that is not in the one that its row names. One bad row must not cost hours."""


class MemberRefs(msgspec.Struct, array_like=True):
    """The tar members that hold a row's files, or the `problem` in finding its media file."""

    shard: int
    member: Member | None = None
    problem: str = ""
    text: Found | None = None
    fields: dict[str, Any] | None = None
    """The row itself, where the shards are the manifest."""
    audio: Found | str | None = None
    """The member that holds the row's sound, or why none was found."""
    from_other_tool: bool = False
    """Whether the JSON is another tool's notes on the file, and not rows from a manifest."""


def _match_members(
    storage: Storage, rows: Table, rows_key: object, shards: list[str], layout: Layout
) -> Table:
    def fill(table: TableWriter) -> None:
        members = Members(storage, shards, AUDIO_SUFFIXES if layout.schema.sound_field else ())
        for row, audio in _rows(rows, layout):
            if row and (media := members.claim(row.path, members.place_of(row.shard_id), True)):
                for path in filter(None, (row.text_filepath, audio)):
                    members.claim(path, media[0], False)
        for row, audio in _rows(rows, layout):
            refs = MemberRefs(0) if row is None else _find_members(row, audio, members)
            table.add([msgspec.msgpack.encode(refs)])
            table.column("shard", "i").append(refs.shard)

    key = rows_key and (rows_key, storage.versions(shards), index_versions(storage, shards))
    return cached_table(storage.cache, "members", key, fill)


def _rows(table: Table, layout: Layout) -> Iterator[tuple[Row | None, str | None]]:
    return (row for lines in table.records() for row in _with_sound(lines, layout))


def _with_sound(lines: list[bytes], layout: Layout) -> Iterator[tuple[Row | None, str | None]]:
    """Each row, with the path of its sound."""
    name = layout.schema.sound_field or ""
    for row, line in zip(parse_lines(lines, layout), lines, strict=True):
        is_named = row and name and name.encode() in line
        audio = parse_object(line).get(name) if is_named else None
        yield row, audio if isinstance(audio, str) else None


def _find_members(row: Row, audio: str | None, members: Members) -> MemberRefs:
    try:
        refs = MemberRefs(*members.find(row.path, members.place_of(row.shard_id), True))
    except BadData as error:
        return MemberRefs(0, problem=str(error))
    if row.text is None and row.text_filepath:
        try:
            refs.text = members.find(row.text_filepath, refs.shard, False)
        except BadData:
            refs.text = None  # It may be a loose file.
    if audio:
        try:
            refs.audio = members.find(audio, refs.shard, False)
        except BadData as error:
            refs.audio = str(error)  # It may be a loose file too.
    return refs


@dataclass(eq=False)
class NamedShards:
    """As the table of `_match_members`, where each row's `shard_id` names its shard. A shard is
    listed when a row first needs it."""

    rows: Table
    layout: Layout
    tables: ShardTables
    columns: dict[str, np.ndarray]
    match_all: Callable[[], Table]
    _matched: Table | None = None

    def record(self, index: int) -> bytes:
        if refs := self.in_named_shard(index):
            return msgspec.msgpack.encode(refs)
        if len(self.tables.shards) > _MOST_SEARCHED:
            shard = int(self.columns["shard"][index])
            problem = f"has a file that is not in {self.tables.shards[shard]}, its shard_id's shard"
            return msgspec.msgpack.encode(MemberRefs(shard, problem=problem))
        self._matched = self._matched or self.match_all()
        return self._matched.record(index)

    def in_named_shard(self, index: int) -> MemberRefs | None:
        """None unless that shard has all of the row's files, under their very names."""
        ((row, audio),) = _with_sound([self.rows.record(index)], self.layout)
        if row is None:
            return MemberRefs(0)
        table = self.tables[shard := int(self.columns["shard"][index])]
        paths = row.path, row.text_filepath if row.text is None else None, audio
        media, text, sound = members = [member_named(table, p) if p else None for p in paths]
        if any(path and not member for path, member in zip(paths, members, strict=True)):
            return None
        refs = MemberRefs(shard, media)
        refs.text, refs.audio = ((shard, member) if member else None for member in (text, sound))
        return refs


def place_rows(
    storage: Storage, rows: Table, rows_key: object, shards: list[str], layout: Layout
) -> Table | NamedShards:
    """Each row's `MemberRefs`, with a `shard` column. Cached if `rows_key` is set."""
    match_all = partial(_match_members, storage, rows, rows_key, shards, layout)
    ids, places = rows.columns["shard_id"], shard_places(shards) | {BROKEN_ROW: 0}
    known = np.array(sorted(places))
    found = np.searchsorted(known, ids).clip(max=len(known) - 1)
    if not len(ids) or (known[found] != ids).any():
        return match_all()
    storage.versions([shard for shard in shards if not is_remote(shard)])  # They must exist.
    column = np.array([places[number] for number in known.tolist()], np.int32)[found]
    tables = ShardTables(shards, partial(members_by_name, storage, shards))
    named = NamedShards(rows, layout, tables, {"shard": column}, match_all)
    # Two rows show whether the ids are those of these shards.
    return named if all(map(named.in_named_shard, (0, len(ids) - 1))) else match_all()
