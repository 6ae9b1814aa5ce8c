"""Records as an index stores them, in blocks that any process can make and one then joins."""

import hashlib
import io
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from python_ops.duplex.conversation.structs import (
    Broken,
    Conversation,
    Record,
    Roles,
    TextExample,
    Window,
)
from python_ops.storage.tables import TableWriter

_MOST_SPEAKERS = 50
_COLUMNS = {"duration": "d", "parent_duration": "d", "asr": "b", "is_text": "b", "is_row": "b"}

Stored = tuple[Record, bytes, object]
"""A record, what `encode` gives for it, and what stands for it in the digest."""


def _storable_value(value: Any) -> Any:
    """The cuts of a `CutSet` may hold paths, arrays and tensors."""
    if not hasattr(value, "__array__"):
        return str(value)
    if not (array := np.asarray(value)).ndim or array.dtype.hasobject:
        return array.tolist()
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return msgspec.msgpack.Ext(0, file.getvalue())


encode = msgspec.msgpack.Encoder(enc_hook=_storable_value).encode
decode = msgspec.msgpack.Decoder(Record, ext_hook=lambda _, npy: np.load(io.BytesIO(npy))).decode


@dataclass
class Speakers:
    """The first 50 or so that are met, and any later one who has a role."""

    roles: Roles
    found: set[str | None] = field(default_factory=set)
    steps: list[set[str | None]] = field(default_factory=list)
    """The speakers of each cut that had a new one. Noting these again has the effect of all."""

    def note(self, speakers: set[str | None]) -> None:
        if len(self.found) >= _MOST_SPEAKERS:
            speakers = set(filter(self.roles.of_speaker, speakers))
        if not speakers <= self.found:
            self.found |= speakers
            self.steps.append(speakers)


@dataclass
class Block:
    """The part of an index that comes from some consecutive items."""

    speakers: Speakers
    longest: float
    """The seconds of the longest window, or infinity."""
    facts: dict[str, Any] = field(default_factory=dict)
    """The keys "has_cuts", "lacks_target" and "has_alignments"."""
    records: list[bytes] = field(default_factory=list)
    size: int = 0
    """Of the records, in bytes."""
    values: list[float] = field(default_factory=list)
    """Those of `_COLUMNS`, record after record."""
    essences: bytearray = field(default_factory=bytearray)
    """What the digest is taken of."""

    def add(self, stored: list[Stored], cut_seconds: float) -> None:
        """The records of one item. The duration bounds apply to each, and to `cut_seconds`."""
        longest = self.longest
        parent = longest if cut_seconds > longest else cut_seconds
        for record, encoded, essence in stored:
            if type(record) is Conversation:
                seconds, is_asr = record.duration, record.task == "asr"
                is_row = seconds <= longest
                self.values += seconds if is_row else longest, parent, is_asr, False, is_row
            elif type(record) is Window:  # It is planned as its cut was.
                self.values += longest, parent, is_asr, False, True
            else:
                self.values += math.nan, parent, False, type(record) is TextExample, True
            self.records.append(encoded)
            self.size += len(encoded)
            self.essences += encode(essence)


def storable(record: Conversation | TextExample | Broken) -> Stored:
    return record, encode(record), _essence(record)


def _essence(record: Record) -> object:
    """What makes a row the same row, wherever its files are. Loader states hold its digest."""
    if isinstance(record, Conversation):
        turns = [(turn.speaker, turn.start, turn.end, turn.text) for turn in record.turns]
        return record.id, record.duration, turns, record.task, record.prompt
    return record.content if isinstance(record, TextExample) else None


def join_blocks(table: TableWriter, blocks: Iterable[Block], roles: Roles) -> None:
    """The table is the same however its items were divided into blocks."""
    columns = [table.column(name, code) for name, code in _COLUMNS.items()]
    digest, speakers = hashlib.sha1(usedforsecurity=False), Speakers(roles)
    for block in blocks:
        table.add(block.records)
        digest.update(block.essences)
        for place, column in enumerate(columns):
            column.fromlist(block.values[place :: len(columns)])
        for step in block.speakers.steps:
            speakers.note(step)
        for name, fact in block.facts.items():
            table.notes.setdefault(name, fact)
    table.notes.update(digest=digest.hexdigest(), speakers=sorted(speakers.found, key=str))
