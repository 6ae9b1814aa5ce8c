"""Who is the user and who the agent, where fixed names do not say."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from python_ops.duplex.conversation.structs import Audio, Roles
from python_ops.duplex.lhotse.cuts import Cut, supervisions
from python_ops.duplex.lhotse.recordings import Shar, channels_of, plain_cuts
from python_ops.duplex.lhotse.roles import side_audio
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
        cuts = [plain for _, plain in plain_cuts(raw)]
        if "tracks" in raw and any("recording" in c and len(channels_of(c)) < 2 for c in cuts):
            raise BadData(
                "is mixed from single channels, so the user's and the agent's are not known"
            )

        def audio(channel: int) -> Audio:
            turns = [turn for turn in talk.turns if turn.speaker == names[channel]]
            return side_audio(raw, {id(plain): [channel] for plain in cuts}, talk, shar, turns)

        talk.audio, talk.hears_agent = audio(self.user), False
        cut.use_channel_as_target(audio(self.agent))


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
