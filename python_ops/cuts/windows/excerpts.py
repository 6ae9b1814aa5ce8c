"""What an excerpt of a conversation keeps of the turns that cross its edges.

An excerpt is one of our windows, or a cut that Lhotse has taken from a longer one. A timed word
belongs to the excerpt that holds its middle. A phrase, whose words have no times, cannot be
divided: it belongs to the one where it begins, and is silenced in any other.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from python_ops.cuts.conversation.marks import (
    WordGroup,
    format_marks,
    has_marks,
    strip_marks,
    word_groups,
)
from python_ops.cuts.conversation.structs import (
    GRACE_SECONDS,
    Audio,
    Conversation,
    Interval,
    Roles,
    Turn,
)
from python_ops.cuts.windows.edges import CLEARANCE, gaps_between

_EPSILON = 1e-6

LONGEST_TURN = 20.0
"""The seconds of the longest turn for which a cut is widened, by about half of this at most."""


class LeftOut(NamedTuple):
    """A turn, or a phrase of one, that no sample holds whole."""

    name: str
    words: int


@dataclass
class Excerpt:
    """Collects the turns from `start` to `end`. A phrase begun there may go on until `latest`."""

    name: str
    mark_seconds: float
    start: float = -math.inf
    end: float = math.inf
    latest: float = math.inf
    slack: float = _EPSILON
    """By how much the edges may be off, as they are rounded to samples."""

    turns: list[Turn] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    last_phrase_end: float = -math.inf
    _heard: list[tuple[Turn, Interval]] = field(default_factory=list)
    _silenced: list[tuple[Turn, Interval]] = field(default_factory=list)

    def add(self, turn: Turn) -> None:
        first, last = turn.audible
        if self._begins(first):
            if last <= self.end + self.slack and not turn.overhang:
                self._heard.append((turn, (first, last)))
                self.turns.append(turn)
                return
        elif last <= self.start + self.slack or first >= self.latest:
            return
        timed = turn.with_alignment()
        groups = word_groups(timed, self.mark_seconds)
        kept = [group for group in groups if self._takes(timed, group)]
        self._heard += [(turn, (group.start, group.end)) for group in kept]
        if len(kept) == len(groups):
            self.turns.append(turn)
        elif kept:
            self.turns.append(self._shortened(timed, kept))

    def silence(self, turn: Turn) -> None:
        """Silence a turn that another excerpt is known to hold whole."""
        self._silenced.append((turn, turn.audible))

    def applied_to(self, talk: Conversation, roles: Roles) -> Conversation:
        """`talk` with the collected turns, and with any speech silenced whose text it lacks."""
        if not self._silenced:
            return replace(talk, turns=self.turns)
        source = self._silence(roles, "user", ("user",))
        if talk.hears_agent:
            source += self._silence(roles, "agent", ("user", "agent"))
        target = talk.target and replace(
            talk.target, muted=self._silence(roles, "agent", ("agent",))
        )
        return replace(
            talk, turns=self.turns, audio=replace(talk.audio, muted=source), target=target
        )

    def _begins(self, time: float) -> bool:
        return self.start <= time + self.slack < self.end

    def _takes(self, turn: Turn, group: WordGroup) -> bool:
        first, last = turn.audible
        if group.is_phrase:
            return self._takes_phrase(turn, group, max(group.start, first), min(group.end, last))
        # A word of no length at its turn's very end must go where the turn does.
        middle = max(turn.start + 2 * self.slack, min(group.middle, turn.end - 2 * self.slack))
        if turn.overhang and not first <= middle + _EPSILON < last:
            return False
        if turn.overhang and not turn.overhang.has_neighbour and last - first <= GRACE_SECONDS:
            # Shar hides the neighbouring cut, which has all but the grace and so keeps the turn.
            self._silenced.append((turn, (first, last)))
            return False
        if middle >= self.end:
            self._silenced.append((turn, (max(group.start, self.end), group.end)))
        return self.start <= middle < self.end

    def _takes_phrase(self, turn: Turn, group: WordGroup, first: float, last: float) -> bool:
        """Whether the excerpt keeps a phrase, of which the cut's audio holds `first` to `last`."""
        has_neighbour = bool(turn.overhang and turn.overhang.has_neighbour)
        is_neighbours = has_neighbour and not first <= group.middle + _EPSILON < last
        is_whole = max(first - group.start, group.end - last) <= GRACE_SECONDS + _EPSILON
        if self._begins(first):
            if is_whole and not is_neighbours and last <= self.latest + self.slack:
                self.last_phrase_end = max(self.last_phrase_end, last)
                return True
            if group.words and not (is_neighbours and last - first <= GRACE_SECONDS + _EPSILON):
                name = turn.overhang.name if turn.overhang else self.name
                at = group.start - turn.start if turn.overhang else group.start
                where = f"{turn.speaker}, {at:.2f} to {at + group.end - group.start:.2f} s"
                self.left_out.append(LeftOut(f"{name} ({where})", group.words))
        self._silenced.append((turn, (first, last)))
        return False

    def _shortened(self, turn: Turn, kept: list[WordGroup]) -> Turn:
        """The turn with only the `kept` words. It never reaches into a padded cut's padding."""
        (first, last), unit = turn.audible, turn.unit or self.mark_seconds
        skipped = math.floor((first - turn.start) / unit) if first > _EPSILON else 0
        pairs = [group.marks.earlier(skipped) for group in kept if group.marks]
        start = turn.start + skipped * unit
        return replace(turn, start=start, end=last, text=format_marks(pairs), spills=True)

    def _silence(self, roles: Roles, role: str, spared: tuple[str, ...]) -> list[Interval]:
        """The times of a role's silenced speech, less those in which a `spared` role is heard."""
        heard = [interval for turn, interval in self._heard if roles.of(turn) in spared]
        intervals = (interval for turn, interval in self._silenced if roles.of(turn) == role)
        return [gap for start, end in intervals for gap in gaps_between(heard, start, end)]


