"""Telling the user from the agent in a cut, and finding the audio channels of each.

Roles usually go by the speakers' names. `ByChannel` and `ByFunction` assign them in other ways.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from python_ops.cuts.conversation.structs import Audio, Conversation, Roles, Track, Turn
from python_ops.cuts.lhotse.cuts import ParsedCut, checking_fields, supervisions
from python_ops.cuts.lhotse.recordings import (
    SharMembers,
    audio_of,
    channel_numbers,
    channels_of,
    plain_cuts,
)
from python_ops.errors import BadData, DataError, summary
from python_ops.storage.tar.reading import FileRef

Choice = Mapping[int, list[int]]
"""The channels to take from each plain cut, by the `id()` of its dictionary."""

ASSIGNED = Roles(("user",), ("agent",))
"""The speakers' names once `ByChannel` or `ByFunction` has been applied."""
RoleFunction = Callable[[Any], str | Iterable[str]]


def separate_roles(
    cut: ParsedCut, raw: dict[str, Any], shar: SharMembers, roles: Roles, choose_source: bool
) -> None:
    """Where the roles speak on different channels, give each its own as its audio. A custom
    `target_audio` stays the agent's audio, and without `choose_source` the user's is unchanged."""
    with checking_fields():
        if len(available_channels(raw, shar)) > 1:
            _separate(cut, raw, shar, roles, choose_source)


def _separate(
    cut: ParsedCut, raw: dict[str, Any], shar: SharMembers, roles: Roles, choose_source: bool
) -> None:
    talk, turns = cut.conversation, iter(cut.conversation.turns)
    users, agents, all_apart = {}, {}, True
    for _, plain in plain_cuts(raw):
        spoken: dict[str | None, set[int]] = {"user": set(), "agent": set(), None: set()}
        for supervision in supervisions(plain):
            spoken[roles.of(next(turns))].update(channels_of(supervision))
        if sides := _sides(plain, shar, spoken["user"], spoken["agent"]):
            users[id(plain)], agents[id(plain)] = sides
        elif spoken["user"] or spoken["agent"]:
            all_apart = False
    if users and choose_source:
        talk.audio = side_audio(raw, users, talk, shar, roles.user_turns(talk.turns))
        talk.hears_agent = talk.hears_agent and not all_apart
    if cut.has_own_target or (talk.task == "asr" and not roles.agent_turns(talk.turns)):
        return
    if all_apart and agents and all(agents.values()):
        audio = side_audio(_without_noise(raw), agents, talk, shar, roles.agent_turns(talk.turns))
        cut.use_channel_as_target(replace(audio, is_target=True))


def available_channels(raw: dict[str, Any], shar: SharMembers) -> list[int]:
    """The channels that a cut's turns may be on: its recording's, and not only those it names."""
    if "recording" in shar:
        return channels_of(raw)
    if "tracks" in raw:
        return max((available_channels(cut, shar) for _, cut in plain_cuts(raw)), key=len)
    sources = (raw.get("recording") or {}).get("sources", ())
    return [channel for source in sources for channel in channel_numbers(source["channels"])]


def _sides(
    plain: dict[str, Any], shar: SharMembers, user: set[int], agent: set[int]
) -> tuple[list[int], list[int]] | None:
    """The user's and the agent's channels, or None if they share some or it cannot be told.

    A role that says nothing in this cut gets what the other leaves.
    """
    own, available = set(channels_of(plain)), set(available_channels(plain, shar))
    if not (user or agent) or user & agent or not user | agent <= available:
        return None
    if not agent:
        if not user <= own:
            return None
        agent = own - user if len(own - user) == 1 else set()
    user = user or own - agent
    return (sorted(user), sorted(agent)) if user else None


def side_audio(
    raw: dict[str, Any], choice: Choice, talk: Conversation, shar: SharMembers, turns: list[Turn]
) -> Audio:
    """The audio of the chosen channels, on which `turns` are spoken."""
    if isinstance(ref := shar.get("recording"), FileRef):
        stored, wanted = sorted(channels_of(raw)), next(iter(choice.values()))
        if not set(wanted) <= set(stored):
            raise BadData(f"has only the channels {stored}, but {wanted} are wanted")
        return Audio(0, talk.duration, [Track(*ref, [stored.index(n) for n in wanted])])
    audio = audio_of(_on_channels(raw, choice), talk.duration, talk.file, shar)
    if audio.tracks and len(raw["recording"]["sources"]) > 1:
        # A speaker's own file may stop when they hang up.
        audio.needed = max([0.0, *(turn.end for turn in turns)])
    return audio


