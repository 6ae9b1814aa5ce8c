"""Where to cut a long conversation into windows.

The usual edges are found once, when the cut is indexed. Training moves each of them a little, by
looking only at the turns and edges near it, so a window costs the same in a cut of any length.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from python_ops.cuts.conversation.marks import WordGroup, word_groups
from python_ops.cuts.conversation.structs import Interval, Turn
from python_ops.plan.randomness import KeyedRandom

TurnFinder = Callable[[float, float], list[Turn]]
"""Gives the turns that touch the interval between two times."""

MOST_MOVE = 0.4
"""How far an edge may move, as a share of the way to its neighbour, so that two never meet."""
_USUAL_SHARE, _LEAST_SHARE = 0.8, 0.1  # of the longest window, so edges can move
CLEARANCE = 0.1
"""The seconds between a turn and an edge, so that the turn's EOS has a frame."""
_SMALL_OVERLAP = 1.0  # seconds
_GRID = 50  # Edges prefer multiples of 1/50 s, which are whole samples at every common rate.

_CELLS = 8  # Candidate edges per window length, besides the starts of phrases.
_REACH = 2  # How many window lengths an edge may lie from its first guess.
_SHORTEST = 0.05  # of the longest window

# Costs, in seconds of overlap.
_LOST_WORD, _SPLIT_WORD, _SPLIT_TURN, _NO_CLEARANCE = 1000.0, 1.0, 0.5, 0.05


@dataclass(frozen=True)
class Windowing:
    seconds: float
    """The length of the longest window. It is a whole number of samples."""
    rate: int
    mark_seconds: float
    """The seconds that one time mark counts."""

    def usual_edges(self, duration: float, near: TurnFinder) -> list:
        """Edges from 0 to `duration`, chosen greedily."""
        edges, least = [0.0], _LEAST_SHARE * self.seconds
        while (left := duration - edges[-1]) > self.seconds:
            # An edge that fell a little short must not cost a further window.
            count = max(2, math.ceil(left / (_USUAL_SHARE * self.seconds) - 0.25))
            goal = edges[-1] + left / count
            low, high = edges[-1] + least, min(edges[-1] + self.seconds, duration - least)
            edges.append(self.nearest_edge(near(low, high), low, high, goal))
        return [*edges, duration]

    def nearest_edge(self, turns: Sequence[Turn], low: float, high: float, goal: float) -> float:
        """The time nearest to `goal`: in a pause, else at a turn's start or end, else anywhere."""
        ends = [(t, t) for turn in turns for t in (turn.start, turn.end) if low <= t <= high]
        gaps = self._pauses(turns, low, high) or ends or [(low, high)]
        times = [self._time(gap, goal) for gap in gaps]
        return min((abs(time - goal), time) for time in times)[1]

    def phrases(self, turn: Turn) -> list[WordGroup]:
        """The turn's phrases that are short enough for a window to hold whole."""
        groups = word_groups(turn, self.mark_seconds)
        longest = self.seconds + 1 / self.rate
        return [g for g in groups if g.is_phrase and g.end - max(0, g.start) <= longest]

    def overrun(self, turns: Sequence[Turn], edge: float) -> float:
        """How far the window before an edge must go past it, to finish its phrases."""
        low, high = edge - 1 / self.rate, edge + 1 / self.rate
        crossing = (turn for turn in turns if turn.start < low and turn.end > high)
        phrases = (phrase for turn in crossing for phrase in self.phrases(turn))
        return max((g.end - edge for g in phrases if g.start < low and g.end > high), default=0.0)

    def moved(
        self, number: int, usual: Mapping[int, float], turns: Sequence[Turn], rng: KeyedRandom
    ) -> float:
        """Where edge `number` lies in this epoch, after a random move from its `usual` time.

        Odd edges move first, within what their neighbours' usual times allow, and then the even
        ones. No move makes a window too short for a phrase that it would otherwise have held.
        """
        edge = usual[number]
        if number - 1 not in usual or number + 1 not in usual:  # The cut's own ends stay.
            return edge
        before, after = usual[number - 1], usual[number + 1]
        low, high = edge - MOST_MOVE * (edge - before), edge + MOST_MOVE * (after - edge)
        if not number % 2:
            before, after = (self.moved(number + side, usual, turns, rng) for side in (-1, 1))
        latest, earliest = before + self.seconds, after + self.overrun(turns, after) - self.seconds
        low, high = min(edge, max(low, earliest)), max(edge, min(high, latest))
        if pauses := self._pauses(turns, low, high):
            gap = rng.pick(f"place {number}", pauses)
            return self._time(gap, rng.uniform(f"time {number}", *gap))
        most = max(_SMALL_OVERLAP, self.overrun(turns, edge))
        starts = (round(turn.start * self.rate) / self.rate for turn in turns)
        times = [
            time
            for time in starts
            if low <= time <= high and self.overrun(turns, time) <= min(most, latest - time)
        ]
        return rng.pick(f"place {number}", sorted({edge, *times}))

    def _pauses(self, turns: Sequence[Turn], low: float, high: float) -> list[Interval]:
        """The pauses between turns, or if there are none, those between timed words."""
        turns = [turn for turn in turns if turn.start <= high and turn.end >= low]
        if gaps := gaps_between([(turn.start, turn.end) for turn in turns], low, high):
            return gaps
        groups = (group for turn in turns for group in word_groups(turn, self.mark_seconds))
        return gaps_between([(group.start, group.end) for group in groups], low, high)

    def _time(self, gap: Interval, wanted: float) -> float:
        """The time in `gap` that is nearest to `wanted`, clear of its ends, and on a sample."""
        clearance = min(CLEARANCE, (gap[1] - gap[0]) / 4)
        time = min(max(wanted, gap[0] + clearance), gap[1] - clearance)
        if gap[0] <= (on_grid := round(time * _GRID) / _GRID) <= gap[1]:
            time = on_grid
        return round(time * self.rate) / self.rate


