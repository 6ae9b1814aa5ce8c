"""Where the audio of a Lhotse cut, in its dictionary form, is found."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from python_ops.duplex.conversation.structs import Audio, Track
from python_ops.duplex.lhotse.commands import is_command
from python_ops.errors import BadData
from python_ops.storage.lines import parse_seconds
from python_ops.storage.paths import is_remote, resolve
from python_ops.storage.tars import FileRef

_DIRECT_SOURCES = {"file", "url", "memory"}

Shar = Mapping[str, FileRef | str]
"""The members that hold a Shar cut's audio fields, or why one is missing."""


def audible(raw: dict[str, Any]) -> list[dict[str, Any]]:
    """The tracks of a mixed cut that are heard."""
    return [track for track in raw["tracks"] if not track.get("mute")] or raw["tracks"]


def plain_cuts(raw: dict[str, Any], at: float = 0.0) -> Iterator[tuple[float, dict[str, Any]]]:
    """The cut itself, or those that it is mixed from, each with its start in the whole."""
    if "tracks" not in raw:
        yield at, raw
        return
    for track in audible(raw):
        yield from plain_cuts(track["cut"], at + float(track.get("offset", 0)))


def audio_of(raw: dict[str, Any], duration: float, file: str, shar: Shar) -> Audio:
    recording, place = raw.get("recording") or {}, shar.get("recording")
    if isinstance(place, str):
        raise BadData(place)
    if place:  # Shar stores exactly the cut's stretch and channels.
        return Audio(0, duration, [Track(*place)])
    if raw["type"] in ("MonoCut", "MultiCut") and not recording:
        raise BadData("has no recording")
    if recording:
        refuse_shar(recording)
    if not (recording and is_direct(recording)):
        return Audio(0, duration, cut=with_absolute_paths(raw, file))
    offset = parse_seconds("start", raw["start"])
    declared = parse_seconds("the recording's duration", recording["duration"])
    return Audio(offset, duration, tracks_of(recording["sources"], raw["channel"], file), declared)


def refuse_shar(recording: dict[str, Any]) -> None:
    if any(source["type"] == "shar" for source in recording["sources"]):
        raise BadData("its audio is in a Shar archive: give the Shar folder, not its cuts file")


def is_direct(recording: dict[str, Any]) -> bool:
    """Whether it can be read without Lhotse."""
    for source in recording["sources"]:
        if source["type"] not in _DIRECT_SOURCES or is_command(source["type"], source["source"]):
            return False
    return bool(recording["sources"]) and not recording.get("transforms")


def chosen_channels(sources: list[dict[str, Any]], channels: Any) -> list[int]:
    """`channels` is one, a list, or None for all that the sources have."""
    known = [channel for source in sources for channel in channel_numbers(source["channels"])]
    wanted = known if channels is None else channel_numbers(channels)
    if not wanted or not set(wanted) <= set(known):
        raise BadData(f"asks for channels {wanted}, but its recording has {known}")
    return wanted


def tracks_of(sources: list[dict[str, Any]], channels: Any, file: str) -> list[Track]:
    wanted, tracks = chosen_channels(sources, channels), []
    for source in sources:
        own = channel_numbers(source["channels"])
        columns = [place for place, channel in enumerate(own) if channel in wanted]
        if columns:
            whole = len(columns) == len(own)
            held = bytes(memoryview(source["source"])) if source["type"] == "memory" else None
            path = locate(os.fspath(source["source"]), file) if held is None else file
            tracks.append(Track(path, None, None if whole else columns, held))
    return tracks


def locate(path: str, file: str) -> str:
    """As Lhotse reads a relative path, from the working directory; else from beside `file`."""
    if is_remote(path) or (path.startswith("/") and path.isascii() and "\\" not in path):
        return path
    if os.path.exists(path) or not file.count("/"):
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


def channels_of(raw: dict[str, Any]) -> list[int]:
    """Of a supervision or a cut."""
    if "tracks" in raw:
        return max((channels_of(track["cut"]) for track in audible(raw)), key=len)
    channels = raw.get("channel", 0)
    return [] if channels is None else channel_numbers(channels)


def channel_numbers(value: Any) -> list[int]:
    """From one or a list. Other tools write 1 as 1.0 or "1"."""
    listed = value if isinstance(value, list | tuple) else [value]
    with suppress(TypeError, ValueError, OverflowError):
        if (numbers := list(map(int, listed))) == list(map(float, listed)):
            return numbers
    raise BadData(f"has the channel {value!r}, but channels are whole numbers")
