"""A long conversation as windows, which share out its turns."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from python_ops.cuts.conversation.structs import Audio, Conversation, Roles, Turn, Window
from python_ops.cuts.windows.edges import CLEARANCE, MOST_MOVE, TurnFinder, Windowing, best_edges
from python_ops.cuts.windows.excerpts import Excerpt, LeftOut
from python_ops.plan.randomness import KeyedRandom, key_of


def without_turns(talk: Conversation) -> Conversation:
    """A long conversation as its index record. Its turns are stored with its windows."""
    target = talk.target and _without_supervisions(talk.target)
    return replace(talk, turns=[], audio=_without_supervisions(talk.audio), target=target)


def split(
    talk: Conversation, windowing: Windowing, roles: Roles
) -> Iterator[tuple[Window, object]]:
    """Each window, and its fingerprint for the digest in a loader's state.

    Saved states depend on the number of windows and on that digest. So both are computed from the
    turns as listed: without word alignments, and only for speakers spelled as in the roles.
    """
    listed = [turn for turn in talk.turns if turn.speaker in roles.user + roles.agent]
    turns = [turn.with_alignment() for turn in talk.turns if roles.of(turn)]
    near_listed, near = _finder(listed), _finder(turns)
    planned = windowing.usual_edges(talk.duration, near_listed)
    edges = planned if turns == listed else windowing.usual_edges(talk.duration, near)
    if len(edges) != len(planned):
        edges = best_edges(windowing, planned, near)
    elif any(windowing.overrun(near(edge, edge), edge) for edge in edges[1:-1]):
        edges = best_edges(windowing, edges, near)
    last, longest = len(edges) - 1, windowing.seconds
    for number in range(last):
        around = range(max(0, number - 2), min(last, number + 3) + 1)
        # Its even edge depends on the odd ones on both sides, and those on the next even one.
        odd, reach = number - 1 + number % 2, MOST_MOVE * longest
        before, after = max(0, odd), min(last, odd + 2)
        low = edges[before] - reach if number else -math.inf
        high = edges[after] + longest if after < last else math.inf
        window = Window(number, {n: edges[n] for n in around}, near(low, high))
        said = near_listed(planned[before] - reach, planned[after] + reach)
        fingerprint = [(turn.speaker, turn.start, turn.end, turn.text, turn.unit) for turn in said]
        yield window, ("Window", number, {n: planned[n] for n in around}, fingerprint)


def cut_out(
    whole: Conversation, window: Window, windowing: Windowing, roles: Roles, lap: int | None
) -> tuple[Conversation, list[LeftOut]]:
    """The window as a conversation, and the phrases it loses. A `lap` seeds the edges' moves."""
    number, usual, rate = window.number, window.edges, windowing.rate
    start, end = usual[number], usual[number + 1]
    if lap is not None:
        rng = KeyedRandom(key_of(lap, whole.id))
        start, end = (windowing.moved(n, usual, window.turns, rng) for n in (number, number + 1))
    latest = min(whole.duration, start + windowing.seconds)
    excerpt = Excerpt(
        f"cut {whole.id}",
        windowing.mark_seconds,
        start=start if number else -math.inf,
        end=end if number + 2 in usual else math.inf,
        latest=latest if latest < whole.duration else math.inf,
        slack=1 / rate,
    )
    for turn in window.turns:
        excerpt.add(turn)
    if excerpt.last_phrase_end > end + 1 / rate:
        end = min(latest, round((excerpt.last_phrase_end + CLEARANCE) * rate) / rate)
    talk, seconds = excerpt.applied_to(whole, roles), round(end - start, 8)
    turns = [replace(turn.shifted(-start), spills=True) for turn in talk.turns]
    audio, target = (each and each.trimmed(start, seconds) for each in (talk.audio, talk.target))
    changes = {"id": f"{whole.id}-{number}", "duration": seconds}
    changes |= {"window_start": start, "start_in_cut": start}
    return replace(talk, turns=turns, audio=audio, target=target, **changes), excerpt.left_out


def _finder(turns: list[Turn]) -> TurnFinder:
    starts, ends = np.array([(turn.start, turn.end) for turn in turns]).reshape(-1, 2).T
    return lambda low, high: [
        turns[n] for n in np.flatnonzero((starts <= high) & (ends >= low)).tolist()
    ]


def _without_supervisions(audio: Audio) -> Audio:
    """Slim down a cut that Lhotse loads: every window copies it, and loads only its own seconds."""

    def bare(cut: dict[str, Any]) -> dict[str, Any]:
        if "tracks" in cut:
            return cut | {
                "tracks": [track | {"cut": bare(track["cut"])} for track in cut["tracks"]]
            }
        return cut | {"supervisions": []} if "supervisions" in cut else cut

    return replace(audio, cut=bare(audio.cut), truncate=True) if audio.cut else audio
