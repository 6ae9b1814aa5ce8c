"""Role swap: the same conversation, heard from the other side."""

from msgspec.structs import replace

from python_ops.duplex.conversation.structs import Conversation, Roles
from python_ops.duplex.lhotse.cuts import Cut
from python_ops.errors import BadData


def swapped(cut: Cut, roles: Roles) -> Conversation | None:
    """None for a cut with too few turns, or an odd number."""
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
    first_agent = [place for place, name in enumerate(speakers) if name == agent][:1]
    last_user = [place for place, name in enumerate(speakers) if name == user][-1:]
    turns = [turn for place, turn in enumerate(turns) if place not in first_agent + last_user]
    if not turns:
        return None
    begin = max(0.0, turns[0].start)
    duration = round(min(talk.duration, max(turn.end for turn in turns)) - begin, 8)
    if duration <= 0:
        return None
    turns = [replace(t.shifted(-begin), speaker=opposite[roles.of(t)]) for t in turns]
    heard = [(turn.start, turn.end) for turn in turns if turn.speaker == user]
    audio = replace(
        cut.target,
        offset=cut.target.offset + begin,
        # The agent's recording often stops with its last word, before the conversation does.
        seconds=max(0.0, min(duration, max((end for _, end in heard), default=0.0))),
        only=heard,
        needed=None,
    )
    spoken = [(turn.start, turn.end) for turn in turns if turn.speaker == agent]
    target = talk.target and replace(talk.audio.part(begin, duration), only=spoken)
    return replace(
        talk, id=f"{talk.id}_swapped", duration=duration, turns=turns, audio=audio, target=target
    )
