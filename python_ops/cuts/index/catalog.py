"""One source of conversations or texts, indexed once and then read row by row."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from python_ops.cuts.conversation.structs import Broken, Conversation, TextExample, Window
from python_ops.cuts.index.parallel import map_on_cores
from python_ops.cuts.index.records import RecordMaker, decode, join_chunks
from python_ops.cuts.lhotse.inputs import (
    Item,
    cut_set_items,
    fetch_together,
    manifest_items,
    manifest_lines,
    shar_items,
    shar_shards,
)
from python_ops.cuts.lhotse.moshi import moshi_items, moshi_manifests, words_versions
from python_ops.cuts.lhotse.roles import ByFunction
from python_ops.errors import DataError
from python_ops.plan.catalog import SourceRows, within
from python_ops.storage.files import Storage
from python_ops.storage.paths import base_name
from python_ops.storage.tables import Table, TableWriter, cached_table
from python_ops.storage.tar.index import index_versions
from python_ops.storage.tar.matching import Members
from python_ops.storage.tar.members import TAR_SUFFIXES

_CACHE_VERSION = 4
"""Raise it when the same cuts give other records, so that cached ones are not trusted."""


@dataclass(kw_only=True)
class CutRows(SourceRows):
    table: Table

    @property
    def manifests(self) -> list[str]:
        """The manifests that hold the rows. Empty for Shar and for a `CutSet`."""
        return self.table.notes.get("manifests", [])

    def line(self, index: int) -> tuple[str, int]:
        record, _ = self._read(index)
        return record.file, record.line

    def origin(self, index: int) -> tuple[str, str]:
        talk, window = self._read(index)
        if isinstance(talk, Broken):
            return talk.file, talk.location
        if isinstance(talk, TextExample):
            return talk.file, f"line {talk.line}"
        name = f"cut {talk.id}-{window.number}" if window else f"cut {talk.id}"
        return talk.audio.tracks[0].path if talk.audio.tracks else talk.file, name

    def lacks_transcripts(self) -> bool:
        """Whether there are cuts that can be read, and none of them has text."""
        return "has_cuts" in self.table.notes and "has_transcript" not in self.table.notes

    def record(self, index: int) -> tuple[Conversation | TextExample, Window | None]:
        """A row's conversation or text. For a window, its whole cut and the window."""
        record, window = self._read(index)
        if isinstance(record, Broken):
            raise DataError(record.file, record.location, record.cause)
        return record, window

    def _read(self, index: int) -> tuple[Conversation | TextExample | Broken, Window | None]:
        record = decode(self.table.record(position := self.position(index)))
        if isinstance(record, Window):
            whole = decode(self.table.record(position - record.number - 1))
            return cast(Conversation, whole), record
        return record, None


def index_cuts(maker: RecordMaker, storage: Storage, data: Any, cores: int) -> Table:
    """The index of `data`: a `CutSet`, a list of paths, or Shar shards as their files by field."""
    if not (isinstance(data, list) and isinstance(data[0], str | dict)):
        chunks = maker.chunks(cut_set_items(data))
        return cached_table(storage.cache, "", None, lambda t: join_chunks(t, chunks, maker.roles))
    # With a role function the index is neither cached nor built in other processes: there is no
    # telling whether another run's function, or a copy of this one, gives the same results.
    has_function = isinstance(maker.assignment, ByFunction)
    shars = [[each] if isinstance(each, dict) else shar_shards(storage, each) for each in data]
    files = [path for path, shards in zip(data, shars, strict=True) if not shards]
    moshis = moshi_manifests(storage, files)
    files += [file for shards in shars for shard in shards or [] for file in shard.values()]

    def items() -> Iterator[Item]:
        for path, shards in zip(data, shars, strict=True):
            if path in moshis:
                yield from moshi_items(storage, path)
            elif shards is None:
                yield from manifest_items(storage, path)
            for shard in shards or []:
                yield from shar_items(storage, shard, maker.shar_fields)

    def fill(table: TableWriter) -> None:
        fetch_together(storage, files, maker.shar_fields)
        members = Members(storage, maker.tars) if maker.tars else None
        if members:
            for row in (item.content for item in items()):
                if isinstance(row, dict) and isinstance(row.get("audio_filepath"), str):
                    members.claim(
                        row["audio_filepath"], members.place_of(row.get("shard_id")), True
                    )
        if members or any(shars) or has_function or moshis:
            join_chunks(table, maker.chunks(items(), members), maker.roles)
        else:  # Each line can be indexed without the others.
            runs = (lines for path in data for lines in manifest_lines(storage, path))
            with closing(map_on_cores(maker.chunks_of_lines, runs, cores)) as made:
                join_chunks(table, itertools.chain.from_iterable(made), maker.roles)
        table.notes["manifests"] = [] if any(shars) else data

    versions = storage.versions(files + maker.tars), [words_versions(storage, m) for m in moshis]
    tars = [file for file in files if base_name(file).endswith(TAR_SUFFIXES)] + maker.tars
    indexes = index_versions(storage, tars)
    key = _CACHE_VERSION, data, versions, indexes, maker, os.getcwd(), storage.encoding
    return cached_table(storage.cache, "cuts", None if has_function else key, fill)


def time_axes(parts: Iterable[CutRows], fields: Iterable[str]) -> dict[str, int]:
    """Of the `fields` that are temporal arrays, the axis of time in the first cut that has each."""
    axes: dict[str, int] = {}
    for part, name in itertools.product(parts, fields):
        if (axis := part.table.notes.get(f"time axis of {name}")) is not None:
            axes.setdefault(name, axis)
    return axes


def select_rows(
    table: Table,
    bounds: tuple[float | None, float | None],
    text_seconds: Callable[[TextExample], float] | None,
) -> CutRows:
    """The rows within the duration bounds. `text_seconds` is needed only for a duration budget."""
    columns, digest = table.columns, table.notes["digest"]
    passes = within(columns["duration"], bounds) & within(columns["parent_duration"], bounds)
    kept = np.flatnonzero(passes & columns["is_row"].view(bool))
    durations = columns["duration"][kept]
    if text_seconds and columns["is_text"].any():
        for position in np.flatnonzero(columns["is_text"][kept]):
            example = cast(TextExample, decode(table.record(int(kept[position]))))
            durations[position] = text_seconds(example)
        digest += hashlib.sha1(durations.tobytes(), usedforsecurity=False).hexdigest()
    groups = columns["asr"][kept]
    return CutRows(
        count=len(kept), digest=digest, durations=durations, groups=groups, table=table, kept=kept
    )
