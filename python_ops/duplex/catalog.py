"""One source of conversations or texts, indexed once and then read row by row."""

import hashlib
import io
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import msgspec
import numpy as np

from python_ops.duplex.conversation import Broken, Conversation, Record, Roles, TextExample
from python_ops.duplex.conversions import Conversion, SpeechRows
from python_ops.duplex.cuts import Cut, locate, parse_cut
from python_ops.duplex.inputs import Item, cut_set_items, manifest_items, shar_items, shar_shards
from python_ops.duplex.marks import strip_marks
from python_ops.duplex.swap import swapped
from python_ops.errors import BadData, DataError
from python_ops.plan.catalog import Part, within
from python_ops.storage.files import Storage
from python_ops.storage.members import Members
from python_ops.storage.tables import Table, TableWriter, cached_table
from python_ops.storage.tars import Place

_MOST_SPEAKERS = 50


def _storable_value(value: Any) -> Any:
    """The cuts of a `CutSet` may hold paths, arrays and tensors."""
    if not hasattr(value, "__array__"):
        return str(value)
    if not (array := np.asarray(value)).ndim or array.dtype.hasobject:
        return array.tolist()
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return msgspec.msgpack.Ext(0, file.getvalue())


_encode = msgspec.msgpack.Encoder(enc_hook=_storable_value).encode
_decode = msgspec.msgpack.Decoder(Record, ext_hook=lambda _, npy: np.load(io.BytesIO(npy))).decode


@dataclass(kw_only=True)
class DuplexPart(Part):
    table: Table
    kept: np.ndarray

    @property
    def manifests(self) -> list[str]:
        """The files that hold the rows, unless they are Shar's or a `CutSet`'s."""
        return self.table.notes.get("manifests", [])

    def line(self, index: int) -> tuple[str, int]:
        record = _decode(self.table.record(int(self.kept[index])))
        return record.file, record.line

    def record(self, index: int) -> Conversation | TextExample:
        record = _decode(self.table.record(int(self.kept[index])))
        if isinstance(record, Broken):
            raise DataError(record.file, record.location, record.cause)
        return record


