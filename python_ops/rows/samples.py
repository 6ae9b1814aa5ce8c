"""Taking the WebDataset samples of shards as the rows, with no manifest."""

import math
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from python_ops.errors import BadData, Unreachable, raise_machine_fault
from python_ops.rows.columns import Columns, Schema
from python_ops.rows.manifest import Layout, Row, RowDigest, parse_row
from python_ops.rows.shards import AUDIO_SUFFIXES, MemberRefs
from python_ops.rows.webdataset import Measure, ShardSamples
from python_ops.storage.files import Storage, each_file
from python_ops.storage.tables import Table, TableWriter, cached_table
from python_ops.storage.tar.index import Outline, ShardIndex, index_versions, stored_outlines
from python_ops.storage.tar.lazy import OutlinedTable, ShardTables, shard_digest
from python_ops.storage.tar.matching import Found
from python_ops.storage.tar.members import Member, clean_name
from python_ops.storage.tar.reading import shard_index

_OTHER_TRANSCRIPTS = ("text_filepath", "normalized_text", "token_labels")


class _Sample(NamedTuple):
    refs: MemberRefs
    row: Row | None
    seconds: float


def index_samples(
    storage: Storage, shards: list[str], measure: Measure | None, layout: Layout
) -> Table | OutlinedTable:
    """A table of each sample's `MemberRefs`, with `shard` and `duration` columns.

    With `measure`, a file whose JSON gives no duration is opened to find it.
    """
    read = partial(_table, storage, shards, measure, layout)
    outlines = stored_outlines(storage, shards, layout.schema.noun)
    if not outlines or not all(_holds_for(each, layout, storage.encoding) for each in outlines):
        return read()
    table = OutlinedTable(ShardTables(shards, read), outlines, read)
    table.columns["duration"] = np.frombuffer(b"".join(each.numbers for each in outlines), "<f8")
    names = {name for each in outlines for name in (*each.text_fields, *each.other_fields)}
    table.notes["has_text"] = layout.text_field in names
    table.notes["has_transcript"] = not names.isdisjoint((layout.text_field, *_OTHER_TRANSCRIPTS))
    return table


def outline_samples(
    storage: Storage, path: str, index: ShardIndex, schema: Schema, measure: Measure
) -> Outline | None:
    """For a new index, which also gets the lengths that are measured. None if the number of rows
    depends on whether a loader measures them."""
    found, fingerprint = _shard_samples(storage, path, index, 0, measure, Layout(schema))
    rows = found
    if not all(sample.row for sample in found):
        rows = _shard_samples(storage, path, index, 0, None, Layout(schema))[0]
    texts, others = set[str](), set[str]()
    for sample in rows:
        for name, value in (sample.refs.fields or {}).items():
            if value is not None:
                (texts if type(value) in (str, int) else others).add(name)
    seconds = np.array([sample.seconds for sample in found], "<f8").tobytes()
    names = sorted(texts - others), sorted(others)
    outline = Outline(len(found), fingerprint, seconds, storage.encoding, *names)
    return outline if len(rows) == len(found) else None


def _holds_for(outline: Outline, layout: Layout, encoding: str) -> bool:
    """Whether these options give the rows that the default ones gave when it was made."""
    same_rows = layout.text_field == "text" or {"text", layout.text_field}.isdisjoint(
        outline.other_fields
    )
    return same_rows and layout.columns == Columns() and outline.encoding == encoding


def _table(
    storage: Storage,
    shards: list[str],
    measure: Measure | None,
    layout: Layout,
    only: int | None = None,
) -> Table:
    """Of all the shards, or of the one with the number `only`."""
    first, paths = (0, shards) if only is None else (only, [shards[only]])

    def samples_of(place: int) -> tuple[list[_Sample], str]:
        index = shard_index(storage, path := paths[place])
        return _shard_samples(storage, path, index, first + place, measure, layout)

    def fill(table: TableWriter) -> None:
        numbers, durations = table.column("shard", "i"), table.column("duration", "d")
        digest, fingerprints, has_text, has_transcript = RowDigest(), [], False, False
        for samples, fingerprint in each_file(samples_of, paths):
            table.add([msgspec.msgpack.encode(sample.refs) for sample in samples])
            numbers.extend(sample.refs.shard for sample in samples)
            durations.extend(sample.seconds for sample in samples)
            rows = [sample.row for sample in samples]
            has_text = has_text or any(row and row.text is not None for row in rows)
            has_transcript = has_transcript or any(row and row.has_transcript for row in rows)
            digest.add(rows)
            fingerprints.append(fingerprint)
        table.notes.update(digest=str(digest), shard_digest=shard_digest(fingerprints))
        table.notes.update(has_text=has_text, has_transcript=has_transcript)

    versions = storage.versions(paths)
    indexes = index_versions(storage, paths)
    key = first, versions, indexes, bool(measure), layout, storage.encoding
    return cached_table(storage.cache, "samples", key, fill)


def _shard_samples(
    storage: Storage,
    path: str,
    index: ShardIndex | None,
    shard: int,
    measure: Measure | None,
    layout: Layout,
) -> tuple[list[_Sample], str]:
    """With their fingerprint. `shard` is the number of the one at `path`."""
    version = index.version if index else storage.version(path)
    samples, outer = ShardSamples(storage, path, index, layout.schema), sys.exc_info()[1]
    found: list[_Sample] = []
    for member in samples.media:
        try:
            found += list(_rows_of(samples, member, version, shard, measure, layout))
        except Unreachable:
            raise
        except BadData as error:
            raise_machine_fault(error, outer)  # The problem is stored, so it must be the data's.
            found.append(_Sample(MemberRefs(shard, member, str(error)), None, math.nan))
    if samples.damage:
        found.append(_Sample(MemberRefs(shard, problem=samples.damage), None, math.nan))
    return found, samples.fingerprint


def _rows_of(
    samples: ShardSamples,
    member: Member,
    version: str,
    shard: int,
    measure: Measure | None,
    layout: Layout,
) -> Iterator[_Sample]:
    sidecar_fields, sidecars = samples.fields(member)
    from_other_tool = sidecar_fields.keys().isdisjoint({"pack_version", "manifest_rows"})
    described = msgspec.structs.replace(member, sidecars=sidecars, version=version)
    for listed in _sidecar_rows(layout.columns.renamed(sidecar_fields)):
        row = parse_row(fields := listed | {layout.path_field: member.name}, layout)
        seconds = math.nan if row.duration is None else row.duration
        if row.duration is None and measure:
            seconds = samples.seconds(member, measure) - (row.offset or 0)
        audio = None
        if name := layout.schema.sound_field:
            audio = _audio_member(samples, shard, member, fields.get(name))
        refs = MemberRefs(
            shard, described, fields=fields, audio=audio, from_other_tool=from_other_tool
        )
        yield _Sample(refs, row, seconds)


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
