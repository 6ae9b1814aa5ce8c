"""Batches of similar durations within a budget of padded seconds."""

import numpy as np

from python_ops.plan.randomness import rank_order

JITTER = 0.04
"""Rows this close in duration may trade places, which changes batches from epoch to epoch."""


def capacities(durations: np.ndarray, budget: float, most: int) -> np.ndarray:
    """How many samples fit into a batch whose longest lasts this long."""
    return np.clip(budget / durations + 1e-9, 1, most).astype(np.int32)


def batch_sizes(durations: np.ndarray, budget: float, most: int, jitter: bool) -> np.ndarray:
    """Sizes that cut `longest_first(durations, ...)` into batches within the budget.

    They hold for every jitter, so each epoch has the same number of batches: the row at place j is
    no longer than the j-th longest duration divided by (1 - JITTER).
    """
    rising = np.sort(durations)
    sizes, place = [], 0
    while place < len(rising):
        # The allowance covers the rounding of sort keys to float32.
        reach = rising[-1 - place] * (1 + 1e-6) / (1 - JITTER * jitter)
        bound = rising[np.searchsorted(rising, reach, "right") - 1]
        size = int(capacities(bound, budget, most))
        # Capacity only grows from here, so this size serves until one more sample would fit.
        roomier = budget / (size + 1) * (1 - JITTER * jitter) if size < most else 0.0
        until = len(rising) - int(np.searchsorted(rising, roomier * 1.0001, "right"))
        count = max(1, (until - place) // size)
        sizes.append(np.full(count, size))
        place += count * size
    joined = np.concatenate(sizes)
    joined[-1] -= place - len(rising)
    return joined


def longest_first(durations: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
    """Places of `durations` from long to short, each shortened by up to JITTER of itself."""
    keys = durations if noise is None else durations * (1 - JITTER * noise)
    return rank_order(~keys.astype(np.float32).view(np.uint32))


def split_to(sizes: np.ndarray, count: int) -> np.ndarray:
    """Halve the largest batches until there are `count`, or only single samples are left."""
    while len(sizes) < count and sizes.max() > 1:
        largest = np.argsort(-sizes, kind="stable")[: count - len(sizes)]
        largest = np.sort(largest[sizes[largest] > max(1, sizes.max() // 2)])
        halves = sizes[largest] // 2
        sizes = sizes.copy()
        sizes[largest] -= halves
        sizes = np.insert(sizes, largest + 1, halves)
    return sizes
