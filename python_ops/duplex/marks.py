"""Time marks in a turn's text: `<|0|> hey <|3|> <|4|> there <|7|>`."""

import re
from typing import NamedTuple

from python_ops.duplex.conversation import Turn

_MARK = re.compile(r"<\|([0-9]{1,18})\|>")


class Marked(NamedTuple):
    start: int
    end: int | None
    """None if the text ends before the closing mark."""
    words: list[str]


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


def timed_words(turn: Turn, mark_seconds: float) -> list[tuple[float, float, Marked]]:
    """Each pair of marks with its start and end in the conversation, within the turn's own."""
    unit, timed = turn.unit or mark_seconds, []
    for pair in parse_marks(turn.text):
        end = turn.end if pair.end is None else min(turn.end, turn.start + pair.end * unit)
        timed.append((min(end, turn.start + pair.start * unit), end, pair))
    return timed
