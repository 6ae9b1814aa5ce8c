"""NeMo's ways of deriving conversations: each `type` of `input_cfg`, and the role swap."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from python_ops.cuts.conversation.structs import Audio, Conversation, Roles, Track, Turn
from python_ops.cuts.lhotse.cuts import NO_TARGET, ParsedCut, make_turn
from python_ops.errors import BadData
from python_ops.storage.lines import parse_seconds
from python_ops.storage.tar.reading import FileRef


class Overlap(msgspec.Struct, frozen=True):
    """Turns come from the custom fields `agent_segments` and `user_segments`."""

    move_agent_text_back_by: float = 0.0
    filter_samples_starting_with_agent: bool = False
    agent_roles: tuple[str, ...] = ("agent", "Assistant", "assistant")

    def apply(self, cut: ParsedCut) -> bool:
        """Change the cut; False if it is to be left out."""
        turns = []
        for speaker, lead in ("agent", self.move_agent_text_back_by), ("user", 0):
            try:
                for segment in cut.custom[f"{speaker}_segments"]:
                    start, end = float(segment["start"]), float(segment["end"])
                    turns.append(
                        make_turn(speaker, start - lead, end - start + lead, segment["text"])
                    )
            except (KeyError, TypeError, ValueError) as error:
                wanted = f"{speaker}_segments, each with start, end and text"
                raise BadData(f"needs {wanted}: {error!r}") from None
        cut.conversation.turns = turns = sorted(turns, key=lambda turn: turn.start)
        cut.conversation.task = "s2s_duplex_overlap_as_s2s_duplex"
        starts_with_user = bool(turns) and turns[0].speaker not in self.agent_roles
        return starts_with_user or not self.filter_samples_starting_with_agent


class ReverseRole(msgspec.Struct, frozen=True):
    """The two speakers trade roles, and the recording trades places with `target_audio`."""

    agent_roles: tuple[str, ...] = ("agent", "assistant")
    user_roles: tuple[str, ...] = ("user",)
    target_agent_name: str = "agent"
    target_user_name: str = "user"

    def apply(self, cut: ParsedCut) -> bool:
        if isinstance(cut.target, str):
            raise BadData(f"{cut.target}, which reversing its roles needs")
        names = {role.lower(): self.target_user_name for role in self.agent_roles}
        names |= {role.lower(): self.target_agent_name for role in self.user_roles}
        talk = cut.conversation
        talk.turns = [
            replace(turn, speaker=names.get(str(turn.speaker).lower(), turn.speaker))
            for turn in talk.turns
        ]
        talk.audio, cut.target, talk.task = cut.target, talk.audio, "s2s_duplex_reverse_role"
        if talk.audio.declared_seconds and cut.target.declared_seconds == talk.duration:
            talk.duration = talk.audio.seconds = talk.audio.declared_seconds
        return True


class SpeechRows(msgspec.Struct, frozen=True):
    """Each row of a NeMo speech manifest is one user turn, and then a silent agent turn."""

    agent_silence_duration: float = -0.08
    """Above 0 it is appended; below 0 it overlaps the end of the speech."""
    text_field: str = "text"

    def cut(
        self, row: dict[str, Any], file: str, ref: FileRef, tags: Mapping[str, Any]
    ) -> ParsedCut:
        spoken = parse_seconds("duration", row.get("duration"))
        silence = self.agent_silence_duration
        user = make_turn("user", 0, spoken, row.get(self.text_field))
        agent = Turn("agent", spoken + min(0, silence), round(spoken + max(0, silence), 8), "")
        offset = parse_seconds("offset", row.get("offset") or 0)
        audio, custom = Audio(offset, spoken, [Track(*ref)]), {**row, **tags}
        prompt = str(custom.get("system_prompt") or "") or None
        talk = Conversation(
            row["audio_filepath"], file, agent.end, [user, agent], audio, "asr", prompt
        )
        return ParsedCut(talk, custom, NO_TARGET)


Conversion = Overlap | ReverseRole | SpeechRows


def swapped(cut: ParsedCut, roles: Roles) -> Conversation | None:
    """The conversation with its roles exchanged. None if it has too few turns, or an odd number."""
    talk = cut.conversation
    try:
        total = int(cut.custom.get("total_turns") or len(talk.turns))
    except (TypeError, ValueError, OverflowError):
        raise BadData(f"total_turns is {cut.custom['total_turns']!r}, not a number") from None
    if total <= 4 or total % 2:
        return None
    if isinstance(cut.target, str):
        raise BadData(f"{cut.target}, which aug_by_swap_role needs")
    user, agent = roles.user[0], roles.agent[0]
    opposite: dict = {"user": agent, "agent": user}
    turns = sorted(filter(roles.of, talk.turns), key=lambda turn: turn.start)
    speakers = [opposite[roles.of(turn)] for turn in turns]
    first_agent = [n for n, name in enumerate(speakers) if name == agent][:1]
    last_user = [n for n, name in enumerate(speakers) if name == user][-1:]
    turns = [turn for n, turn in enumerate(turns) if n not in first_agent + last_user]
    if not turns:
        return None
    begin = max(0.0, turns[0].start)
    duration = round(min(talk.duration, max(turn.end for turn in turns)) - begin, 8)
    if duration <= 0:
        return None
    turns = [replace(t.shifted(-begin), speaker=opposite[roles.of(t)]) for t in turns]
    user_times = [(turn.start, turn.end) for turn in turns if turn.speaker == user]
    audio = replace(
        cut.target,
        offset=cut.target.offset + begin,
        # The agent's recording often stops with its last word, before the conversation does.
        seconds=max(0.0, min(duration, max((end for _, end in user_times), default=0.0))),
        only=user_times,
        needed=None,
    )
    agent_times = [(turn.start, turn.end) for turn in turns if turn.speaker == agent]
    target = talk.target and replace(talk.audio.trimmed(begin, duration), only=agent_times)
    return replace(
        talk, id=f"{talk.id}_swapped", duration=duration, turns=turns, audio=audio, target=target
    )
