"""The agent's audio from a cut's custom `target_audio`, lined up with the cut's start."""

from collections.abc import Iterator
from typing import Any

from python_ops.cuts.conversation.structs import Audio, Track
from python_ops.cuts.lhotse.recordings import (
    SharMembers,
    chosen_channels,
    is_direct,
    plain_cuts,
    refuse_shar,
    tracks_of,
    with_absolute_paths,
)
from python_ops.errors import BadData
from python_ops.media.audio.mono import TOLERANCE_SECONDS
from python_ops.media.audio.timing import sample_count
from python_ops.storage.lines import parse_seconds

_UNALIGNED = "target_audio_unaligned"
_STRETCHING = ("Speed", "Tempo")
_SAME_SECONDS = 0.001


def target_of(raw: dict[str, Any], duration: float, file: str, shar: SharMembers) -> Audio:
    if isinstance(ref := shar.get("target_audio"), str):
        raise BadData(ref)
    if ref:  # Shar stores exactly the cut's stretch and channels.
        return Audio(0, duration, [Track(*ref)], is_target=True)
    if "tracks" not in raw and is_direct(recording := _recording(raw)):
        channels = raw["custom"].get("target_audio_channel_selector")
        tracks = tracks_of(recording["sources"], channels, file)
        return Audio(_offset(raw), duration, tracks, _declared(raw), is_target=True)
    # Lhotse's own `load_custom` forgets where the tracks of a mixed cut start. So it is given an
    # ordinary cut, whose recordings are the targets.
    cuts = [(at, _as_cut(cut)) for at, cut in _with_targets(raw)]
    mixed = [{"cut": cut, "offset": at, "type": cut["type"]} for at, cut in cuts if cut["duration"]]
    if not mixed:
        raise BadData("ends before the cut begins")
    end = max(track["offset"] + track["cut"]["duration"] for track in mixed)
    cut = mixed[0]["cut"]
    if "tracks" in raw:
        rate = cut["recording"]["sampling_rate"]
        silence = {"id": "silence", "duration": end, "sampling_rate": rate, "feat_value": 0}
        silence |= {"num_samples": sample_count(end, rate), "type": "PaddingCut"}
        mixed.insert(0, {"cut": silence, "offset": 0, "type": "PaddingCut"})
        cut = {"id": raw["id"], "tracks": mixed, "type": "MixedCut"}
    return Audio(0, duration, [], end, with_absolute_paths(cut, file), is_target=True)


def ambiguous_start(raw: dict[str, Any], needed: float) -> str | None:
    """What makes it unclear where `target_audio` begins, if anything does. `needed` is the end of
    the agent's last turn, in seconds."""
    for at, cut in _with_targets(raw):
        if not cut.get("recording"):
            raise BadData("has a track with target_audio but no recording")
        declared, start, duration = _declared(cut), float(cut["start"]), float(cut["duration"])
        kinds = {source["type"] for source in cut["recording"]["sources"]}
        if _UNALIGNED in cut["custom"] or abs(declared - duration) <= TOLERANCE_SECONDS:
            continue
        last_word = start + min(duration, needed - at)
        if not start and declared > duration and kinds & {"memory", "shar"}:
            why = "the cut's audio was stored apart, which forgets where it began"
        elif _offset(cut) != start and declared >= last_word - TOLERANCE_SECONDS:
            why = "it may begin with the recording or with the cut"
        else:
            continue
        return (
            f"its target_audio lasts {declared:g} s and the cut {duration:g} s, and {why}: set the "
            f"custom {_UNALIGNED} to true if it begins with the cut, and else to false"
        )
    return None


def _with_targets(raw: dict[str, Any]) -> Iterator[tuple[float, dict[str, Any]]]:
    for at, cut in plain_cuts(raw):
        if "start" in cut and (cut.get("custom") or {}).get("target_audio"):
            yield at, cut


def _recording(raw: dict[str, Any]) -> dict[str, Any]:
    recording = raw["custom"]["target_audio"]
    refuse_shar(recording)
    if stretching(recording) != stretching(raw.get("recording") or {}):
        raise BadData("has not had the same change of speed as its recording")
    return recording


def stretching(recording: dict[str, Any]) -> list:
    """Those of its transforms that change its length."""
    return [each for each in recording.get("transforms") or () if each["name"] in _STRETCHING]


def _declared(raw: dict[str, Any]) -> float:
    return parse_seconds("the recording's duration", raw["custom"]["target_audio"]["duration"])


def _offset(raw: dict[str, Any]) -> float:
    """Where the cut begins in its `target_audio`: at 0 if that was stored for this cut alone."""
    start, duration = parse_seconds("start", raw["start"]), float(raw["duration"])
    declared = _declared(raw)
    is_short = declared < min(start + duration - TOLERANCE_SECONDS, duration + TOLERANCE_SECONDS)
    is_own = is_short or abs(declared - duration) < _SAME_SECONDS < start
    return 0.0 if raw["custom"].get(_UNALIGNED, is_own) else start


def _as_cut(raw: dict[str, Any]) -> dict[str, Any]:
    """A Lhotse cut of as much of `target_audio` as lies within the cut `raw`."""
    recording, start = _recording(raw), _offset(raw)
    selector = raw["custom"].get("target_audio_channel_selector")
    channels = chosen_channels(recording["sources"], selector)
    seconds = max(0.0, min(float(raw["duration"]), round(_declared(raw) - start, 8)))
    kind: dict[str, Any] = {"type": "MultiCut", "channel": channels}
    if len(channels) == 1:
        kind = {"type": "MonoCut", "channel": channels[0]}
    times = {"id": raw["id"], "start": start, "duration": seconds}
    return times | kind | {"supervisions": [], "recording": recording}
