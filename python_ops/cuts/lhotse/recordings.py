"""Where a cut's audio is stored, and whether reading it would run a shell command.

Cuts are in Lhotse's dictionary form here, and such a dictionary is called `raw`.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from python_ops.cuts.conversation.structs import Audio, Track
from python_ops.errors import BadData, Mismatch
from python_ops.media.audio.mono import TOLERANCE_SECONDS
from python_ops.storage.lines import parse_seconds
from python_ops.storage.paths import is_remote, resolve
from python_ops.storage.tar.reading import FileRef

_DIRECT_SOURCES = {"file", "url", "memory"}
_MOST_SECONDS_PAST = 2 * TOLERANCE_SECONDS
"""One tolerance for a file longer than its recording says, and one for a cut longer than that."""

SharMembers = Mapping[str, FileRef | str]
"""By field, the tar member that holds it for a Shar cut, or why that is missing."""

_SHELL_SYNTAX = re.compile(r"[^\w@%+=:,./-]")


def audible(raw: dict[str, Any]) -> list[dict[str, Any]]:
    """The tracks of a mixed cut that are heard."""
    return [track for track in raw["tracks"] if not track.get("mute")] or raw["tracks"]


def plain_cuts(raw: dict[str, Any], at: float = 0.0) -> Iterator[tuple[float, dict[str, Any]]]:
    """The cut itself, or the cuts that it is mixed from, each with its start time in the mix."""
    if "tracks" not in raw:
        yield at, raw
        return
    for track in audible(raw):
        yield from plain_cuts(track["cut"], at + float(track.get("offset", 0)))


def audio_of(raw: dict[str, Any], duration: float, file: str, shar: SharMembers) -> Audio:
    recording, ref = raw.get("recording") or {}, shar.get("recording")
    if isinstance(ref, str):
        raise BadData(ref)
    if ref:  # Shar stores exactly the cut's stretch and channels.
        return Audio(0, duration, [Track(*ref)])
    if raw["type"] in ("MonoCut", "MultiCut") and not recording:
        raise BadData("has no recording: audio=False loads its text and its arrays alone")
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
    """The channel numbers to read. `channels` is one, a list, or None for all of the sources'."""
    known = [channel for source in sources for channel in channel_numbers(source["channels"])]
    wanted = known if channels is None else channel_numbers(channels)
    if not wanted or not set(wanted) <= set(known):
        raise BadData(f"asks for channels {wanted}, but its recording has {known}")
    return wanted


def tracks_of(sources: list[dict[str, Any]], channels: Any, file: str) -> list[Track]:
    wanted, tracks = chosen_channels(sources, channels), []
    for source in sources:
        own = channel_numbers(source["channels"])
        columns = [column for column, channel in enumerate(own) if channel in wanted]
        if columns:
            whole = len(columns) == len(own)
            data = bytes(memoryview(source["source"])) if source["type"] == "memory" else None
            path = locate(os.fspath(source["source"]), file) if data is None else file
            tracks.append(Track(path, None, None if whole else columns, data))
    return tracks


def locate(path: str, file: str) -> str:
    """Resolve a path from the working directory, as Lhotse does, or else from beside `file`."""
    if is_remote(path) or (path.startswith("/") and path.isascii() and "\\" not in path):
        return path
    if os.path.exists(path) or not file.count("/"):
        return resolve(path, os.path.join(os.getcwd(), "."), os.getcwd())
    return resolve(path, file, os.getcwd())


def with_absolute_paths(value: Any, file: str) -> Any:
    """A copy of a cut with the paths of its audio and its arrays made absolute."""
    if isinstance(value, list):
        return [with_absolute_paths(item, file) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "file" and "source" in value:
        return {**value, "source": locate(os.fspath(value["source"]), file)}
    if value.get("storage_path") and "storage_type" in value:
        return {**value, "storage_path": locate(os.fspath(value["storage_path"]), file)}
    return {k: with_absolute_paths(v, file) for k, v in value.items()}


def channels_of(raw: dict[str, Any]) -> list[int]:
    """The channel numbers of a supervision or a cut."""
    if "tracks" in raw:
        return max((channels_of(track["cut"]) for track in audible(raw)), key=len)
    channels = raw.get("channel", 0)
    return [] if channels is None else channel_numbers(channels)


def channel_numbers(value: Any) -> list[int]:
    """One channel or a list of them, as ints. Other tools write 1 as 1.0 or "1"."""
    listed = value if isinstance(value, list | tuple) else [value]
    with suppress(TypeError, ValueError, OverflowError):
        if (numbers := list(map(int, listed))) == list(map(float, listed)):
            return numbers
    raise BadData(f"has the channel {value!r}, but channels are whole numbers")


def check_declared(audio: Audio) -> None:
    """Refuse audio that goes on long after its recording's declared end."""
    if audio.seconds and audio.declared_seconds:
        _check_within(audio.offset + audio.seconds, audio.declared_seconds)
    elif audio.cut:
        _check_tracks_within(audio.cut)


def _check_within(end: float, declared: float) -> None:
    if end > declared + _MOST_SECONDS_PAST:
        raise BadData(
            f"ends at {end:g} s, but its recording declares {declared:g} s, and a cut may go at "
            f"most {_MOST_SECONDS_PAST:g} s past that: are its start and duration in seconds?"
        )


def _check_tracks_within(cut: dict[str, Any]) -> None:
    """`check_declared` for a cut that Lhotse loads, which it would pad to any length."""
    for track in cut.get("tracks", ()):
        _check_tracks_within(track["cut"])
    # Lhotse reports a field that is missing or no number.
    with suppress(KeyError, TypeError, ValueError):
        end = float(cut["start"]) + float(cut["duration"])
        _check_within(end, float(cut["recording"]["duration"]))


def is_command(kind: Any, source: Any) -> bool:
    """Whether an audio source of this type is a command line."""
    return kind == "command" or (kind == "url" and str(source).startswith("pipe:"))


def name_reaches_shell(path: Any) -> bool:
    """Lhotse pastes the names of SPHERE and Opus files into command lines, without escaping."""
    name = "" if isinstance(path, bytes) else str(path)
    if name.lower().endswith(".opus"):
        return "'" in name
    return name.lower().endswith(".sph") and _SHELL_SYNTAX.search(name) is not None


def has_command(value: Any, lhotse_opens_files: bool = False) -> bool:
    """Whether loading a cut would run a shell command, at any depth of its dictionary.

    File names are harmless where we open the files ourselves. Lhotse opens those within a
    transform, such as a room's impulse response.
    """
    if isinstance(value, list | tuple):
        return any(has_command(item, lhotse_opens_files) for item in value)
    if not isinstance(value, dict):
        return False
    if "source" in value and is_command(value.get("type"), value["source"]):
        return True
    if lhotse_opens_files and (
        name_reaches_shell(value.get("source")) or isinstance(value.get("sampling_rate"), str)
    ):
        return True
    return any(
        has_command(item, lhotse_opens_files or key == "transforms") for key, item in value.items()
    )


def refusal(path: str, location: str) -> Mismatch:
    """The error for a command that is not allowed. It omits the command, lest a password show."""
    return Mismatch(
        path,
        location,
        "loading its audio would run a shell command. If you trust this data, pass "
        "allow_commands=True (on the command line, --set allow_commands=true, or for align "
        "--allow-commands)",
    )
