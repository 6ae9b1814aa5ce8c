"""Finding rows' videos in tar shards, or taking the shards' own samples as the rows."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from python_ops.errors import BadData, Unreachable, blame
from python_ops.storage.files import Storage, for_each_file
from python_ops.storage.lines import decode_text, parse_object
from python_ops.storage.tables import Table, TableWriter, cached_table
from python_ops.storage.tars import Member, TarIndex, clean_name, open_member, tar_index
from python_ops.video.container import declared_seconds, open_video
from python_ops.video.manifest import Row, RowDigest, parse_lines, parse_row

VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".flv", ".wmv", ".3gp",
)  # fmt: skip
_SUB = re.compile(r"-sub\d+(?=(\.[^./]*)?$)")
_Found = tuple[int, Member]


class Placing(msgspec.Struct, array_like=True):
    """Where a row's files are, or why they are not."""

    shard: int
    member: Member | None = None
    problem: str = ""
    text: _Found | None = None
    fields: dict[str, Any] | None = None
    """The row itself, where the shards are the manifest."""


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


class _Members:
    def __init__(self, shards: list[str], indexes: list[TarIndex]) -> None:
        self._shards = shards
        self._damage = [
            f"{s}: {i.damage}" for s, i in zip(shards, indexes, strict=True) if i.damage
        ]
        self._tiers: list[dict[str, list[_Found]]] = [defaultdict(list) for _ in range(3)]
        for shard, index in enumerate(indexes):
            for member in index.members:
                found = (shard, member)
                self._tiers[0][member.name].append(found)
                self._tiers[1][posixpath.basename(member.name)].append(found)
                if not member.name.lower().endswith((".txt", ".json", ".cls")):
                    self._tiers[2][_stem(member.name)].append(found)

    def find(self, path: str, shard_id: int | None, claimed: set[str], by_stem: bool) -> _Found:
        name = clean_name(path)
        forms = (str, posixpath.basename, _stem)[: 2 + by_stem]
        for tier, form in zip(self._tiers, forms, strict=False):
            for variant in name, _SUB.sub("", name):
                matches = tier.get(form(variant), [])
                if len(matches) > 1:
                    matches = [match for match in matches if match[0] == shard_id] or matches
                if len(matches) > 1:
                    listed = ", ".join(f"{m.name} in {self._shards[s]}" for s, m in matches[:4])
                    raise BadData(f"is ambiguous: it could be any of {listed}")
                if matches and not _anothers(variant, matches[0][1].name, claimed):
                    return matches[0]
        raise BadData("; ".join(["is in none of the tar shards", *self._damage[:3]]))


def _anothers(name: str, member: str, claimed: set[str]) -> bool:
    """Whether `member` is another row's file that shares only its base name with `name`."""
    ours, theirs = "/" + posixpath.dirname(name), "/" + posixpath.dirname(member)
    related = "/" in (ours, theirs) or ours.endswith(theirs) or theirs.endswith(ours)
    return member in claimed and not related


def match_members(storage: Storage, rows: Table, rows_key: object, shards: list[str]) -> Table:
    """A `Placing` for each row, and its `shard` as a column."""

    def fill(table: TableWriter) -> None:
        members = _Members(shards, for_each_file(lambda s: tar_index(storage, s), shards))
        claimed = {clean_name(row.video_filepath) for row in _rows(rows) if row}
        for row in _rows(rows):
            placing = Placing(0) if row is None else _place(row, members, claimed)
            table.add([msgspec.msgpack.encode(placing)])
            table.column("shard", "i").append(placing.shard)

    return cached_table(storage.cache, "video-members", (rows_key, storage.versions(shards)), fill)


def _rows(table: Table) -> Iterator[Row | None]:
    for start in range(0, len(table), 4096):
        yield from parse_lines(
            [table.record(i) for i in range(start, min(len(table), start + 4096))]
        )


def _place(row: Row, members: _Members, claimed: set[str]) -> Placing:
    try:
        placing = Placing(*members.find(row.video_filepath, row.shard_id, claimed, True))
    except BadData as error:
        return Placing(0, problem=str(error))
    if row.text is None and row.text_filepath:
        try:
            placing.text = members.find(row.text_filepath, placing.shard, claimed, False)
        except BadData:
            placing.text = None  # It may be a loose file.
    return placing


def index_samples(storage: Storage, shards: list[str], measure: bool) -> Table:
    """A `Placing` for each WebDataset sample, with `shard` and `duration` columns.

    With `measure`, a video whose JSON gives no duration is opened to find it.
    """

    def fill(table: TableWriter) -> None:
        numbers, durations = table.column("shard", "i"), table.column("duration", "d")
        digest = RowDigest()
        indexes = for_each_file(lambda shard: tar_index(storage, shard), shards)
        for shard, (path, index) in enumerate(zip(shards, indexes, strict=True)):
            with blame(path):
                for placing, row, seconds in _samples(storage, path, shard, index, measure):
                    table.add([msgspec.msgpack.encode(placing)])
                    numbers.append(shard)
                    durations.append(seconds)
                    digest.add([row])
        table.notes["digest"] = str(digest)

    return cached_table(storage.cache, "video-samples", (storage.versions(shards), measure), fill)


def _samples(
    storage: Storage, path: str, shard: int, index: TarIndex, measure: bool
) -> Iterator[tuple[Placing, Row | None, float]]:
    by_name = {member.name: member for member in index.members}
    for member in index.members:
        if not member.name.lower().endswith(VIDEO_SUFFIXES):
            continue
        try:
            found = []
            for fields in _sidecar_rows(storage, path, member, by_name):
                row = parse_row(fields, needs_duration=False)
                seconds = math.nan if row.duration is None else row.duration
                if row.duration is None and measure:
                    with open_member(storage, path, member) as extent, open_video(extent) as video:
                        seconds = (declared_seconds(*video) or math.nan) - (row.offset or 0)
                found.append((Placing(shard, member, fields=fields), row, seconds))
            yield from found
        except Unreachable:
            raise
        except BadData as error:
            yield Placing(shard, member, str(error)), None, math.nan
    if index.damage:
        yield Placing(shard, problem=index.damage), None, math.nan


def _sidecar_rows(
    storage: Storage, path: str, video: Member, by_name: dict[str, Member]
) -> list[dict[str, Any]]:
    folder, base = posixpath.split(video.name)
    # WebDataset's key ends at the first dot, but names with dots of their own are common.
    keys = posixpath.splitext(video.name)[0], posixpath.join(folder, base.partition(".")[0])
    fields: dict[str, Any] = {}
    for suffix in ".json", ".txt":
        if sidecar := by_name.get(keys[0] + suffix) or by_name.get(keys[1] + suffix):
            with open_member(storage, path, sidecar) as extent:
                content = extent.read(0, extent.size)
            try:
                if suffix == ".json":
                    fields = parse_object(content)
                elif fields.get("text") is None:
                    fields["text"] = " ".join(decode_text(content).splitlines()).strip()
            except BadData as error:
                raise BadData(f"{sidecar.name} {error}") from None
    rows = fields.get("manifest_rows", [fields])  # several segments, as `pack video` writes them
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise BadData("manifest_rows in its JSON must be a list of objects")
    return [{**row, "video_filepath": video.name} for row in rows]