def gaps_between(intervals: list[Interval], low: float, high: float) -> list[Interval]:
    """The stretches of `low` to `high` outside all intervals. Two that touch leave an instant."""
    gaps = []
    for start, end in [*sorted(intervals), (high, math.inf)]:
        if (stop := min(start, high)) > low - 1e-7:
            gaps.append((low, max(low, stop)))
        low = max(low, end)
    return gaps


def best_edges(windowing: Windowing, guess: list[float], near: TurnFinder) -> list[float]:
    """The best edges, as many as `guess` has, for a cut where not all can fall into a pause.

    It is a shortest path: each edge has some candidate times, and each step from one to the next is
    a window. Lost words cost by far the most, then the seconds by which windows overlap.
    """
    longest, duration, slack = windowing.seconds, guess[-1], 1 / windowing.rate
    turns = near(0, duration)
    phrases = [phrase for turn in turns for phrase in windowing.phrases(turn)]
    starts, ends, words = (
        np.array(sorted((max(0, g.start), min(g.end, duration), g.words + 0.1) for g in phrases))
        .reshape(-1, 3)
        .T
    )
    times, costs = _candidates(windowing, guess, near, starts)
    costs += _SPLIT_TURN * (_overrun([(t.start, t.end) for t in turns], times, slack) > 0)
    groups = (group for turn in turns for group in word_groups(turn, windowing.mark_seconds))
    timed = [(group.start, group.end) for group in groups if not group.is_phrase]
    costs += _SPLIT_WORD * (_overrun(timed, times, slack) > 0)
    costs += _overrun(list(zip(starts, ends, strict=True)), times, slack)

    steps, before, total = [], np.zeros(1), np.zeros(1)
    for edge in guess[1:]:
        if edge == duration:
            here, own_cost = np.array([duration]), np.zeros(1)
        else:
            low, high = np.searchsorted(times, [edge - _REACH * longest, edge + _REACH * longest])
            here, own_cost = times[low:high], costs[low:high]
        some = slice(*np.searchsorted(starts, [before[0] - slack, here[-1]]))
        begins, lengths = starts[some] + slack, here - before[:, None]
        too_late = (begins >= before[:, None]) & (ends[some] > before[:, None] + longest + slack)
        lost = (too_late * words[some]) @ (begins[:, None] < here)
        cost = total[:, None] + _LOST_WORD * lost + (lengths / longest) ** 2  # prefers equal sizes
        cost[(lengths < _SHORTEST * longest) | (lengths > longest + slack / 2)] = np.inf
        steps.append((before, cost.argmin(axis=0)))
        before, total = here, cost.min(axis=0) + own_cost
    edges, chosen = [duration], 0
    for before, best in reversed(steps):
        chosen = best[chosen]
        edges.append(float(before[chosen]))
    return edges[::-1] if np.isfinite(total[0]) else guess


def _candidates(
    windowing: Windowing, guess: list[float], near: TurnFinder, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Candidate times for edges, in rising order, and the base cost of each."""
    costs = {round(t * windowing.rate) / windowing.rate: _NO_CLEARANCE for t in starts.tolist()}
    costs |= dict.fromkeys(guess, 0.0)
    cell = windowing.seconds / _CELLS
    for low in np.arange(0, guess[-1], cell).tolist():
        high = min(low + cell, guess[-1])
        costs[windowing.nearest_edge(near(low, high), low, high, (low + high) / 2)] = 0.0
    times = sorted(costs)
    return np.array(times), np.array([costs[time] for time in times])


def _overrun(intervals: list[tuple[float, float]], times: np.ndarray, slack: float) -> np.ndarray:
    """For each time, how long the intervals that began before it still go on."""
    starts, ends = np.array([(-np.inf, -np.inf), *sorted(intervals)]).T
    overrun = np.maximum.accumulate(ends)[np.searchsorted(starts, times - slack) - 1] - times
    return np.where(overrun > slack, overrun, 0)
