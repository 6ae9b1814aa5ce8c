"""Time marks in a turn's text: `<|0|> hey <|3|> <|4|> there <|7|>`."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from python_ops.cuts.conversation.structs import Turn

_MARK = re.compile(r"<\|([0-9]{1,18})\|>")
_LONGEST_WORD = 1.0  # seconds. Several words that share marks no further apart count as one.


class MarkedWords(NamedTuple):
    """The words between a pair of marks, which count from the start of their turn."""

    start: int
    end: int | None
    """None if the text ends before the closing mark."""
    words: list[str]

    def earlier(self, count: int) -> "MarkedWords":
        end = None if self.end is None else max(0, self.end - count)
        return MarkedWords(max(0, self.start - count), end, self.words)


class WordGroup(NamedTuple):
    """Words that must stay in one window: those between a pair of marks, or a turn without marks.
    Its times are seconds in the conversation."""

    start: float
    end: float
    words: int
    marks: MarkedWords | None
    """None for the whole of a turn that has no marks."""

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2

    @property
    def is_phrase(self) -> bool:
        """Whether its words have no times of their own, as opposed to a timed word."""
        return self.marks is None or (self.words > 1 and self.end - self.start > _LONGEST_WORD)


def has_marks(text: str) -> bool:
    return _MARK.search(text) is not None


def is_untimed(text: str) -> bool:
    """Whether it has words whose times are not known. A lone word has those of its turn."""
    return not has_marks(text) and len(text.split(None, 1)) > 1


def strip_marks(text: str) -> str:
    return " ".join(_MARK.sub("", text).split())


def parse_marks(text: str) -> list[MarkedWords]:
    """One entry for each pair of marks. Words between pairs join the pair before them."""
    before, *rest = _MARK.split(text)
    pairs = []
    for index in range(0, len(rest), 4):
        start, inside, *closing = rest[index : index + 4]
        words = f"{before} {inside} {closing[1] if closing else ''}".split()
        pairs.append(MarkedWords(int(start), int(closing[0]) if closing else None, words))
        before = ""
    return pairs


def format_marks(pairs: list[MarkedWords]) -> str:
    return " ".join(
        f"<|{start}|> {' '.join(words)}" + f" <|{end}|>" * (end is not None)
        for start, end, words in pairs
    )


@lru_cache(64)  # Placing a window's edges asks about the same few turns many times.
def word_groups(turn: Turn, mark_seconds: float) -> Sequence[WordGroup]:
    """A group for each pair of marks, clipped to the turn's times; or else one for the turn."""
    unit, groups = turn.unit or mark_seconds, []
    for pair in parse_marks(turn.text):
        end = turn.end if pair.end is None else min(turn.end, turn.start + pair.end * unit)
        groups.append(
            WordGroup(min(end, turn.start + pair.start * unit), end, len(pair.words), pair)
        )
    return groups or [WordGroup(turn.start, turn.end, len(turn.text.split()), None)]
