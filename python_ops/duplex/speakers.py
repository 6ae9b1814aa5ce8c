"""Who is the user and who the agent, where fixed names do not say."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from python_ops.duplex.conversation import Roles, Turn
from python_ops.duplex.cuts import Cut, supervisions
from python_ops.duplex.recordings import Shar, channel_audio, channels_of
from python_ops.errors import BadData, DataError, summary

ASSIGNED = Roles(("user",), ("agent",))
"""What the speakers are called afterwards."""
RoleFunction = Callable[[Any], str | Iterable[str]]


@dataclass(frozen=True)
class ByChannel:
    user: int
    agent: int

    def apply(self, cut: Cut, raw: dict[str, Any], shar: Shar) -> None:
        talk, names = cut.conversation, {self.user: "user", self.agent: "agent"}
        for number, turn in enumerate(supervisions(raw)):
            channels = channels_of(turn)
            found = [name for channel, name in names.items() if channel in channels]
            if len(found) > 1:
                raise BadData(f"its turn {turn.get('id')} is on both channels, so it has no role")
            speaker = found[0] if found else f"channel {channels}"
            talk.turns[number] = replace(talk.turns[number], speaker=speaker)
        talk.audio, cut.target = (channel_audio(raw, n, talk, shar) for n in names)
        cut.raw = None


@dataclass(frozen=True)
class ByFunction:
    """Each role is a function of a Lhotse cut, or fixed names."""

    user: RoleFunction | tuple[str, ...]
    agent: RoleFunction | tuple[str, ...]

    def apply(self, cut: Cut, raw: dict[str, Any], shar: Shar) -> None:
        from lhotse.cut.set import deserialize_cut

        talk = cut.conversation
        try:
            given = deserialize_cut(copy.deepcopy(raw))
        except Exception as error:  # Lhotse reports bad data with every type.
            raise BadData(f"Lhotse cannot read it: {summary(error)}") from None
        where = talk.file, f"cut {talk.id}"
        users = _names("input_roles", self.user, given, where)
        agents = _names("output_roles", self.agent, given, where)
        if both := users & agents:
            raise BadData(f"input_roles and output_roles both give {sorted(both)}")
        names: dict = dict.fromkeys(users, "user") | dict.fromkeys(agents, "agent")
        talk.turns = [
            replace(turn, speaker=names.get(turn.speaker, f"speaker {turn.speaker}"))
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


def mixes_roles(raw: dict[str, Any], turns: list[Turn], roles: Roles) -> bool:
    """Whether averaging the cut's channels would add the agent's channel to the user's."""
    if len(heard := channels_of(raw)) < 2:
        return False
    pairs = list(zip(turns, supervisions(raw), strict=True))
    user, agent = (
        {n for turn, own in pairs if turn.speaker in names for n in channels_of(own)}
        for names in (roles.user, roles.agent)
    )
    return bool(user) and user.isdisjoint(agent) and not agent.isdisjoint(heard)
