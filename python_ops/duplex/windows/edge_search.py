"""The best edges for a given number of windows, where not all can fall into a pause.

It is a shortest path: each edge has some candidate times, and each step from one to the next is a
window. Lost words cost by far the most, then the seconds by which windows overlap.
"""

from collections.abc import Callable

import numpy as np

from python_ops.duplex.conversation.marks import pieces_of
from python_ops.duplex.conversation.structs import Turn
from python_ops.duplex.windows.edges import Windowing

_CELLS = 8  # candidates in the length of a window, besides the starts of phrases
_REACH = 2  # in windows, by which an edge may lie from its first guess
_SHORTEST = 0.05  # of the longest window

# Costs, in seconds of overlap.
_LOST_WORD, _SPLIT_WORD, _SPLIT_TURN, _NO_CLEARANCE = 1000.0, 1.0, 0.5, 0.05


def best_edges(
    windowing: Windowing, guess: list[float], near: Callable[[float, float], list[Turn]]
) -> list[float]:
    """As many edges as `guess` has, from 0 to the cut's end. `near` gives the turns of a span."""
    longest, duration, slack = windowing.seconds, guess[-1], 1 / windowing.rate
    turns = near(0, duration)
    phrases = [phrase for turn in turns for phrase in windowing.phrases(turn)]
    starts, ends, words = (
        np.array(sorted((max(0, p.start), min(p.end, duration), p.words + 0.1) for p in phrases))
        .reshape(-1, 3)
        .T
    )
    times, costs = _candidates(windowing, guess, near, starts)
    costs += _SPLIT_TURN * (_overrun([(t.start, t.end) for t in turns], times, slack) > 0)
    pieces = (piece for turn in turns for piece in pieces_of(turn, windowing.mark_seconds))
    timed = [(piece.start, piece.end) for piece in pieces if not piece.is_phrase]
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
        cost = total[:, None] + _LOST_WORD * lost + (lengths / longest) ** 2  # Even is better.
        cost[(lengths < _SHORTEST * longest) | (lengths > longest + slack / 2)] = np.inf
        steps.append((before, cost.argmin(axis=0)))
        before, total = here, cost.min(axis=0) + own_cost
    edges, chosen = [duration], 0
    for before, best in reversed(steps):
        chosen = best[chosen]
        edges.append(float(before[chosen]))
    return edges[::-1] if np.isfinite(total[0]) else guess


def _candidates(
    windowing: Windowing,
    guess: list[float],
    near: Callable[[float, float], list[Turn]],
    starts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Times in rising order, and their costs so far."""
    costs = {round(t * windowing.rate) / windowing.rate: _NO_CLEARANCE for t in starts.tolist()}
    costs |= dict.fromkeys(guess, 0.0)
    cell = windowing.seconds / _CELLS
    for low in np.arange(0, guess[-1], cell).tolist():
        high = min(low + cell, guess[-1])
        costs[windowing.nearest_edge(near(low, high), low, high, (low + high) / 2)] = 0.0
    times = sorted(costs)
    return np.array(times), np.array([costs[time] for time in times])


def _overrun(spans: list[tuple[float, float]], times: np.ndarray, slack: float) -> np.ndarray:
    """For each time, how long the spans that began before it still go on."""
    starts, ends = np.array([(-np.inf, -np.inf), *sorted(spans)]).T
    overrun = np.maximum.accumulate(ends)[np.searchsorted(starts, times - slack) - 1] - times
    return np.where(overrun > slack, overrun, 0)
