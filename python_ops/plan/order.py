"""The order in which an epoch draws rows: shuffling, shard windows and weighted mixing.

A draw is one int64, `row + rows * lap`, where `lap` counts the row's earlier uses in a mix.
"""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from python_ops import arguments
from python_ops.plan.catalog import Catalog
from python_ops.plan.randomness import key_of, permutations, random_fractions, rank_order

# Every rank holds a whole epoch's order in memory.
_MOST_ROWS, _MOST_DRAWS = 10**9, 10**8


def windowed(key: int, shards: np.ndarray, window: int) -> np.ndarray:
    """Shards in random order, and each row less than `window` places from where that puts it."""
    order = rank_order(permutations(key, int(shards.max()) + 1)[0][shards])
    if window < 2:
        return order
    places = np.arange(len(order))
    drift = random_fractions(key_of(key, "window"), places) * window
    return order[np.argsort(places + drift, kind="stable")]


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Split `total` by weight. No share shrinks when `total` grows, so epochs can carry on."""
    exact = [Fraction(weight).limit_denominator(10**12) for weight in weights]
    shares, rest = [], sum(exact)
    for weight in exact:
        shares.append(int(total * weight / rest + Fraction(1, 2)) if weight else 0)
        total, rest = total - shares[-1], rest - weight
    return shares


def shares_of(weights: Sequence[float]) -> list[float]:
    """Weights as fractions of their sum, rounded so that 1:3 and 0.1:0.3 are the same mix."""
    if math.isinf(sum(weights)):
        weights = [weight / max(weights) for weight in weights]
    return [float(f"{weight / sum(weights):.9g}") for weight in weights]


class Order:
    """Draws for any epoch, without going through the earlier ones."""

    def __init__(
        self,
        catalog: Catalog,
        shuffle: bool,
        shuffle_n: int | None,
        samples_per_epoch: int | None,
        spread_groups: bool = False,
    ) -> None:
        """With `spread_groups`, each pass over a source of a mix spreads every group evenly. All
        epochs then draw about as many rows of it, and so need about as many batches."""
        self._rows, self._shuffle, self._window = len(catalog), shuffle, shuffle_n
        if self._rows > _MOST_ROWS:
            raise ValueError(
                f"the data has {self._rows:,} samples, but the limit is {_MOST_ROWS:,}"
            )
        if samples_per_epoch:
            arguments.integer(
                "samples_per_epoch", samples_per_epoch, 1, max(_MOST_DRAWS, self._rows)
            )
        self.length = samples_per_epoch or self._rows
        self.mixed = catalog.weights is not None or self.length != self._rows
        self._weights = shares_of(catalog.weights or [1.0])
        self._bounds = catalog.starts if catalog.weights else [0, self._rows]
        self._shards = _shard_numbers(catalog) if shuffle and shuffle_n is not None else None
        self._groups = catalog.column("groups") if spread_groups else None

    @property
    def local(self) -> bool:
        """Whether neighbours in this order are neighbours on disk, and should stay together."""
        return self._shards is not None

    def draws(self, key: int, epoch: int) -> np.ndarray:
        before = apportion(epoch * self.length, self._weights)
        after = apportion((epoch + 1) * self.length, self._weights)
        runs = [
            self._stretch(key_of(key, "source", source), source, start, stop)
            for source, (start, stop) in enumerate(zip(before, after, strict=True))
            if stop > start
        ]
        return self._interleaved(runs, key, epoch)

    def heaviest(self, key: int, costs: np.ndarray) -> np.ndarray:
        """An epoch's worth of draws: from each source, the run whose rows cost the most."""
        runs = []
        for source, count in enumerate(apportion(self.length, self._weights)):
            if size := count and self._bounds[source + 1] - self._bounds[source]:
                draws = self._stretch(key_of(key, "source", source), source, 0, size + count)
                sums = np.cumsum(costs[draws % self._rows])
                start = 1 + int(np.argmax(sums[count:] - sums[:-count]))
                runs.append(draws[start : start + count])
        return self._interleaved(runs, key, 0)

    def group_counts(self, groups: int) -> tuple[np.ndarray, np.ndarray]:
        """For each group, the fewest and the most of its rows that an epoch may draw."""
        assert self._groups is not None
        if not self.mixed:
            return (np.bincount(self._groups, minlength=groups),) * 2
        least, most = np.zeros((2, groups), np.int64)
        slack = len(self._weights) - 1  # Each source's rounding may move the shares of later ones.
        for weight, (low, high) in zip(
            self._weights, itertools.pairwise(self._bounds), strict=True
        ):
            share, own = self.length * weight / sum(self._weights), self._groups[low:high]
            fewest, size = max(0, math.floor(share) - slack), high - low
            by_group = np.split(_spread_places(own), np.cumsum(np.bincount(own))[:-1])
            for group, places in enumerate(by_group):
                most[group] += _most_within(places, size, math.ceil(share) + slack)
                # What a stretch has, the rest of its passes lacks.
                passes = fewest // size + 1
                least[group] += passes * len(places) - _most_within(
                    places, size, passes * size - fewest
                )
        return least, most

    def _interleaved(self, runs: list[np.ndarray], key: int, epoch: int) -> np.ndarray:
        if len(runs) == 1:
            return runs[0]
        if self._shuffle:
            sources = np.repeat(np.arange(len(runs)), [len(run) for run in runs])
            sources = sources[permutations(key_of(key, "mix", epoch), self.length)[0]]
            draws = np.empty(self.length, np.int64)
            draws[rank_order(sources)] = np.concatenate(runs)
            return draws
        spread = np.concatenate([(np.arange(len(run)) + 0.5) / len(run) for run in runs])
        return np.concatenate(runs)[np.argsort(spread, kind="stable")]

    def _stretch(self, key: int, source: int, start: int, stop: int) -> np.ndarray:
        """Places `start` to `stop` of a source's endless sequence of passes over its rows."""
        low, high = self._bounds[source : source + 2]
        size = high - low
        laps = np.arange(start // size, (stop - 1) // size + 1)
        if not self._shuffle:
            passes = np.tile(np.arange(size), (len(laps), 1))
        elif self._shards is None:
            passes = permutations(key, size, int(laps[0]), len(laps))
        else:
            shards, window = self._shards[low:high] - self._shards[low:high].min(), self._window
            passes = np.stack([windowed(key_of(key, int(t)), shards, window or 0) for t in laps])
        if self._groups is not None and self.mixed:
            groups = self._groups[low:high]
            by_group = np.take_along_axis(passes, rank_order(groups[passes]), 1)
            passes[:, _spread_places(groups)] = by_group
        passes += (low + laps * self._rows)[:, None]
        return passes.reshape(-1)[start % size :][: stop - start]


def _spread_places(groups: np.ndarray) -> np.ndarray:
    """Places in a pass that spread each group evenly: those for group 0, then for group 1, and on.

    With 4 rows in group 0 and 2 in group 1, that is 0 2 3 5 and 1 4.
    """
    counts = np.bincount(groups)
    fractions = np.concatenate([(np.arange(count) + 0.5) / max(1, count) for count in counts])
    places = np.empty(len(groups), np.int64)
    places[np.argsort(fractions, kind="stable")] = np.arange(len(groups))
    return places


def _most_within(places: np.ndarray, size: int, length: int) -> int:
    """The most of these rising places that `length` draws in a row can hit, in passes of `size`."""
    passes, rest = divmod(length, size)
    ends = np.searchsorted(np.concatenate([places, places + size]), places + rest)
    return passes * len(places) + int((ends - np.arange(len(places))).max(initial=0))


def _shard_numbers(catalog: Catalog) -> np.ndarray:
    """Shards numbered across sources. A loose file is a shard of its own."""
    columns, first = [], 0
    for part in catalog.sources:
        shards = np.arange(part.count) if part.shards is None else part.shards.astype(np.int64)
        columns.append(shards + first)
        first += int(shards.max(initial=0)) + 1
    return np.concatenate(columns)
