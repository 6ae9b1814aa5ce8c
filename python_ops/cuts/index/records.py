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

from python_ops.cuts.conversation.marks import has_marks, is_untimed, strip_marks
from python_ops.cuts.conversation.structs import (
    Audio,
    Broken,
    Conversation,
    Record,
    Roles,
    TextExample,
    Window,
)
from python_ops.cuts.lhotse.arrays import arrays_of
from python_ops.cuts.lhotse.conversions import Conversion, ReverseRole, SpeechRows, swapped
from python_ops.cuts.lhotse.cuts import (
    ParsedCut,
    agent_audio,
    checking_fields,
    parse_cut,
    supervisions,
)
from python_ops.cuts.lhotse.inputs import AUDIO_FIELDS, Item, LineBatch
from python_ops.cuts.lhotse.moshi import AGENT_CHANNEL, USER_CHANNEL
from python_ops.cuts.lhotse.recordings import (
    channels_of,
    check_declared,
    has_command,
    locate,
    refusal,
)
from python_ops.cuts.lhotse.roles import ByChannel, ByFunction, separate_roles
from python_ops.cuts.lhotse.word_alignments import attach_alignments, mark_words, time_words
from python_ops.cuts.windows.edges import Windowing
from python_ops.cuts.windows.split import split, without_turns
from python_ops.errors import BadData, Mismatch
from python_ops.storage.tables import TableWriter
from python_ops.storage.tar.matching import Members
from python_ops.storage.tar.reading import FileRef

_MOST_SPEAKERS = 50
_COLUMNS = {"duration": "d", "parent_duration": "d", "asr": "b", "is_text": "b", "is_row": "b"}

EncodedRecord = tuple[Record, bytes, object]
"""A record, its encoded bytes, and its fingerprint."""

_CHUNK_BYTES = 2**20
_CUT_KEYS = ("supervisions", "recording", "tracks", "duration")


def _encode_other(value: Any) -> Any:
    """Encode what msgpack cannot: the cuts of a `CutSet` may hold paths, arrays and tensors."""
    if not hasattr(value, "__array__"):
        return str(value)
    if not (array := np.asarray(value)).ndim or array.dtype.hasobject:
        return array.tolist()
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return msgspec.msgpack.Ext(0, file.getvalue())


encode = msgspec.msgpack.Encoder(enc_hook=_encode_other).encode
decode = msgspec.msgpack.Decoder(Record, ext_hook=lambda _, npy: np.load(io.BytesIO(npy))).decode


@dataclass
class SpeakerSet:
    """The speakers to name in messages: about the first 50, and any later one who has a role."""

    roles: Roles
    found: set[str | None] = field(default_factory=set)
    additions: list[set[str | None]] = field(default_factory=list)
    """The speakers of each cut that brought a new one. Noting these in order rebuilds `found`."""

    def note(self, speakers: set[str | None]) -> None:
        if len(self.found) >= _MOST_SPEAKERS:
            speakers = set(filter(self.roles.of_speaker, speakers))
        if not speakers <= self.found:
            self.found |= speakers
            self.additions.append(speakers)


@dataclass
class IndexChunk:
    """The records and column values of some consecutive items."""

    speakers: SpeakerSet
    longest: float
    """The seconds of the longest window, or infinity."""
    notes: dict[str, Any] = field(default_factory=dict)
    """For the table's notes, which keep each key's first value."""
    records: list[bytes] = field(default_factory=list)
    size: int = 0
    """The bytes in `records`."""
    values: list[float] = field(default_factory=list)
    """The values of `_COLUMNS`, record after record."""
    fingerprints: bytearray = field(default_factory=bytearray)
    """The records' encoded fingerprints, from which the digest is taken."""

    def add(self, records: list[EncodedRecord], cut_seconds: float) -> None:
        """Add one item's records. Duration bounds will apply to each, and to `cut_seconds`."""
        longest = self.longest
        parent = longest if cut_seconds > longest else cut_seconds
        for record, encoded, fingerprint in records:
            if type(record) is Conversation:
                seconds, is_asr = record.duration, record.task == "asr"
                is_row = seconds <= longest
                self.values += seconds if is_row else longest, parent, is_asr, False, is_row
            elif type(record) is Window:  # `is_asr` is that of its cut, just before it.
                self.values += longest, parent, is_asr, False, True
            else:
                self.values += math.nan, parent, False, type(record) is TextExample, True
            self.records.append(encoded)
            self.size += len(encoded)
            self.fingerprints += encode(fingerprint)


def _with_encoding(record: Conversation | TextExample | Broken) -> EncodedRecord:
    return record, encode(record), _fingerprint(record)


def _fingerprint(record: Record) -> object:
    """What identifies a row, wherever its files are. Saved loader states hold a digest of these."""
    if isinstance(record, Conversation):
        turns = [(turn.speaker, turn.start, turn.end, turn.text) for turn in record.turns]
        return record.id, record.duration, turns, record.task, record.prompt
    return record.content if isinstance(record, TextExample) else None


