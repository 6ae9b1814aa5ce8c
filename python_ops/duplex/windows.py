"""A long conversation as windows, in which no text stands over audio that does not hold it."""

from collections import Counter
from typing import Any

import numpy as np
from msgspec.structs import replace

from python_ops.duplex.conversation import Audio, Conversation, Roles, Turn, Window
from python_ops.duplex.edges import MOST_MOVE, Windowing
from python_ops.duplex.marks import format_marks, timed_words
from python_ops.plan.randomness import KeyedRandom, key_of

_OVERHANG = 0.1
"""The seconds by which a turn may pass the cut's own ends, as rounded times make many do."""


def split(talk: Conversation, windowing: Windowing, roles: Roles) -> list[Conversation | Window]:
    """The conversation without its turns, and then its windows, which share them out."""
    turns = [turn for turn in talk.turns if turn.speaker in roles.user + roles.agent]
    starts, ends = np.array([(turn.start, turn.end) for turn in turns]).reshape(-1, 2).T

    def near(low: float, high: float) -> list[Turn]:
        return [turns[n] for n in np.flatnonzero((starts <= high) & (ends >= low)).tolist()]

    edges, reach = windowing.usual_edges(talk.duration, near), MOST_MOVE * windowing.seconds
    windows, last = [], len(edges) - 1
    for number in range(last):
        usual = {n: edges[n] for n in range(max(0, number - 2), min(last, number + 3) + 1)}
        # Its even edge depends on the odd ones on both sides.
        odd = number - 1 + number % 2
        low, high = edges[max(0, odd)] - reach, edges[min(last, odd + 2)] + reach
        windows.append(Window(number, usual, near(low, high)))
    target = talk.target and _without_turns(talk.target)
    return [replace(talk, turns=[], audio=_without_turns(talk.audio), target=target), *windows]


def cut_out(
    whole: Conversation, window: Window, windowing: Windowing, lap: int | None
) -> tuple[Conversation, Counter[str]]:
    """The window as a conversation, and what it leaves out. Without a `lap`, at the usual edges."""
    number, usual = window.number, window.edges
    start, end = usual[number], usual[number + 1]
    if lap is not None:
        rng = KeyedRandom(key_of(lap, whole.id))
        start, end = (windowing.moved(n, usual, window.turns, rng) for n in (number, number + 1))
    low, high = start if number else -_OVERHANG, end if number + 2 in usual else end + _OVERHANG
    left_out: Counter[str] = Counter()
    kept = (_inside(turn, low, high, windowing, left_out) for turn in window.turns)
    turns = [turn.shifted(-start) for turn in kept if turn]
    seconds = round(end - start, 8)
    audio, target = (each and each.part(start, seconds) for each in (whole.audio, whole.target))
    changes = {"id": f"{whole.id}-{number}", "duration": seconds, "window_start": start}
    return replace(whole, turns=turns, audio=audio, target=target, **changes), left_out


def _inside(
    turn: Turn, low: float, high: float, windowing: Windowing, left_out: Counter[str]
) -> Turn | None:
    """What is left out is counted in the window where it begins, so only once."""
    slack = 1 / windowing.rate  # Edges are rounded to samples.

    def begins(start: float) -> bool:
        return low - slack <= start < high - slack

    def counts(start: float) -> bool:
        return begins(start) or start < low < 0  # The first window also counts what came before.

    if begins(turn.start) and turn.end <= high + slack:
        return turn
    if turn.start >= high - slack or turn.end <= low + slack:
        return None
    words, kept = timed_words(turn, windowing.mark_seconds), []
    left_out["turns_left_out"] += not words and counts(turn.start)
    for start, end, pair in words:
        if begins(start) and end <= high + slack:
            kept.append(pair)
        elif counts(start):
            left_out["words_left_out"] += len(pair.words)
    return replace(turn, text=format_marks(kept)) if kept else None


def _without_turns(audio: Audio) -> Audio:
    """A cut for Lhotse is copied for every window, and only the window's part of it is loaded."""

    def bare(cut: dict[str, Any]) -> dict[str, Any]:
        if "tracks" in cut:
            return cut | {
                "tracks": [track | {"cut": bare(track["cut"])} for track in cut["tracks"]]
            }
        return cut | {"supervisions": []} if "supervisions" in cut else cut

    return replace(audio, cut=bare(audio.cut), truncate=True) if audio.cut else audio
