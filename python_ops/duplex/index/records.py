"""From one raw item of a manifest to the records that an index keeps of it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from python_ops.duplex.audio import check_declared
from python_ops.duplex.conversation.marks import strip_marks
from python_ops.duplex.conversation.structs import Audio, Broken, Conversation, Roles, TextExample
from python_ops.duplex.index.blocks import Block, Speakers, Stored, encode, storable
from python_ops.duplex.lhotse.commands import has_command, refusal
from python_ops.duplex.lhotse.conversions import Conversion, SpeechRows
from python_ops.duplex.lhotse.cuts import Cut, agent_audio, parse_cut
from python_ops.duplex.lhotse.inputs import Item, Lines
from python_ops.duplex.lhotse.recordings import channels_of, locate
from python_ops.duplex.lhotse.roles import separate_roles
from python_ops.duplex.lhotse.speakers import ByChannel, ByFunction
from python_ops.duplex.lhotse.swap import swapped
from python_ops.duplex.lhotse.word_alignments import attach_alignments, mark_words
from python_ops.duplex.windows.edges import Windowing
from python_ops.duplex.windows.split import split, without_turns
from python_ops.errors import BadData
from python_ops.storage.members import Members
from python_ops.storage.tars import FileRef

_BLOCK_BYTES = 2**20
_CUT_KEYS = ("supervisions", "recording", "tracks", "duration")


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
