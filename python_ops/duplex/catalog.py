"""One source of conversations or texts, indexed once and then read row by row."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from python_ops.duplex.conversation import Broken, Conversation, Record, TextExample, Window
from python_ops.duplex.inputs import Item, cut_set_items, manifest_items, shar_items, shar_shards
from python_ops.duplex.records import Findings, RecordMaker, decode, encode
from python_ops.duplex.speakers import ByFunction
from python_ops.errors import DataError
from python_ops.plan.catalog import Part, within
from python_ops.storage.files import Storage
from python_ops.storage.members import Members
from python_ops.storage.tables import Table, TableWriter, cached_table


@dataclass(kw_only=True)
class DuplexPart(Part):
    table: Table
    kept: np.ndarray

    @property
    def manifests(self) -> list[str]:
        """The files that hold the rows, unless they are Shar's or a `CutSet`'s."""
        return self.table.notes.get("manifests", [])

    def line(self, index: int) -> tuple[str, int]:
        record, _ = self._read(index)
        return record.file, record.line

    def record(self, index: int) -> tuple[Conversation | TextExample, Window | None]:
        """A row. For a window, the whole cut that it belongs to, and the window."""
        record, window = self._read(index)
        if isinstance(record, Broken):
            raise DataError(record.file, record.location, record.cause)
        return record, window

    def _read(self, index: int) -> tuple[Conversation | TextExample | Broken, Window | None]:
        record = decode(self.table.record(place := int(self.kept[index])))
        if isinstance(record, Window):
            return cast(Conversation, decode(self.table.record(place - record.number - 1))), record
        return record, None


def index_cuts(maker: RecordMaker, storage: Storage, data: Any) -> Table:
    """`data` is a `CutSet`, or a list of paths, or of Shar shards as their files by field."""
    if not (isinstance(data, list) and isinstance(data[0], str | dict)):
        return cached_table(storage.cache, "", None, lambda t: _fill(t, maker, cut_set_items(data)))
    shars = [[each] if isinstance(each, dict) else shar_shards(storage, each) for each in data]
    files = [path for path, shards in zip(data, shars, strict=True) if not shards]
    files += [file for shards in shars for shard in shards or [] for file in shard.values()]

    def items() -> Iterator[Item]:
        for path, shards in zip(data, shars, strict=True):
            if shards is None:
                yield from manifest_items(storage, path)
            for shard in shards or []:
                yield from shar_items(storage, shard)

    def fill(table: TableWriter) -> None:
        members = Members(storage, maker.tars) if maker.tars else None
        if members:
            for row in (item.content for item in items()):
                if isinstance(row, dict) and isinstance(row.get("audio_filepath"), str):
                    members.claim(row["audio_filepath"])
        _fill(table, maker, items(), members)
        table.notes["manifests"] = [] if any(shars) else data

    key = (data, storage.versions(files + maker.tars), maker, os.getcwd())
    # Nothing tells whether a function is the one that an earlier index was made with.
    is_known = not isinstance(maker.assignment, ByFunction)
    return cached_table(storage.cache, "duplex-rows", key if is_known else None, fill)


def _fill(
    table: TableWriter, maker: RecordMaker, items: Iterator[Item], members: Members | None = None
) -> None:
    durations, parents = table.column("duration", "d"), table.column("parent_duration", "d")
    groups, texts = table.column("asr", "b"), table.column("is_text", "b")
    rows = table.column("is_row", "b")
    digest, found = hashlib.sha1(usedforsecurity=False), Findings()
    longest = maker.windowing.seconds if maker.windowing else math.inf
    for item in items:
        first = len(table)
        for record in maker.records(item, members, found):
            if not isinstance(record, Window):  # A window is planned as its cut was.
                talk = record if isinstance(record, Conversation) else None
            table.add([encode(record)])
            digest.update(encode(_essence(record)))
            durations.append(min(talk.duration, longest) if talk else math.nan)
            parents.append(durations[first])
            groups.append(talk is not None and talk.task == "asr")
            texts.append(isinstance(record, TextExample))
            rows.append(not (record is talk and talk.duration > longest))
    speakers = sorted(found.speakers, key=str)
    table.notes.update(found.facts, digest=digest.hexdigest(), speakers=speakers)


def _essence(record: Record) -> object:
    """What makes a row the same row, wherever its files are."""
    if isinstance(record, Conversation):
        turns = [(turn.speaker, turn.start, turn.end, turn.text) for turn in record.turns]
        return record.id, record.duration, turns, record.task, record.prompt
    if isinstance(record, Window):
        return record
    return record.content if isinstance(record, TextExample) else None


def select_rows(
    table: Table,
    bounds: tuple[float | None, float | None],
    text_seconds: Callable[[TextExample], float] | None,
) -> DuplexPart:
    """The rows within the duration bounds. `text_seconds` is needed only for a duration budget."""
    columns, digest = table.columns, table.notes["digest"]
    passes = within(columns["duration"], bounds) & within(columns["parent_duration"], bounds)
    kept = np.flatnonzero(passes & columns["is_row"].view(bool))
    durations = columns["duration"][kept]
    if text_seconds and columns["is_text"].any():
        for place in np.flatnonzero(columns["is_text"][kept]):
            durations[place] = text_seconds(
                cast(TextExample, decode(table.record(int(kept[place]))))
            )
        digest += hashlib.sha1(durations.tobytes(), usedforsecurity=False).hexdigest()
    groups = columns["asr"][kept]
    return DuplexPart(
        count=len(kept), digest=digest, durations=durations, groups=groups, table=table, kept=kept
    )
