"""A long conversation as windows, which share out its turns."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from python_ops.duplex.conversation.structs import Audio, Conversation, Roles, Turn, Window
from python_ops.duplex.windows.edges import CLEARANCE, MOST_MOVE, Windowing, best_edges
from python_ops.duplex.windows.excerpts import Excerpt, LeftOut
from python_ops.plan.randomness import KeyedRandom, key_of

Near = Callable[[float, float], list[Turn]]


def without_turns(talk: Conversation) -> Conversation:
    """What an index keeps of a long conversation, before its windows."""
    target = talk.target and _bare(talk.target)
    return replace(talk, turns=[], audio=_bare(talk.audio), target=target)


def split(
    talk: Conversation, windowing: Windowing, roles: Roles
) -> Iterator[tuple[Window, object]]:
    """Each window, and what stands for it in the digest of a loader's state.

    States fix the number of windows and their digest. Both come from the turns just as they are
    listed: without their word alignments, and only if the speaker is spelled as in the roles.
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
        facts = [(turn.speaker, turn.start, turn.end, turn.text, turn.unit) for turn in said]
        yield window, ("Window", number, {n: planned[n] for n in around}, facts)


def cut_out(
    whole: Conversation, window: Window, windowing: Windowing, roles: Roles, lap: int | None
) -> tuple[Conversation, list[LeftOut]]:
    """The window as a conversation, and what it leaves out. Without a `lap`, at the usual edges."""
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
    audio, target = (each and each.part(start, seconds) for each in (talk.audio, talk.target))
    changes = {"id": f"{whole.id}-{number}", "duration": seconds, "window_start": start}
    return replace(talk, turns=turns, audio=audio, target=target, **changes), excerpt.left_out


def _finder(turns: list[Turn]) -> Near:
    """A function that gives the turns that touch a span."""
    starts, ends = np.array([(turn.start, turn.end) for turn in turns]).reshape(-1, 2).T
    return lambda low, high: [
        turns[n] for n in np.flatnonzero((starts <= high) & (ends >= low)).tolist()
    ]


def _bare(audio: Audio) -> Audio:
    """A cut for Lhotse is copied for every window, and only the window's part of it is loaded."""

    def bare(cut: dict[str, Any]) -> dict[str, Any]:
        if "tracks" in cut:
            return cut | {
                "tracks": [track | {"cut": bare(track["cut"])} for track in cut["tracks"]]
            }
        return cut | {"supervisions": []} if "supervisions" in cut else cut

    return replace(audio, cut=bare(audio.cut), truncate=True) if audio.cut else audio