def without_overhang(
    talk: Conversation, roles: Roles, mark_seconds: float, may_widen: bool
) -> tuple[Conversation, list[LeftOut]]:
    """Fit a cut to the turns that reach past its ends. Also returns the phrases that are lost.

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
    if not all(part.holds(turn.start, turn.end) for each in talk.arrays.values() for part in each):
        return False
    return turn.end - turn.start <= LONGEST_TURN and all(
        audio.tracks
        and audio.only is None
        and audio.offset + turn.start >= -1e-6
        and audio.offset + turn.end <= (audio.declared_seconds or 0) + 1e-3
        for audio in filter(None, (talk.audio, talk.target))
        if talk.audio.seconds
    )


def _widened(talk: Conversation, whole: list[Turn], roles: Roles) -> Conversation:
    """The cut widened to hold the `whole` turns. Other speech in the added audio is silenced."""
    start = min(0.0, *(turn.start for turn in whole))
    end = max(talk.duration, *(turn.end + CLEARANCE for turn in whole))
    seconds = round(end - start, 8)

    def wider(audio: Audio, heard: list[Turn]) -> Audio:
        intervals: list[Interval] = [(0, talk.duration), *((t.start, t.end) for t in heard)]
        muted = [*(audio.muted or ()), *gaps_between(intervals, start, end)]
        recorded = replace(audio, seconds=(audio.declared_seconds or 0) - audio.offset, muted=muted)
        widened = recorded.trimmed(start, seconds)
        return replace(widened, offset=max(0.0, widened.offset))

    return replace(
        talk,
        duration=seconds,
        start_in_cut=start,
        turns=[turn.shifted(-start) for turn in talk.turns],
        audio=wider(talk.audio, whole if talk.hears_agent else roles.user_turns(whole)),
        target=talk.target and wider(talk.target, roles.agent_turns(whole)),
    )
