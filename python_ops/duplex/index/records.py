"""Turning the items of a manifest into the records of an index.

Records are made in chunks, which any process can build. The chunks are then joined in order.
"""

import hashlib
import io
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from python_ops.duplex.conversation.marks import strip_marks
from python_ops.duplex.conversation.structs import (
    Audio,
    Broken,
    Conversation,
    Record,
    Roles,
    TextExample,
    Window,
)
from python_ops.duplex.lhotse.conversions import Conversion, SpeechRows, swapped
from python_ops.duplex.lhotse.cuts import Cut, agent_audio, parse_cut
from python_ops.duplex.lhotse.inputs import Item, Lines
from python_ops.duplex.lhotse.recordings import (
    channels_of,
    check_declared,
    has_command,
    locate,
    refusal,
)
from python_ops.duplex.lhotse.roles import ByChannel, ByFunction, separate_roles
from python_ops.duplex.lhotse.word_alignments import attach_alignments, mark_words
from python_ops.duplex.windows.edges import Windowing
from python_ops.duplex.windows.split import split, without_turns
from python_ops.errors import BadData
from python_ops.storage.members import Members
from python_ops.storage.tables import TableWriter
from python_ops.storage.tars import FileRef

_MOST_SPEAKERS = 50
_COLUMNS = {"duration": "d", "parent_duration": "d", "asr": "b", "is_text": "b", "is_row": "b"}

Stored = tuple[Record, bytes, object]
"""A record, what `encode` gives for it, and what stands for it in the digest."""

_BLOCK_BYTES = 2**20
_CUT_KEYS = ("supervisions", "recording", "tracks", "duration")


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


@dataclass
class RecordMaker:
    """Its fields are the index's cache key."""

    roles: Roles
    swap: bool
    fields: tuple[str, ...] = ()
    assignment: ByChannel | ByFunction | None = None
    with_target: bool = False
    word_alignments: bool = False
    windowing: Windowing | None = None
    own_channels: bool = True
    """Whether the user's audio is their own channels, where the roles are on different ones."""
    allow_commands: bool = False
    tags: Mapping[str, Any] = field(default_factory=dict)
    conversion: Conversion | None = None
    tars: list[str] = field(default_factory=list)
    channel_field: str | None = None

    def blocks(self, items: Iterable[Item], members: Members | None = None) -> Iterator[Block]:
        longest = self.windowing.seconds if self.windowing else math.inf
        block = Block(Speakers(self.roles), longest)
        for item in items:
            if block.size > _BLOCK_BYTES:
                yield block
                block = Block(Speakers(self.roles), longest)
            self._add(item, members, block)
        yield block

    def blocks_of_lines(self, lines: Lines) -> list[Block]:
        return list(self.blocks(lines.items()))

    def _add(self, item: Item, members: Members | None, block: Block) -> None:
        """The cut first, and then its swapped twin. A long one is followed by its windows."""
        raw, name, seconds = item.content, "", math.nan
        stored: list[Stored] = []
        try:
            if isinstance(raw, BadData):
                raise raw
            if isinstance(self.conversion, SpeechRows):
                cut = self._speech_row(self.conversion, raw, item.file, members)
            elif raw.keys().isdisjoint(_CUT_KEYS):
                text = TextExample(item.file, item.line, _text_content(raw))
                return block.add([storable(text)], seconds)
            else:
                name = f"cut {raw['id']}, " if "id" in raw else ""
                cut = self._parsed(raw, item, block.facts)
                if self.conversion and not self.conversion.apply(cut):
                    return None
            stored = self._planned(self._completed(cut, item.line), block)
            seconds = cut.conversation.duration  # Its twin goes by this, even if it is dropped.
            if self.swap and (other_side := swapped(cut, self.roles)):
                stored += self._planned(other_side, block)
            return block.add(stored, seconds)
        except BadData as error:
            cause = str(error)
        except (UnicodeError, OverflowError) as error:
            stored, seconds, cause = [], math.nan, f"holds a value that cannot be stored: {error}"
        location = _storable(f"{name}line {item.line}")
        broken = Broken(_storable(item.file), item.line, location, _storable(cause))
        return block.add([*stored, storable(broken)], seconds)

    def _parsed(self, raw: dict[str, Any], item: Item, facts: dict[str, Any]) -> Cut:
        cut = parse_cut(raw, item.file, item.shar, self.tags)
        talk = cut.conversation
        talk.line = item.line
        if self.word_alignments and mark_words(raw, talk.turns):
            facts["has_alignments"] = True
        is_long = self.windowing is not None and talk.duration > self.windowing.seconds
        if not self.word_alignments and (is_long or any(turn.overhang for turn in talk.turns)):
            attach_alignments(raw, talk.turns, is_long)
        if isinstance(self.assignment, ByFunction):  # The function may load the cut's audio.
            self._refuse_commands(raw, talk)
        if self.assignment:
            self.assignment.apply(cut, raw, item.shar)
        if not isinstance(self.assignment, ByChannel):
            choose = self.own_channels and not self.channel_field
            separate_roles(cut, raw, item.shar, self.roles, choose)
        if not (talk.turns or cut.has_own_target or self.conversion) and len(channels_of(raw)) > 1:
            cut.target = Audio(0, 0)  # A pause in a call does not say whose channel is which.
        if isinstance(cut.target, str):
            facts["lacks_target"] = True
        return cut

    def _completed(self, cut: Cut, line: int) -> Conversation:
        talk = cut.conversation
        talk.task, talk.line = str(self.tags.get("task") or talk.task), line
        if self.channel_field:
            _select_channel(cut, self.channel_field)
        if self.with_target:
            talk.target = agent_audio(cut, self.roles)
        elif cut.target_is_channel and isinstance(cut.target, Audio) and cut.target.tracks:
            talk.target = cut.target  # for `check`, which listens to both sides
        talk.custom = {name: cut.custom[name] for name in self.fields if name in cut.custom}
        return talk

    def _planned(self, talk: Conversation, block: Block) -> list[Stored]:
        stored, roles = storable(talk), self.roles  # First, as it refuses what cannot be stored.
        for audio in talk.audio, talk.target:
            if audio and audio.cut:
                self._refuse_commands(audio.cut, talk)
        block.speakers.note({turn.speaker for turn in talk.turns})
        block.facts["has_cuts"] = True
        if talk.task == "asr" and not any(
            strip_marks(turn.text) for turn in roles.user_turns(talk.turns)
        ):
            return []
        if not self.windowing or talk.duration <= self.windowing.seconds:
            return [stored]
        check_declared(talk.audio)  # A duration in milliseconds would make a million windows.
        windows = split(talk, self.windowing, roles)
        return [storable(without_turns(talk)), *((w, encode(w), facts) for w, facts in windows)]

    def _refuse_commands(self, raw: dict[str, Any], talk: Conversation) -> None:
        if not self.allow_commands and has_command(raw):
            raise refusal(talk.file, f"cut {talk.id}, line {talk.line}")

    def _speech_row(
        self, conversion: SpeechRows, row: dict[str, Any], file: str, members: Members | None
    ) -> Cut:
        name = row.get("audio_filepath")
        if not isinstance(name, str):
            raise BadData(f"audio_filepath is {name!r}, but a path is needed")
        if members is None:
            return conversion.cut(row, file, FileRef(locate(name, file)), self.tags)
        try:
            shard, member = members.find(name, row.get("shard_id"), True)
        except BadData as error:
            raise BadData(f"{name} {error}") from None
        return conversion.cut(row, file, FileRef(self.tars[shard], member), self.tags)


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