def join_chunks(table: TableWriter, chunks: Iterable[IndexChunk], roles: Roles) -> None:
    """Write the chunks in order. The table is the same however the items were divided."""
    columns = [table.column(name, code) for name, code in _COLUMNS.items()]
    digest, speakers = hashlib.sha1(usedforsecurity=False), SpeakerSet(roles)
    for chunk in chunks:
        table.add(chunk.records)
        digest.update(chunk.fingerprints)
        for position, column in enumerate(columns):
            column.fromlist(chunk.values[position :: len(columns)])
        for addition in chunk.speakers.additions:
            speakers.note(addition)
        for name, value in chunk.notes.items():
            table.notes.setdefault(name, value)
    table.notes.update(digest=digest.hexdigest(), speakers=sorted(speakers.found, key=str))


@dataclass
class RecordMaker:
    """Makes records from items under the loader's options. Its repr is part of the cache key."""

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
    with_audio: bool = True
    times_words: bool = False
    """Whether `timed_words` is given, which takes the word alignments of turns without marks."""
    aligns_agent: bool = False
    """Whether forced alignment will listen to the agent's audio."""

    @property
    def shar_fields(self) -> tuple[str, ...]:
        """Those whose tars are needed."""
        return (*AUDIO_FIELDS * self.with_audio, *(f for f in self.fields if f not in AUDIO_FIELDS))

    def chunks(self, items: Iterable[Item], members: Members | None = None) -> Iterator[IndexChunk]:
        longest = self.windowing.seconds if self.windowing else math.inf
        chunk = IndexChunk(SpeakerSet(self.roles), longest)
        for item in items:
            if chunk.size > _CHUNK_BYTES:
                yield chunk
                chunk = IndexChunk(SpeakerSet(self.roles), longest)
            self._add(item, members, chunk)
        yield chunk

    def chunks_of_lines(self, lines: LineBatch) -> list[IndexChunk]:
        return list(self.chunks(lines.items()))

    def _add(self, item: Item, members: Members | None, chunk: IndexChunk) -> None:
        """Add an item's cut, then its role-swapped copy. Each long one precedes its windows."""
        raw, name, seconds = item.content, "", math.nan
        records: list[EncodedRecord] = []
        try:
            if isinstance(raw, BadData):
                raise raw
            if isinstance(self.conversion, SpeechRows):
                cut = self._speech_row(self.conversion, raw, item.file, members)
            elif raw.keys().isdisjoint(_CUT_KEYS):
                text = TextExample(item.file, item.line, _text_content(raw))
                return chunk.add([_with_encoding(text)], seconds)
            else:
                name = f"cut {raw['id']}, " if "id" in raw else ""
                cut = self._parsed(raw, item, chunk.notes)
                self._find_arrays(cut.conversation, raw, item, chunk.notes)
                if self.conversion and not self.conversion.apply(cut):
                    return None
            records = self._records_of(self._with_options(cut, item.line), chunk)
            seconds = cut.conversation.duration  # Duration bounds judge the swapped copy by it.
            if self.swap and (other_side := swapped(cut, self.roles)):
                records += self._records_of(other_side, chunk)
            return chunk.add(records, seconds)
        except BadData as error:
            cause = str(error)
        except (UnicodeError, OverflowError) as error:
            records, seconds, cause = [], math.nan, f"holds a value that cannot be stored: {error}"
        location = _escaped(f"{name}line {item.line}")
        broken = Broken(_escaped(item.file), item.line, location, _escaped(cause))
        return chunk.add([*records, _with_encoding(broken)], seconds)

    def _parsed(self, raw: dict[str, Any], item: Item, notes: dict[str, Any]) -> ParsedCut:
        cut = parse_cut(raw, item.file, item.shar, self.tags, self.with_audio)
        talk = cut.conversation
        talk.line = item.line
        if self.word_alignments and mark_words(raw, talk.turns):
            notes["has_alignments"] = True
        if self.times_words:
            time_words(raw, talk.turns)
        is_long = self.windowing is not None and talk.duration > self.windowing.seconds
        if not self.word_alignments and (is_long or any(turn.overhang for turn in talk.turns)):
            attach_alignments(raw, talk.turns, is_long)
        if isinstance(self.assignment, ByFunction):  # The function may load the cut's audio.
            self._refuse_commands(raw, talk)
        assignment = self.assignment
        if item.is_moshi and not isinstance(assignment, ByChannel):
            assignment = ByChannel((USER_CHANNEL,), (AGENT_CHANNEL,), self.roles)
        if isinstance(assignment, ByChannel):
            channels = {tuple(channels_of(turn)) for turn in supervisions(raw)}
            is_shared = len(channels) == 1 < len({turn.speaker for turn in talk.turns})
            notes["speakers_share_a_channel" if is_shared else "roles_go_by_channel"] = True
        if assignment:
            assignment.apply(cut, raw, item.shar)
        if self.with_audio and not isinstance(assignment, ByChannel):
            choose = self.own_channels and not self.channel_field
            separate_roles(cut, raw, item.shar, self.roles, choose)
        if not (talk.turns or cut.has_own_target or self.conversion) and len(channels_of(raw)) > 1:
            cut.target = Audio(0, 0)  # With no turns, the agent's channel is unknown: use silence.
        if isinstance(cut.target, str):
            notes["lacks_target"] = True
        return cut

    def _find_arrays(
        self, talk: Conversation, raw: dict[str, Any], item: Item, notes: dict[str, Any]
    ) -> None:
        if not self.fields:
            return
        with checking_fields():
            talk.arrays = arrays_of(raw, self.fields, item.file, item.shar)
        for name, (array, *_) in talk.arrays.items():
            if array.axis is not None:
                notes.setdefault(f"time axis of {name}", array.axis)
        if talk.has_temporal_arrays and (self.swap or isinstance(self.conversion, ReverseRole)):
            cause = (
                f"its roles are to be exchanged, which its {', '.join(talk.arrays)} cannot follow"
            )
            raise Mismatch(item.file, f"cut {talk.id}", cause)

    def _with_options(self, cut: ParsedCut, line: int) -> Conversation:
        talk = cut.conversation
        talk.task, talk.line = str(self.tags.get("task") or talk.task), line
        if self.channel_field:
            _select_channel(cut, self.channel_field)
        if self.with_target or (self.aligns_agent and cut.has_own_target):
            talk.target = agent_audio(cut, self.roles)
        elif cut.target_is_channel and isinstance(cut.target, Audio) and cut.target.tracks:
            talk.target = cut.target  # for `check`, which listens to both sides
        plain = (name for name in self.fields if name in cut.custom and name not in talk.arrays)
        talk.custom = {name: cut.custom[name] for name in plain}
        return talk

    def _records_of(self, talk: Conversation, chunk: IndexChunk) -> list[EncodedRecord]:
        encoded = _with_encoding(talk)  # Raises early if it is unstorable.
        roles = self.roles
        for audio in talk.audio, talk.target:
            if audio and audio.cut:
                self._refuse_commands(audio.cut, talk)
        chunk.speakers.note({turn.speaker for turn in talk.turns})
        chunk.notes["has_cuts"] = True
        for turn in talk.turns if self.times_words else ():
            if has_marks(turn.text):
                chunk.notes[f"{roles.of(turn)} has timed words"] = True
            elif is_untimed(turn.text):
                chunk.notes[f"{roles.of(turn)} has untimed words"] = True
        if talk.task == "asr" and not any(
            strip_marks(turn.text) for turn in roles.user_turns(talk.turns)
        ):
            return []
        if not self.windowing or talk.duration <= self.windowing.seconds:
            return [encoded]
        check_declared(talk.audio)  # A duration in milliseconds would make a million windows.
        windows = split(talk, self.windowing, roles)
        return [
            _with_encoding(without_turns(talk)),
            *((w, encode(w), fingerprint) for w, fingerprint in windows),
        ]

    def _refuse_commands(self, raw: dict[str, Any], talk: Conversation) -> None:
        if not self.allow_commands and has_command(raw):
            raise refusal(talk.file, f"cut {talk.id}, line {talk.line}")

    def _speech_row(
        self, conversion: SpeechRows, row: dict[str, Any], file: str, members: Members | None
    ) -> ParsedCut:
        name = row.get("audio_filepath")
        if not isinstance(name, str):
            raise BadData(f"audio_filepath is {name!r}, but a path is needed")
        if members is None:
            return conversion.cut(row, file, FileRef(locate(name, file)), self.tags)
        try:
            shard, member = members.find(name, members.place_of(row.get("shard_id")), True)
        except BadData as error:
            raise BadData(f"{name} {error}") from None
        return conversion.cut(row, file, FileRef(self.tars[shard], member), self.tags)


def _select_channel(cut: ParsedCut, name: str) -> None:
    if type(channel := cut.custom.get(name)) is not int or channel < 0:
        raise BadData(f"its custom {name} is {channel!r}, but channel_selector needs an index")
    cut.conversation.audio.channel = channel


def _escaped(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _text_content(raw: dict[str, Any]) -> str | list[int]:
    ids, text = raw.get("input_ids"), raw.get("text")
    if isinstance(ids, list) and all(type(token) is int and abs(token) < 2**63 for token in ids):
        return ids
    if ids is None and isinstance(text, str):
        return text
    raise BadData("is neither a cut nor a text example, which has text or a list of input_ids")
