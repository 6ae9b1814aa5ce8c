"""Lhotse's cuts, in their dictionary form, as conversations. Lhotse itself is not needed here."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from python_ops.cuts.conversation.structs import (
    GRACE_SECONDS,
    Audio,
    Conversation,
    Overhang,
    Roles,
    Turn,
)
from python_ops.cuts.lhotse.recordings import SharMembers, audible, audio_of, plain_cuts
from python_ops.cuts.lhotse.target import ambiguous_start, target_of
from python_ops.errors import BadData
from python_ops.media.audio.mono import TOLERANCE_SECONDS
from python_ops.storage.lines import MOST_SECONDS, parse_seconds

NO_TARGET = "has no target_audio"
MARK_UNIT_FIELD = "mark_seconds"
"""The field of a supervision's `custom` in which `align` notes the seconds of one time mark."""
_SAME_SECONDS = 0.001
_CUT_TYPES = ("MonoCut", "MultiCut", "MixedCut", "PaddingCut", "Cut")
_MALFORMED = (KeyError, TypeError, AttributeError, IndexError, ValueError, RecursionError)


@dataclass
class ParsedCut:
    """A conversation, and the other contents of its cut, which only indexing needs."""

    conversation: Conversation
    custom: dict[str, Any]
    target: Audio | str
    """The agent's audio, or why there is none."""
    raw: dict[str, Any] | None = None
    """The cut's dictionary, kept to check its custom `target_audio` if `target` comes from that."""
    target_is_channel: bool = False

    @property
    def has_own_target(self) -> bool:
        """Whether it has a custom `target_audio`, usable or not."""
        return self.target != NO_TARGET

    def use_channel_as_target(self, audio: Audio) -> None:
        self.target, self.raw, self.target_is_channel = audio, None, True


def parse_cut(
    raw: dict[str, Any],
    file: str,
    shar: SharMembers,
    tags: Mapping[str, Any],
    with_audio: bool = True,
) -> ParsedCut:
    """Without audio, nothing that the cut says of its recordings is looked at."""
    try:
        if raw.get("type") not in _CUT_TYPES:
            raise BadData(f"is no cut: its type is {raw.get('type')!r}, not one of {_CUT_TYPES}")
        duration, turns, custom = _flatten(raw)
        custom = {**custom, **tags}
        if not duration:
            raise BadData("its duration is 0")
        audio = audio_of(raw, duration, file, shar) if with_audio else Audio(0, 0)
        try:
            target: Audio | str = NO_TARGET if with_audio else Audio(0, 0)
            if with_audio and (custom.get("target_audio") or "target_audio" in shar):
                target = target_of(raw, duration, file, shar)
        except BadData as error:
            target = f"its target_audio {error}"
        task = _text("task", custom.get("task")) or "s2s_duplex"
        prompt = _text("system_prompt", custom.get("system_prompt")) or None
        conversation = Conversation(str(raw["id"]), file, duration, turns, audio, task, prompt)
        conversation.hears_agent = target == NO_TARGET
        return ParsedCut(conversation, custom, target, None if "target_audio" in shar else raw)
    except _MALFORMED as error:
        raise _malformed(error) from None


@contextmanager
def checking_fields() -> Iterator[None]:
    """Turn the errors from reading a malformed cut's dictionary into `BadData`."""
    try:
        yield
    except _MALFORMED as error:
        raise _malformed(error) from None


def _malformed(error: Exception) -> BadData:
    if isinstance(error, KeyError):
        return BadData(f"lacks the field {error}")
    return BadData(f"has a field of the wrong kind: {error}")


def make_turn(speaker: Any, start: Any, duration: Any, text: Any) -> Turn:
    begin = parse_seconds("a turn's start", start, -MOST_SECONDS)
    end = round(begin + parse_seconds("a turn's duration", duration), 8)
    return Turn(None if speaker is None else str(speaker), begin, end, _text("a turn's text", text))


def _text(name: str, value: Any) -> str:
    if isinstance(value, str) or value is None:
        return value or ""
    raise BadData(f"{name} is {value!r}, but it must be a string")


def supervisions(raw: dict[str, Any]) -> list[dict[str, Any]]:
    """A cut's supervision dictionaries, in the order of its conversation's turns."""
    return [turn for _, cut in plain_cuts(raw) for turn in cut.get("supervisions") or []]


def agent_audio(cut: ParsedCut, roles: Roles) -> Audio:
    """The agent's audio, checked. It may end before the conversation, but not before its turns."""
    talk, audio = cut.conversation, cut.target
    ends = [turn.end for turn in roles.agent_turns(talk.turns) if turn.text]
    if talk.task == "asr" and not ends:
        return Audio(0, 0) if isinstance(audio, str) else audio
    if isinstance(audio, str):
        advice = ": target_sample_rate needs that, or agent_channel"
        raise BadData(audio + advice * (audio == NO_TARGET))
    declared, needed = audio.declared_seconds, min(talk.duration, max([0.0, *ends]))
    with checking_fields():
        if cut.raw and (problem := ambiguous_start(cut.raw, needed)):
            raise BadData(problem)
    seconds = talk.duration if declared is None else min(talk.duration, declared - audio.offset)
    if needed > seconds + TOLERANCE_SECONDS:
        raise BadData(f"its target_audio holds {seconds:g} s of the {needed:g} s of its turns")
    # Shar declares the cut's duration, however short the audio that it holds.
    if declared is None:
        audio = replace(audio, needed=needed)
    return replace(audio, seconds=max(0.0, min(seconds, audio.seconds)))


def _flatten(raw: dict[str, Any]) -> tuple[float, list[Turn], dict[str, Any]]:
    """A cut's duration, turns and custom fields."""
    if "tracks" not in raw:
        duration = parse_seconds("duration", raw["duration"])
        turns = [_turn(each, raw, duration) for each in raw.get("supervisions") or []]
        return duration, turns, raw.get("custom") or {}
    duration, turns = 0.0, []
    custom: dict[str, Any] = {}
    for track in audible(raw):
        offset = parse_seconds("a track's offset", track.get("offset", 0))
        length, own_turns, own_custom = _flatten(track["cut"])
        duration, custom = max(duration, round(offset + length, 8)), custom | own_custom
        turns += [turn.shifted(offset) for turn in own_turns]
    return duration, turns, custom


def _turn(supervision: dict[str, Any], raw: dict[str, Any], duration: float) -> Turn:
    get = supervision.get
    turn = make_turn(get("speaker"), supervision["start"], supervision["duration"], get("text"))
    if isinstance(custom := get("custom"), dict) and MARK_UNIT_FIELD in custom:
        turn = replace(turn, unit=parse_seconds(MARK_UNIT_FIELD, custom[MARK_UNIT_FIELD]) or None)
    if turn.start >= 0 and turn.end <= duration + _SAME_SECONDS:
        return turn
    before, after = max(0.0, -turn.start), max(0.0, turn.end - duration)
    offset, recording = parse_seconds("start", raw.get("start", 0)), raw.get("recording") or {}
    rest = parse_seconds("the recording's duration", recording.get("duration", 0))
    rest -= offset + duration
    has_neighbour = max(min(before, offset), min(after, rest)) > _SAME_SECONDS
    if not has_neighbour and max(before, after) <= GRACE_SECONDS:  # Its times are just rough.
        return turn
    name = f"turn {get('id')} of {get('recording_id')}"
    return replace(turn, overhang=Overhang(before, after, has_neighbour, name))
