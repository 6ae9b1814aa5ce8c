"""Where to cut a long conversation into windows.

The usual edges are found once, when the cut is indexed. Training moves each of them a little, by
looking only at the turns and edges near it, so a window costs the same in a cut of any length.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from python_ops.duplex.conversation import Turn
from python_ops.duplex.marks import timed_words
from python_ops.plan.randomness import KeyedRandom

Span = tuple[float, float]

MOST_MOVE = 0.4
"""Of the way to the next usual edge, so that two edges never meet."""
_USUAL_SHARE, _LEAST_SHARE = 0.8, 0.1  # of the longest window. The rest is room to move in.
_CLEARANCE = 0.1  # seconds between a turn and an edge, so that the turn's EOS has a frame
_GRID = 50  # a second. Those times are whole samples at every common rate.
_DUST = 1e-7


@dataclass(frozen=True)
class Windowing:
    seconds: float
    """The longest window: a whole number of samples."""
    rate: int
    mark_seconds: float
    """What one time mark counts."""

    def usual_edges(self, duration: float, near: Callable[[float, float], list[Turn]]) -> list:
        """From 0 to `duration`. `near` gives the turns that touch a span."""
        edges, least = [0.0], _LEAST_SHARE * self.seconds
        while (left := duration - edges[-1]) > self.seconds:
            # An edge that fell a little short must not cost a further window.
            count = max(2, math.ceil(left / (_USUAL_SHARE * self.seconds) - 0.25))
            goal = edges[-1] + left / count
            low, high = edges[-1] + least, min(edges[-1] + self.seconds, duration - least)
            places = self._places(near(low, high), low, high)
            times = [self._time(place, goal) for place in places]
            edges.append(min((abs(time - goal), time) for time in times)[1])
        return [*edges, duration]

    def moved(
        self, number: int, usual: Mapping[int, float], turns: Sequence[Turn], rng: KeyedRandom
    ) -> float:
        """Odd edges move as far as their neighbours' usual places allow, and then the even ones."""
        edge = usual[number]
        if number - 1 not in usual or number + 1 not in usual:  # The cut's own ends stay.
            return edge
        before, after = usual[number - 1], usual[number + 1]
        low, high = edge - MOST_MOVE * (edge - before), edge + MOST_MOVE * (after - edge)
        if not number % 2:
            before, after = (self.moved(number + side, usual, turns, rng) for side in (-1, 1))
        low, high = max(low, after - self.seconds), min(high, before + self.seconds)
        place = rng.pick(f"place {number}", self._places(turns, min(low, edge), max(high, edge)))
        return self._time(place, rng.uniform(f"time {number}", *place))

    def _places(self, turns: Sequence[Turn], low: float, high: float) -> list[Span]:
        """The best that there are: between turns, between words, at a turn's end, or anywhere."""
        turns = [turn for turn in turns if turn.start <= high and turn.end >= low]
        if gaps := _gaps(((turn.start, turn.end) for turn in turns), low, high):
            return gaps
        spoken = []
        for turn in turns:
            words = timed_words(turn, self.mark_seconds)
            spoken += [(start, end) for start, end, _ in words] or [(turn.start, turn.end)]
        ends = [
            (end, end) for turn in turns for end in (turn.start, turn.end) if low <= end <= high
        ]
        return _gaps(spoken, low, high) or ends or [(low, high)]

    def _time(self, place: Span, wanted: float) -> float:
        """The time in a place that is nearest to `wanted`, clear of its ends, and on a sample."""
        clearance = min(_CLEARANCE, (place[1] - place[0]) / 4)
        time = min(max(wanted, place[0] + clearance), place[1] - clearance)
        if place[0] <= (on_grid := round(time * _GRID) / _GRID) <= place[1]:
            time = on_grid
        return round(time * self.rate) / self.rate


def _gaps(spans: Iterable[Span], low: float, high: float) -> list[Span]:
    """What the spans leave of `low` to `high`. Where two touch, that is a single time."""
    gaps = []
    for start, end in [*sorted(spans), (high, math.inf)]:
        if (stop := min(start, high)) > low - _DUST:
            gaps.append((low, max(low, stop)))
        low = max(low, end)
    return gaps
