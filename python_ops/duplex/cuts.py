"""Lhotse's cuts, in their dictionary form, as conversations. Lhotse itself is not needed here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from python_ops.audio.mono import TOLERANCE_SECONDS
from python_ops.duplex.conversation import Audio, Conversation, Roles, Turn
from python_ops.duplex.recordings import Shar, audible, audio_of, plain_cuts
from python_ops.duplex.target import doubt_about, target_of
from python_ops.errors import BadData
from python_ops.storage.lines import MOST_SECONDS, parse_seconds

NO_TARGET = "has no target_audio"
_CUT_TYPES = ("MonoCut", "MultiCut", "MixedCut", "PaddingCut", "Cut")
_MALFORMED = (KeyError, TypeError, AttributeError, IndexError, ValueError, RecursionError)


@dataclass
class Cut:
    """A conversation, with what only indexing needs."""

    conversation: Conversation
    custom: dict[str, Any]
    target: Audio | str
    """The agent's audio, or why there is none."""
    raw: dict[str, Any] | None = None
    """The cut as it was given, while `target` is found by its custom `target_audio`."""


def parse_cut(raw: dict[str, Any], file: str, shar: Shar, tags: Mapping[str, Any]) -> Cut:
    try:
        if raw.get("type") not in _CUT_TYPES:
            raise BadData(f"is no cut: its type is {raw.get('type')!r}, not one of {_CUT_TYPES}")
        duration, turns, custom = _timeline(raw)
        custom = {**custom, **tags}
        if not duration:
            raise BadData("its duration is 0")
        audio = audio_of(raw, duration, file, shar)
        try:
            target: Audio | str = NO_TARGET
            if custom.get("target_audio") or "target_audio" in shar:
                target = target_of(raw, duration, file, shar)
        except BadData as error:
            target = f"its target_audio {error}"
        task = _text("task", custom.get("task")) or "s2s_duplex"
        prompt = _text("system_prompt", custom.get("system_prompt")) or None
        conversation = Conversation(str(raw["id"]), file, duration, turns, audio, task, prompt)
        return Cut(conversation, custom, target, None if "target_audio" in shar else raw)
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
    """A cut's own dictionaries, in the order of its conversation's turns."""
    return [turn for _, cut in plain_cuts(raw) for turn in cut.get("supervisions") or []]


def agent_audio(cut: Cut, roles: Roles) -> Audio:
    """The agent's recording may stop before the conversation does, but not before its turns."""
    talk, audio = cut.conversation, cut.target
    ends = [turn.end for turn in talk.turns if turn.speaker in roles.agent and turn.text]
    if talk.task == "asr" and not ends:
        return Audio(0, 0) if isinstance(audio, str) else audio
    if isinstance(audio, str):
        advice = ": target_sample_rate needs that, or agent_channel" * (audio == NO_TARGET)
        raise BadData(audio + advice)
    declared, needed = audio.declared_seconds, min(talk.duration, max([0.0, *ends]))
    try:
        if cut.raw and (doubt := doubt_about(cut.raw, needed)):
            raise BadData(doubt)
    except _MALFORMED as error:
        raise _malformed(error) from None
    seconds = talk.duration if declared is None else min(talk.duration, declared - audio.offset)
    if needed > seconds + TOLERANCE_SECONDS:
        raise BadData(f"its target_audio holds {seconds:g} s of the {needed:g} s of its turns")
    # Shar declares the cut's duration, however short the audio that it holds.
    return replace(audio, seconds=max(0.0, seconds), needed=needed if declared is None else None)


def _timeline(raw: dict[str, Any]) -> tuple[float, list[Turn], dict[str, Any]]:
    """A cut's duration, turns and custom fields."""
    if "tracks" not in raw:
        turns = [
            make_turn(turn.get("speaker"), turn["start"], turn["duration"], turn.get("text"))
            for turn in raw.get("supervisions") or []
        ]
        return parse_seconds("duration", raw["duration"]), turns, raw.get("custom") or {}
    duration, turns = 0.0, []
    custom: dict[str, Any] = {}
    for track in audible(raw):
        offset = parse_seconds("a track's offset", track.get("offset", 0))
        length, own_turns, own_custom = _timeline(track["cut"])
        duration, custom = max(duration, round(offset + length, 8)), custom | own_custom
        turns += [turn.shifted(offset) for turn in own_turns]
    return duration, turns, custom