def _on_channels(raw: dict[str, Any], choice: Choice) -> dict[str, Any]:
    if "tracks" in raw:
        cuts = [(track, _on_channels(track["cut"], choice)) for track in raw["tracks"]]
        return raw | {"tracks": [track | {"cut": cut, "type": cut["type"]} for track, cut in cuts]}
    if (channels := choice.get(id(raw))) is None or "recording" not in raw:
        return raw
    if len(channels) == 1 and not isinstance(raw.get("channel"), list):
        return raw | {"channel": channels[0]}
    return raw | {"channel": channels, "type": "MultiCut"}


def _without_noise(raw: dict[str, Any]) -> dict[str, Any]:
    """The cut without the noise that Lhotse's `mix` has added: tracks with an SNR and no turns."""
    if "tracks" not in raw:
        return raw
    kept = [t for t in raw["tracks"] if t.get("snr") is None or supervisions(t["cut"])]
    return raw | {"tracks": kept}


@dataclass(frozen=True)
class ByChannel:
    user: tuple[int, ...]
    agent: tuple[int, ...]
    roles: Roles = ASSIGNED
    """Their first names become the speakers'."""

    def role_of(self, supervision: dict[str, Any]) -> str | None:
        channels = set(channels_of(supervision))
        if channels & set(self.user) and channels & set(self.agent):
            raise BadData(
                f"its turn {supervision.get('id')} is on both channels, so it has no role"
            )
        return (
            "user" if channels & set(self.user) else "agent" if channels & set(self.agent) else None
        )

    def apply(self, cut: ParsedCut, raw: dict[str, Any], shar: SharMembers) -> None:
        talk = cut.conversation
        for number, turn in enumerate(supervisions(raw)):
            role = self.role_of(turn)
            speaker = getattr(self.roles, role)[0] if role else f"channel {channels_of(turn)}"
            talk.turns[number] = replace(talk.turns[number], speaker=speaker)
        if not talk.audio.seconds:
            return
        cuts = [plain for _, plain in plain_cuts(raw)]
        if "tracks" in raw and any("recording" in c and len(channels_of(c)) < 2 for c in cuts):
            raise BadData(
                "is mixed from single channels, so the user's and the agent's are not known"
            )

        def audio(channels: tuple[int, ...], turns: list[Turn]) -> Audio:
            return side_audio(raw, {id(plain): list(channels) for plain in cuts}, talk, shar, turns)

        talk.audio, talk.hears_agent = audio(self.user, self.roles.user_turns(talk.turns)), False
        cut.use_channel_as_target(audio(self.agent, self.roles.agent_turns(talk.turns)))


@dataclass(frozen=True)
class ByFunction:
    """Each role is a function of a Lhotse cut, or fixed names."""

    user: RoleFunction | tuple[str, ...]
    agent: RoleFunction | tuple[str, ...]

    def apply(self, cut: ParsedCut, raw: dict[str, Any], shar: SharMembers) -> None:
        from lhotse.cut.set import deserialize_cut

        talk = cut.conversation
        try:
            lhotse_cut = deserialize_cut(copy.deepcopy(raw))
        except Exception as error:  # Lhotse reports bad data with every type.
            raise BadData(f"Lhotse cannot read it: {summary(error)}") from None
        where = talk.file, f"cut {talk.id}"
        users = _names("input_roles", self.user, lhotse_cut, where)
        agents = _names("output_roles", self.agent, lhotse_cut, where)
        if both := users & agents:
            raise BadData(f"input_roles and output_roles both give {sorted(both)}")
        roles = Roles(tuple(users), tuple(agents))
        talk.turns = [
            replace(turn, speaker=roles.of(turn) or f"speaker {turn.speaker}")
            for turn in talk.turns
        ]


def _names(option: str, role: Any, cut: Any, where: tuple[str, str]) -> set[str]:
    try:
        found = role(cut) if callable(role) else role
        return set(map(str, [found] if isinstance(found, str | int) else found))
    except DataError as error:
        raise BadData(error.cause) from None
    except Exception as error:
        raise RuntimeError(f"{option} failed on {DataError(*where, summary(error))}") from error
