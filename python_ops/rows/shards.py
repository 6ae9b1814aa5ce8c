"""Finding rows' videos in tar shards, or taking the shards' own samples as the rows."""

import math
import posixpath
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from python_ops.errors import BadData, Unreachable, raise_machine_fault
from python_ops.rows.manifest import Row, RowDigest, parse_lines, parse_row
from python_ops.rows.records import VIDEO_SUFFIXES
from python_ops.storage.extents import Extent
from python_ops.storage.files import Storage, each_file
from python_ops.storage.lines import decode_text, parse_object, read_small
from python_ops.storage.members import Found, Members
from python_ops.storage.tables import Table, TableWriter, cached_table
from python_ops.storage.tars import Member, Sidecar, TarIndex, clean_name, open_member, tar_index

AUDIO_SUFFIXES = (".wav", ".flac", ".m4a", ".mp3", ".opus", ".aac")
Measure = Callable[[Extent], float | None]
"""Gives the seconds of a media file, or None if it does not tell."""

_CACHE_VERSION = 3
"""Raise it when the same files give other `MemberRefs`, so that cached ones are not trusted."""


class MemberRefs(msgspec.Struct, array_like=True):
    """The tar members that hold a row's files, or the `problem` in finding its video."""

    shard: int
    member: Member | None = None
    problem: str = ""
    text: Found | None = None
    fields: dict[str, Any] | None = None
    """The row itself, where the shards are the manifest."""
    audio: Found | str | None = None
    """The member that holds the row's sound, or why none was found."""
    from_other_tool: bool = False
    """Whether the JSON is another tool's notes on the video, and not rows from a manifest."""


def match_members(
    storage: Storage, rows: Table, rows_key: object, shards: list[str], text_field: str
) -> Table:
    """A table of each row's `MemberRefs`, with a `shard` column. Cached if `rows_key` is set."""

    def fill(table: TableWriter) -> None:
        members = Members(storage, shards, AUDIO_SUFFIXES)
        for row, audio in _rows(rows, text_field):
            if row and (video := members.claim(row.video_filepath, row.shard_id, True)):
                for path in filter(None, (row.text_filepath, audio)):
                    members.claim(path, video[0], False)
        for row, audio in _rows(rows, text_field):
            refs = MemberRefs(0) if row is None else _find_members(row, audio, members)
            table.add([msgspec.msgpack.encode(refs)])
            table.column("shard", "i").append(refs.shard)

    key = None if rows_key is None else (_CACHE_VERSION, rows_key, storage.versions(shards))
    return cached_table(storage.cache, "video-members", key, fill)


def _rows(table: Table, text_field: str) -> Iterator[tuple[Row | None, str | None]]:
    """Each row, with its `audio_filepath`."""
    for start in range(0, len(table), 4096):
        lines = [table.record(i) for i in range(start, min(len(table), start + 4096))]
        for row, line in zip(parse_lines(lines, text_field), lines, strict=True):
            named = row and b"audio_filepath" in line
            audio = parse_object(line).get("audio_filepath") if named else None
            yield row, audio if isinstance(audio, str) else None


def _find_members(row: Row, audio: str | None, members: Members) -> MemberRefs:
    try:
        refs = MemberRefs(*members.find(row.video_filepath, row.shard_id, True))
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
    storage: Storage, shards: list[str], measure: Measure | None, text_field: str
) -> Table:
    """A table of each WebDataset sample's `MemberRefs`, with `shard` and `duration` columns.

    With `measure`, a video whose JSON gives no duration is opened to find it.
    """

    versions = storage.versions(shards)

    def samples_of(shard: int) -> list[tuple[MemberRefs, Row | None, float]]:
        path, version = versions[shard]
        index = tar_index(storage, path)
        return list(_samples(storage, path, version, shard, index, measure, text_field))

    def fill(table: TableWriter) -> None:
        numbers, durations = table.column("shard", "i"), table.column("duration", "d")
        digest, has_text = RowDigest(), False
        for samples in each_file(samples_of, shards):
            for refs, row, seconds in samples:
                table.add([msgspec.msgpack.encode(refs)])
                numbers.append(refs.shard)
                durations.append(seconds)
                has_text = has_text or bool(row and row.text is not None)
                digest.add([row])
        table.notes.update(digest=str(digest), has_text=has_text)

    key = _CACHE_VERSION, versions, bool(measure), text_field, storage.encoding
    return cached_table(storage.cache, "video-samples", key, fill)


