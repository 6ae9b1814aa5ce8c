"""Lhotse's cuts, in their dictionary form, as conversations. Lhotse itself is not needed here."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from python_ops.audio.mono import TOLERANCE_SECONDS
from python_ops.duplex.conversation import Audio, Conversation, Track, Turn
from python_ops.errors import BadData
from python_ops.storage.lines import MOST_SECONDS, parse_seconds
from python_ops.storage.paths import resolve
from python_ops.storage.tars import Place

_DIRECT_SOURCES = ("file", "url", "memory", "shar")
_CUT_TYPES = ("MonoCut", "MultiCut", "MixedCut", "PaddingCut", "Cut")


@dataclass
class Cut:
    """A conversation, with what only indexing needs."""

    conversation: Conversation
    custom: dict[str, Any]
    target: Audio | str
    """The agent's audio, or why there is none."""


def parse_cut(
    raw: dict[str, Any], file: str, shar: Mapping[str, Place | str], tags: Mapping[str, Any]
) -> Cut:
    """`shar` holds the members of a Shar cut's audio fields, or why one is missing."""
    try:
        if raw.get("type") not in _CUT_TYPES:
            raise BadData(f"is no cut: its type is {raw.get('type')!r}, not one of {_CUT_TYPES}")
        duration, turns, custom = _timeline(raw)
        custom = {**custom, **tags}
        if not duration:
            raise BadData("its duration is 0")
        audio = _audio(raw, None, duration, file, shar)
        try:
            target: Audio | str = "has no target_audio"
            if custom.get("target_audio") or "target_audio" in shar:
                target = _audio(raw, "target_audio", duration, file, shar)
        except BadData as error:
            target = f"its target_audio {error}"
        task = _text("task", custom.get("task")) or "s2s_duplex"
        prompt = _text("system_prompt", custom.get("system_prompt")) or None
        conversation = Conversation(str(raw["id"]), file, duration, turns, audio, task, prompt)
        return Cut(conversation, custom, target)
    except KeyError as error:
        raise BadData(f"lacks the field {error}") from None
    except (TypeError, AttributeError, IndexError, ValueError, RecursionError) as error:
        raise BadData(f"has a field of the wrong kind: {error}") from None


def make_turn(speaker: Any, start: Any, duration: Any, text: Any) -> Turn:
    begin = parse_seconds("a turn's start", start, -MOST_SECONDS)
    end = round(begin + parse_seconds("a turn's duration", duration), 8)
    return Turn(None if speaker is None else str(speaker), begin, end, _text("a turn's text", text))


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str | None):
        raise BadData(f"{name} is {value!r}, but it must be a string")
    return value or ""


def supervisions(raw: dict[str, Any]) -> list[dict[str, Any]]:
    """A cut's own dictionaries, in the order of its conversation's turns."""
    if "tracks" not in raw:
        return raw.get("supervisions") or []
    return [turn for track in _audible(raw) for turn in supervisions(track["cut"])]


def _audible(raw: dict[str, Any]) -> list[dict[str, Any]]:
    return [track for track in raw["tracks"] if not track.get("mute")] or raw["tracks"]


def _timeline(raw: dict[str, Any]) -> tuple[float, list[Turn], dict[str, Any]]:
    """A cut's duration, turns and custom fields."""
    if "tracks" not in raw:
        turns = [
            make_turn(turn.get("speaker"), turn["start"], turn["duration"], turn.get("text"))
            for turn in supervisions(raw)
        ]
        return parse_seconds("duration", raw["duration"]), turns, raw.get("custom") or {}
    duration, turns = 0.0, []
    custom: dict[str, Any] = {}
    for track in _audible(raw):
        offset = parse_seconds("a track's offset", track.get("offset", 0))
        length, own_turns, own_custom = _timeline(track["cut"])
        duration, custom = max(duration, round(offset + length, 8)), custom | own_custom
        turns += [
            Turn(
                turn.speaker, round(turn.start + offset, 8), round(turn.end + offset, 8), turn.text
            )
            for turn in own_turns
        ]
    return duration, turns, custom


def _audio(
    raw: dict[str, Any],
    field: str | None,
    duration: float,
    file: str,
    shar: Mapping[str, Place | str],
) -> Audio:
    custom, is_target = raw.get("custom") or {}, field is not None
    recording: Any = custom.get(field) if field else raw.get("recording")
    place = shar.get(field or "recording")
    if isinstance(place, str):
        raise BadData(place)
    if place:  # Shar stores exactly the cut's stretch and channels.
        return Audio(0, duration, [Track(*place)], is_target=is_target)
    if raw["type"] in ("MonoCut", "MultiCut") and not recording:
        raise BadData("has no recording")
    sources = recording["sources"] if recording else []
    if any(source["type"] == "shar" for source in sources):
        raise BadData("its audio is in a Shar archive: give the Shar folder, not its cuts file")
    direct = sources and all(source["type"] in _DIRECT_SOURCES for source in sources)
    if not direct or recording.get("transforms"):
        return Audio(
            0, duration, cut=with_absolute_paths(raw, file), field=field, is_target=is_target
        )
    offset = parse_seconds("start", raw["start"])
    declared = parse_seconds("the recording's duration", recording["duration"])
    channels = custom.get(f"{field}_channel_selector") if field else raw["channel"]
    # A target that was stored for this cut alone does not share the recording's clock.
    own_clock = declared < min(offset + duration - TOLERANCE_SECONDS, duration + TOLERANCE_SECONDS)
    if field and (own_clock or custom.get(f"{field}_unaligned")):
        offset = 0.0
    return Audio(offset, duration, _tracks(sources, channels, file), declared, is_target=is_target)


def _tracks(sources: list[dict[str, Any]], channels: Any, file: str) -> list[Track]:
    known = [channel for source in sources for channel in source["channels"]]
    wanted = known if channels is None else channels if isinstance(channels, list) else [channels]
    if not wanted or not set(wanted) <= set(known):
        raise BadData(f"asks for channels {wanted}, but its recording has {known}")
    tracks = []
    for source in sources:
        columns = [place for place, channel in enumerate(source["channels"]) if channel in wanted]
        if columns:
            whole = len(columns) == len(source["channels"])
            held = bytes(memoryview(source["source"])) if source["type"] == "memory" else None
            path = locate(os.fspath(source["source"]), file) if held is None else file
            tracks.append(Track(path, None, None if whole else columns, held))
    return tracks


def locate(path: str, file: str) -> str:
    """As Lhotse reads a relative path, from the working directory; else from beside `file`."""
    if not os.path.isabs(path) and (os.path.exists(path) or not file.count("/")):
        return resolve(path, os.path.join(os.getcwd(), "."), os.getcwd())
    return resolve(path, file, os.getcwd())


def with_absolute_paths(value: Any, file: str) -> Any:
    """A copy of a cut that can be read from anywhere."""
    if isinstance(value, list):
        return [with_absolute_paths(item, file) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "file" and "source" in value:
        return {**value, "source": locate(os.fspath(value["source"]), file)}
    return {k: with_absolute_paths(v, file) for k, v in value.items()}
