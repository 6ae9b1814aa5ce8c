"""From one raw item of a manifest to the records that an index keeps of it."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from python_ops.duplex.audio import check_declared
from python_ops.duplex.conversation import Broken, Conversation, Record, Roles, TextExample
from python_ops.duplex.conversions import Conversion, SpeechRows
from python_ops.duplex.cuts import Cut, agent_audio, parse_cut
from python_ops.duplex.edges import Windowing
from python_ops.duplex.inputs import Item
from python_ops.duplex.marks import strip_marks
from python_ops.duplex.recordings import locate
from python_ops.duplex.speakers import ByChannel, ByFunction, mixes_roles
from python_ops.duplex.swap import swapped
from python_ops.duplex.windows import split
from python_ops.duplex.word_alignments import mark_words
from python_ops.errors import BadData
from python_ops.storage.members import Members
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


encode = msgspec.msgpack.Encoder(enc_hook=_storable_value).encode
decode = msgspec.msgpack.Decoder(Record, ext_hook=lambda _, npy: np.load(io.BytesIO(npy))).decode


@dataclass
class Findings:
    """What indexing saw, for the loader's checks and warnings."""

    speakers: set[str | None] = field(default_factory=set)
    facts: dict[str, Any] = field(default_factory=dict)
    """The keys "has_cuts", "lacks_target", "has_alignments", and "mixes_roles" with a cut."""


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
    tags: Mapping[str, Any] = field(default_factory=dict)
    conversion: Conversion | None = None
    tars: list[str] = field(default_factory=list)
    channel_field: str | None = None

    def records(self, item: Item, members: Members | None, found: Findings) -> list[Record]:
        """The cut first, and then its swapped twin. A long one is followed by its windows."""
        raw, location = item.content, f"line {item.line}"
        records: list[Record] = []
        try:
            if isinstance(raw, BadData):
                raise raw
            if isinstance(self.conversion, SpeechRows):
                cut = self._speech_row(self.conversion, raw, item.file, members)
            elif raw.keys().isdisjoint(("supervisions", "recording", "tracks", "duration")):
                records = [TextExample(item.file, item.line, _text_content(raw))]
                encode(records)
                return records
            else:
                location = f"cut {raw['id']}, {location}" if "id" in raw else location
                cut = self._parsed(raw, item, found)
                if self.conversion and not self.conversion.apply(cut):
                    return []
            records += self._planned(self._completed(cut, item.line), found)
            if self.swap and (other_side := swapped(cut, self.roles)):
                records += self._planned(other_side, found)
            return records
        except BadData as error:
            cause = str(error)
        except (UnicodeError, OverflowError) as error:
            records, cause = [], f"holds a value that cannot be stored: {error}"
        return [
            *records,
            Broken(_storable(item.file), item.line, _storable(location), _storable(cause)),
        ]

    def _parsed(self, raw: dict[str, Any], item: Item, found: Findings) -> Cut:
        cut = parse_cut(raw, item.file, item.shar, self.tags)
        talk = cut.conversation
        if self.word_alignments and mark_words(raw, talk.turns):
            found.facts["has_alignments"] = True
        if self.assignment:
            self.assignment.apply(cut, raw, item.shar)
        if "mixes_roles" not in found.facts and mixes_roles(raw, talk.turns, self.roles):
            found.facts["mixes_roles"] = _storable(talk.id)
        if isinstance(cut.target, str):
            found.facts["lacks_target"] = True
        return cut

    def _completed(self, cut: Cut, line: int) -> Conversation:
        talk = cut.conversation
        talk.task, talk.line = str(self.tags.get("task") or talk.task), line
        if self.channel_field:
            _select_channel(cut, self.channel_field)
        if self.with_target:
            talk.target = agent_audio(cut, self.roles)
        talk.custom = {name: cut.custom[name] for name in self.fields if name in cut.custom}
        encode(talk)
        return talk

    def _planned(self, talk: Conversation, found: Findings) -> list[Record]:
        speakers, roles = {turn.speaker for turn in talk.turns}, self.roles
        if len(found.speakers) >= _MOST_SPEAKERS:
            speakers &= {*roles.user, *roles.agent}
        found.speakers |= speakers
        found.facts["has_cuts"] = True
        if talk.task == "asr" and not any(
            strip_marks(turn.text) for turn in talk.turns if turn.speaker in roles.user
        ):
            return []
        if not self.windowing or talk.duration <= self.windowing.seconds:
            return [talk]
        check_declared(talk.audio)  # A duration in milliseconds would make a million windows.
        return [*split(talk, self.windowing, roles)]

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
