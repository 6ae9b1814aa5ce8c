"""A cut that Lhotse has taken from a longer recording, with turns that reach past its ends."""

from msgspec.structs import replace

from python_ops.duplex.conversation.marks import has_marks, strip_marks
from python_ops.duplex.conversation.structs import (
    GRACE_SECONDS,
    Audio,
    Conversation,
    Roles,
    Span,
    Turn,
)
from python_ops.duplex.windows.edges import CLEARANCE
from python_ops.duplex.windows.excerpts import Excerpt, LeftOut, gaps_between

LONGEST_TURN = 20.0
"""In seconds, for a cut to be widened. It then grows by up to about half of this at each end."""


def without_overhang(
    talk: Conversation, roles: Roles, mark_seconds: float, may_widen: bool
) -> tuple[Conversation, list[LeftOut]]:
    """The cut with no text that lacks its speech, and what that leaves out.

    A turn without timed words cannot be divided. The cut that holds its middle is widened to hold
    all of it, and any other silences it. Each cut can tell that from the turn alone.
    """
    if not any(turn.overhang for turn in talk.turns):
        return talk, []
    excerpt, whole = Excerpt(f"cut {talk.id}", mark_seconds), []
    for turn in talk.turns:
        if not roles.of(turn):
            excerpt.turns.append(turn)
        elif max(turn.start - talk.duration, -turn.end) > GRACE_SECONDS:
            # Lhotse's windows keep no such turn, so there is no telling that another cut has it.
            if turn.overhang and (words := len(strip_marks(turn.text).split())):
                name = f"{turn.overhang.name} (which lies outside its cut)"
                excerpt.left_out.append(LeftOut(name, words))
        elif not (may_widen and _is_recorded_whole(turn, talk)):
            excerpt.add(turn)
        elif not 0 <= round((turn.start + turn.end) / 2, 6) < talk.duration:
            excerpt.silence(turn)
        elif max(-turn.start, turn.end - talk.duration) <= GRACE_SECONDS:
            excerpt.add(turn)
        else:
            whole.append(replace(turn, overhang=None))
            excerpt.add(whole[-1])
    talk = excerpt.applied_to(talk, roles)
    return _widened(talk, whole, roles) if whole else talk, excerpt.left_out


def _is_recorded_whole(turn: Turn, talk: Conversation) -> bool:
    """Whether it overhangs, has no timed words, and lies within the files that the cut reads."""
    if not turn.overhang or turn.aligned or has_marks(turn.text):
        return False
    return turn.end - turn.start <= LONGEST_TURN and all(
        audio.tracks
        and audio.only is None
        and audio.offset + turn.start >= -1e-6
        and audio.offset + turn.end <= (audio.declared_seconds or 0) + 1e-3
        for audio in filter(None, (talk.audio, talk.target))
    )


def _widened(talk: Conversation, whole: list[Turn], roles: Roles) -> Conversation:
    """What is added is silent but for those turns, as the text of any other is elsewhere."""
    start = min(0.0, *(turn.start for turn in whole))
    end = max(talk.duration, *(turn.end + CLEARANCE for turn in whole))
    seconds = round(end - start, 8)

    def wider(audio: Audio, heard: list[Turn]) -> Audio:
        spans: list[Span] = [(0, talk.duration), *((turn.start, turn.end) for turn in heard)]
        muted = [*(audio.muted or ()), *gaps_between(spans, start, end)]
        recorded = replace(audio, seconds=(audio.declared_seconds or 0) - audio.offset, muted=muted)
        part = recorded.part(start, seconds)
        return replace(part, offset=max(0.0, part.offset))

    return replace(
        talk,
        duration=seconds,
        turns=[turn.shifted(-start) for turn in talk.turns],
        audio=wider(talk.audio, whole if talk.hears_agent else roles.user_turns(whole)),
        target=talk.target and wider(talk.target, roles.agent_turns(whole)),
    )