@dataclass
class Indexer:
    """Turns raw items into the rows that are planned. Its fields are the index's cache key."""

    roles: Roles
    swap: bool
    tags: Mapping[str, Any] = field(default_factory=dict)
    conversion: Conversion | None = None
    tars: list[str] = field(default_factory=list)
    fields: tuple[str, ...] = ()
    channel_field: str | None = None

    def index(self, storage: Storage, data: Any) -> Table:
        """`data` is a `CutSet`, or a list of paths, or of Shar shards as their files by field."""
        if not (isinstance(data, list) and isinstance(data[0], str | dict)):
            return cached_table(
                storage.cache, "", None, lambda t: self._fill(t, cut_set_items(data))
            )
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
            members = Members(storage, self.tars) if self.tars else None
            if members:
                for row in (item.content for item in items()):
                    if isinstance(row, dict) and isinstance(row.get("audio_filepath"), str):
                        members.claim(row["audio_filepath"])
            self._fill(table, items(), members)
            table.notes["manifests"] = [] if any(shars) else data

        key = (data, storage.versions(files + self.tars), self, os.getcwd())
        return cached_table(storage.cache, "duplex-rows", key, fill)

    def _fill(
        self, table: TableWriter, items: Iterator[Item], members: Members | None = None
    ) -> None:
        durations, parents = table.column("duration", "d"), table.column("parent_duration", "d")
        groups, texts = table.column("asr", "b"), table.column("is_text", "b")
        digest, roles = hashlib.sha1(usedforsecurity=False), {*self.roles.user, *self.roles.agent}
        speakers: set[str | None] = set()
        for item in items:
            records = self._records(item, members)
            for record in records:
                talk = record if isinstance(record, Conversation) else None
                if talk:
                    found = {turn.speaker for turn in talk.turns}
                    speakers |= found if len(speakers) < _MOST_SPEAKERS else found & roles
                    table.notes["has_cuts"] = True
                    if talk.task == "asr" and not self._user_speaks(talk):
                        continue
                table.add([_encode(record)])
                digest.update(_encode(_essence(record)))
                durations.append(talk.duration if talk else math.nan)
                parents.append(getattr(records[0], "duration", math.nan))
                groups.append(talk is not None and talk.task == "asr")
                texts.append(isinstance(record, TextExample))
        table.notes.update(digest=digest.hexdigest(), speakers=sorted(speakers, key=str))

    def _user_speaks(self, talk: Conversation) -> bool:
        return any(strip_marks(turn.text) for turn in talk.turns if turn.speaker in self.roles.user)

    def _records(self, item: Item, members: Members | None) -> list[Record]:
        raw, location = item.content, f"line {item.line}"
        records: list[Record] = []
        try:
            if isinstance(raw, BadData):
                raise raw
            if isinstance(self.conversion, SpeechRows):
                cut = self._speech_row(self.conversion, raw, item.file, members)
            elif raw.keys().isdisjoint(("supervisions", "recording", "tracks", "duration")):
                records = [TextExample(item.file, item.line, _text_content(raw))]
                _encode(records)
                return records
            else:
                location = f"cut {raw['id']}, {location}" if "id" in raw else location
                cut = parse_cut(raw, item.file, item.shar, self.tags)
                if self.conversion and not self.conversion.apply(cut):
                    return []
            cut.conversation.task = str(self.tags.get("task") or cut.conversation.task)
            cut.conversation.line = item.line
            if self.channel_field:
                _select_channel(cut, self.channel_field)
            cut.conversation.custom = {k: cut.custom[k] for k in self.fields if k in cut.custom}
            _encode(cut.conversation)
            records.append(cut.conversation)
            if self.swap and (other_side := swapped(cut, self.roles)):
                records.append(other_side)
            return records
        except BadData as error:
            cause = str(error)
        except (UnicodeError, OverflowError) as error:
            records, cause = [], f"holds a value that cannot be stored: {error}"
        return [
            *records,
            Broken(_storable(item.file), item.line, _storable(location), _storable(cause)),
        ]

    def _speech_row(
        self, conversion: SpeechRows, row: dict[str, Any], file: str, members: Members | None
    ) -> Cut:
        name = row.get("audio_filepath")
        if not isinstance(name, str):
            raise BadData(f"audio_filepath is {name!r}, but a path is needed")
        if members is None:
            return conversion.cut(row, file, Place(locate(name, file)), self.tags)
        try:
            shard, member = members.find(name, row.get("shard_id"), True)
        except BadData as error:
            raise BadData(f"{name} {error}") from None
        return conversion.cut(row, file, Place(self.tars[shard], member), self.tags)


def _select_channel(cut: Cut, name: str) -> None:
    if type(channel := cut.custom.get(name)) is not int or channel < 0:
        raise BadData(f"its custom {name} is {channel!r}, but channel_selector needs an index")
    cut.conversation.audio.channel = channel


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _text_content(raw: dict[str, Any]) -> str | list[int]:
    ids, text = raw.get("input_ids"), raw.get("text")
    if isinstance(ids, list) and all(type(token) is int and abs(token) < 2**63 for token in ids):
        return ids
    if ids is None and isinstance(text, str):
        return text
    raise BadData("is neither a cut nor a text example, which has text or a list of input_ids")


def _essence(record: Record) -> object:
    """What makes a row the same row, wherever its files are."""
    if isinstance(record, Conversation):
        return record.id, record.duration, record.turns, record.task, record.prompt
    return record.content if isinstance(record, TextExample) else None


def select_rows(
    table: Table,
    bounds: tuple[float | None, float | None],
    text_seconds: Callable[[TextExample], float] | None,
) -> DuplexPart:
    """The rows within the duration bounds. `text_seconds` is needed only for a duration budget."""
    columns, digest = table.columns, table.notes["digest"]
    kept = np.flatnonzero(
        within(columns["duration"], bounds) & within(columns["parent_duration"], bounds)
    )
    durations = columns["duration"][kept]
    if text_seconds and columns["is_text"].any():
        for place in np.flatnonzero(columns["is_text"][kept]):
            durations[place] = text_seconds(
                cast(TextExample, _decode(table.record(int(kept[place]))))
            )
        digest += hashlib.sha1(durations.tobytes(), usedforsecurity=False).hexdigest()
    groups = columns["asr"][kept]
    return DuplexPart(
        count=len(kept), digest=digest, durations=durations, groups=groups, table=table, kept=kept
    )
