"""Finding rows' files in tar shards, or taking the shards' own samples as the rows."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from python_ops.errors import BadData, Unreachable, raise_machine_fault
from python_ops.rows.manifest import Layout, Row, RowDigest, parse_lines, parse_row
from python_ops.rows.webdataset import ShardSamples
from python_ops.storage.extents import Extent
from python_ops.storage.files import Storage, each_file
from python_ops.storage.lines import parse_object
from python_ops.storage.members import Found, Members
from python_ops.storage.tables import Table, TableWriter, cached_table
from python_ops.storage.tars import Member, clean_name, open_member

AUDIO_SUFFIXES = (".wav", ".flac", ".m4a", ".mp3", ".opus", ".aac")
"""Of the member that holds a video's sound."""
Measure = Callable[[Extent], float | None]
"""Gives the seconds of a media file."""

_CACHE_VERSION = 4
"""Raise it when the same files give other `MemberRefs`, so that cached ones are not trusted."""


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


def match_members(
    storage: Storage, rows: Table, rows_key: object, shards: list[str], layout: Layout
) -> Table:
    """A table of each row's `MemberRefs`, with a `shard` column. Cached if `rows_key` is set."""

    def fill(table: TableWriter) -> None:
        members = Members(storage, shards, AUDIO_SUFFIXES if layout.schema.sound_field else ())
        for row, audio in _rows(rows, layout):
            if row and (media := members.claim(row.path, row.shard_id, True)):
                for path in filter(None, (row.text_filepath, audio)):
                    members.claim(path, media[0], False)
        for row, audio in _rows(rows, layout):
            refs = MemberRefs(0) if row is None else _find_members(row, audio, members)
            table.add([msgspec.msgpack.encode(refs)])
            table.column("shard", "i").append(refs.shard)

    key = None if rows_key is None else (_CACHE_VERSION, rows_key, storage.versions(shards))
    return cached_table(storage.cache, "members", key, fill)


def _rows(table: Table, layout: Layout) -> Iterator[tuple[Row | None, str | None]]:
    """Each row, with the path of its sound."""
    name = layout.schema.sound_field or ""
    for lines in table.records():
        for row, line in zip(parse_lines(lines, layout), lines, strict=True):
            is_named = row and name and name.encode() in line
            audio = parse_object(line).get(name) if is_named else None
            yield row, audio if isinstance(audio, str) else None


def _find_members(row: Row, audio: str | None, members: Members) -> MemberRefs:
    try:
        refs = MemberRefs(*members.find(row.path, row.shard_id, True))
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


def index_samples(
    storage: Storage, shards: list[str], measure: Measure | None, layout: Layout
) -> Table:
    """A table of each WebDataset sample's `MemberRefs`, with `shard` and `duration` columns.

    With `measure`, a file whose JSON gives no duration is opened to find it.
    """

    versions = storage.versions(shards)

    def samples_of(shard: int) -> list[tuple[MemberRefs, Row | None, float]]:
        path, version = versions[shard]
        return list(_samples(storage, path, version, shard, measure, layout))

    def fill(table: TableWriter) -> None:
        numbers, durations = table.column("shard", "i"), table.column("duration", "d")
        digest, has_text, has_transcript = RowDigest(), False, False
        for samples in each_file(samples_of, shards):
            for refs, row, seconds in samples:
                table.add([msgspec.msgpack.encode(refs)])
                numbers.append(refs.shard)
                durations.append(seconds)
                has_text = has_text or bool(row and row.text is not None)
                has_transcript = has_transcript or bool(row and row.has_transcript)
                digest.add([row])
        table.notes.update(digest=str(digest), has_text=has_text, has_transcript=has_transcript)

    key = _CACHE_VERSION, versions, bool(measure), layout, storage.encoding
    return cached_table(storage.cache, "samples", key, fill)


def _samples(
    storage: Storage, path: str, version: str, shard: int, measure: Measure | None, layout: Layout
) -> Iterator[tuple[MemberRefs, Row | None, float]]:
    outer, schema = sys.exc_info()[1], layout.schema
    samples = ShardSamples(storage, path, schema.member_suffixes, f"{schema.noun}s")
    for member in samples.media:
        try:
            found = []
            sidecar_fields, sidecars = samples.fields(member)
            from_other_tool = sidecar_fields.keys().isdisjoint({"pack_version", "manifest_rows"})
            described = msgspec.structs.replace(member, sidecars=sidecars, version=version)
            for listed in _sidecar_rows(layout.columns.renamed(sidecar_fields)):
                row = parse_row(fields := listed | {layout.path_field: member.name}, layout)
                seconds = math.nan if row.duration is None else row.duration
                if row.duration is None and measure:
                    with open_member(storage, path, member) as extent:
                        seconds = (measure(extent) or math.nan) - (row.offset or 0)
                audio = None
                if schema.sound_field:
                    audio = _audio_member(samples, shard, member, fields.get(schema.sound_field))
                refs = MemberRefs(
                    shard, described, fields=fields, audio=audio, from_other_tool=from_other_tool
                )
                found.append((refs, row, seconds))
            yield from found
        except Unreachable:
            raise
        except BadData as error:
            raise_machine_fault(error, outer)  # The problem is stored, so it must be the data's.
            yield MemberRefs(shard, member, str(error)), None, math.nan
    if samples.damage:
        yield MemberRefs(shard, problem=samples.damage), None, math.nan


def _audio_member(
    samples: ShardSamples, shard: int, video: Member, named: Any
) -> Found | str | None:
    """The member that the row has `named`, or else one with the video's key."""
    if isinstance(named, str) and len(exact := samples.named(clean_name(named))) == 1:
        return shard, exact[0]
    try:
        found = (samples.sidecar(video, suffix) for suffix in AUDIO_SUFFIXES)
        return next(((shard, member) for member in found if member), None)
    except BadData as error:
        return str(error)


def _sidecar_rows(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows that a file's sidecar fields describe."""
    if fields.get("clips") and str(fields.get("duration")).startswith("P"):
        del fields["duration"]  # video2dataset has cut this clip from a video of that length.
    rows = fields.get("manifest_rows", [fields])  # several segments, as `pack video` writes them
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise BadData("manifest_rows in its JSON must be a list of objects")
    return rows
