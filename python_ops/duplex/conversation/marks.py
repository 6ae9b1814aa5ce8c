"""Time marks in a turn's text: `<|0|> hey <|3|> <|4|> there <|7|>`."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from python_ops.duplex.conversation.structs import Turn

_MARK = re.compile(r"<\|([0-9]{1,18})\|>")
_LONGEST_WORD = 1.0  # seconds. Several words that share marks no further apart count as one.


class Marked(NamedTuple):
    start: int
    end: int | None
    """None if the text ends before the closing mark."""
    words: list[str]

    def earlier(self, count: int) -> "Marked":
        end = None if self.end is None else max(0, self.end - count)
        return Marked(max(0, self.start - count), end, self.words)


class Piece(NamedTuple):
    """A part of a turn that cannot be divided, with its times in the conversation."""

    start: float
    end: float
    words: int
    marks: Marked | None
    """None for the whole of a turn that has no marks."""

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2

    @property
    def is_phrase(self) -> bool:
        """As opposed to a timed word."""
        return self.marks is None or (self.words > 1 and self.end - self.start > _LONGEST_WORD)


def has_marks(text: str) -> bool:
    return _MARK.search(text) is not None


def strip_marks(text: str) -> str:
    return " ".join(_MARK.sub("", text).split())


def parse_marks(text: str) -> list[Marked]:
    """One entry for each pair of marks. Words between pairs join the pair before them."""
    before, *rest = _MARK.split(text)
    pairs = []
    for place in range(0, len(rest), 4):
        start, inside, *closing = rest[place : place + 4]
        words = f"{before} {inside} {closing[1] if closing else ''}".split()
        pairs.append(Marked(int(start), int(closing[0]) if closing else None, words))
        before = ""
    return pairs


def format_marks(pairs: list[Marked]) -> str:
    return " ".join(
        f"<|{start}|> {' '.join(words)}" + f" <|{end}|>" * (end is not None)
        for start, end, words in pairs
    )


@lru_cache(64)  # A window asks for those of the same few turns again and again.
def pieces_of(turn: Turn, mark_seconds: float) -> Sequence[Piece]:
    """One for each pair of marks, within the turn's own times; or else the whole turn."""
    unit, pieces = turn.unit or mark_seconds, []
    for pair in parse_marks(turn.text):
        end = turn.end if pair.end is None else min(turn.end, turn.start + pair.end * unit)
        pieces.append(Piece(min(end, turn.start + pair.start * unit), end, len(pair.words), pair))
    return pieces or [Piece(turn.start, turn.end, len(turn.text.split()), None)]