def _samples(
    storage: Storage,
    path: str,
    version: str,
    shard: int,
    index: TarIndex,
    measure: Measure | None,
    text_field: str,
) -> Iterator[tuple[MemberRefs, Row | None, float]]:
    outer = sys.exc_info()[1]
    by_name: dict[str, list[Member]] = {}
    for member in index.members:
        by_name.setdefault(_shared_name(member.name), []).append(member)
    for member in index.members:
        if not member.name.lower().endswith(VIDEO_SUFFIXES):
            continue
        try:
            found = []
            rows, sidecars, from_other_tool = _sidecar_rows(storage, path, member, by_name)
            described = msgspec.structs.replace(member, sidecars=sidecars, version=version)
            for fields in rows:
                row = parse_row(fields, text_field)
                seconds = math.nan if row.duration is None else row.duration
                if row.duration is None and measure:
                    with open_member(storage, path, member) as extent:
                        seconds = (measure(extent) or math.nan) - (row.offset or 0)
                audio = _audio_member(shard, member, fields.get("audio_filepath"), by_name)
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
    if index.damage:
        yield MemberRefs(shard, problem=index.damage), None, math.nan


def _shared_name(name: str) -> str:
    """One name for videos that differ only in their suffix, as they would take the same text."""
    stem = posixpath.splitext(name)[0]
    return stem + VIDEO_SUFFIXES[0] if name.lower().endswith(VIDEO_SUFFIXES) else name


def _paired(video: Member, namesakes: list[Member], sidecars: list[Member]) -> Member:
    """The video's own sidecar. Names repeat in joined shards, and an updated file comes last."""
    distinct = len({member.name for member in namesakes}) == len(namesakes)
    if len(namesakes) == 1 or (len(sidecars) == 1 and distinct):
        return sidecars[-1]
    if len(namesakes) != len(sidecars):
        raise BadData(
            f"is ambiguous: the shard has {len(namesakes)} videos of this name, "
            f"but {len(sidecars)} named {sidecars[0].name}"
        )
    return sidecars[namesakes.index(video)]


def _with_key(video: Member, suffix: str, by_name: dict[str, list[Member]]) -> Member | None:
    """The member of the video's sample that has this suffix."""
    folder, base = posixpath.split(video.name)
    # WebDataset's key ends at the first dot, but names with dots of their own are common.
    for key in posixpath.splitext(video.name)[0], posixpath.join(folder, base.partition(".")[0]):
        if sidecars := by_name.get(key + suffix):
            return _paired(video, by_name[_shared_name(video.name)], sidecars)
    return None


def _audio_member(
    shard: int, video: Member, named: Any, by_name: dict[str, list[Member]]
) -> Found | str | None:
    """The member that the row has `named`, or else one with the video's key."""
    namesakes = by_name.get(_shared_name(clean_name(named)), []) if isinstance(named, str) else []
    if len(exact := [member for member in namesakes if member.name == clean_name(named)]) == 1:
        return shard, exact[0]
    try:
        found = (_with_key(video, suffix, by_name) for suffix in AUDIO_SUFFIXES)
        return next(((shard, member) for member in found if member), None)
    except BadData as error:
        return str(error)


def _sidecar_rows(
    storage: Storage, path: str, video: Member, by_name: dict[str, list[Member]]
) -> tuple[list[dict[str, Any]], tuple[Sidecar, ...], bool]:
    """A video's rows, the members they were read from, and whether another tool wrote those."""
    fields: dict[str, Any] = {}
    read = []
    for suffix in ".json", ".txt":
        if sidecar := _with_key(video, suffix, by_name):
            with open_member(storage, path, sidecar) as extent:
                content = read_small(extent)
            read.append(Sidecar(sidecar.name, sidecar.header, zlib.crc32(content)))
            try:
                if suffix == ".json":
                    fields = parse_object(decode_text(content, storage.encoding).encode())
                elif fields.get("text") is None:
                    lines = decode_text(content, storage.encoding).splitlines()
                    fields["text"] = " ".join(lines).strip()
            except BadData as error:
                raise BadData(f"{sidecar.name} {error}") from None
    if fields.get("clips") and str(fields.get("duration")).startswith("P"):
        del fields["duration"]  # video2dataset has cut this clip from a video of that length.
    rows = fields.get("manifest_rows", [fields])  # several segments, as `pack video` writes them
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise BadData("manifest_rows in its JSON must be a list of objects")
    rows = [{**row, "video_filepath": video.name} for row in rows]
    return rows, tuple(read), fields.keys().isdisjoint({"pack_version", "manifest_rows"})
