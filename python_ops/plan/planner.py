"""An epoch as one list of batches, the same whatever the number of ranks."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from python_ops.plan.buckets import batch_sizes, capacities, longest_first, split_to
from python_ops.plan.catalog import Catalog
from python_ops.plan.order import Order
from python_ops.plan.randomness import key_of, permutations, random_fractions, rank_order

_LEAST_POOL = 1000  # rows that are bucketed together when reads must stay near-sequential
_MOST_STRETCH = 1000


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    batch_size: int | None = 1
    max_batch_duration: float | None = None
    train: bool = True
    shuffle: bool = True
    even_steps: bool = True
    drop_last: bool = False
    seed: int = 0
    samples_per_epoch: int | None = None
    shuffle_n: int | None = None
    replicate: bool = False
    group_sizes: tuple[int, ...] = ()
    """A batch size for each of the catalog's groups, in place of `batch_size`."""


class Batches(NamedTuple):
    """Batch i is `draws[starts[i]:][:sizes[i]]`."""

    draws: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray


class Planner:
    def __init__(self, catalog: Catalog, options: PlanOptions) -> None:
        self.options, self.rows = options, len(catalog)
        shuffling = options.shuffle, options.shuffle_n, options.samples_per_epoch
        self.order = Order(catalog, *shuffling, spread_groups=bool(options.group_sizes))
        self._most = min(options.batch_size or self.order.length, 2**30)
        groups = catalog.column("groups")
        self._groups = groups if groups is not None and groups.min() != groups.max() else None
        if options.group_sizes and groups is not None and self._groups is None:
            self._most = options.group_sizes[groups[0]]
        self._durations = np.empty(0)
        if options.max_batch_duration:
            self._durations = _known(catalog.column("durations"))

    @property
    def has_fixed_sizes(self) -> bool:
        """Whether every epoch has batches of the same sizes in the same order."""
        is_plain = not self.options.max_batch_duration and self._groups is None
        return is_plain or not (self.options.train or self.options.shuffle)

    @cached_property
    def count(self) -> int:
        """Batches in every epoch, over all ranks."""
        options, order = self.options, self.order
        is_ordered = order.local or not options.shuffle
        if self.has_fixed_sizes or not (options.max_batch_duration and order.mixed and is_ordered):
            return self.usual_count
        # Rows may lie sorted by length, and the first epochs then say nothing of the later ones.
        costs = 1 / capacities(self._durations, options.max_batch_duration, self._most)
        most = self._needed(order.heaviest(key_of(options.seed, 0), costs))
        if most <= self.usual_count:
            return self.usual_count
        return min(order.length, most + 1 + most // 50)

    @cached_property
    def usual_count(self) -> int:
        """Enough batches for epochs like the first ones. Those are split further to `count`."""
        length, size = self.order.length, self._most
        if self.options.max_batch_duration:
            if not (self.order.mixed or self.order.local):
                return self._needed(np.arange(self.rows))
            return self._count_with_margin()
        if self.options.group_sizes and self._groups is not None:
            return self._count_by_group(np.array(self.options.group_sizes))
        totals = [length] if self._groups is None else np.bincount(self._groups).tolist()
        spare = 0
        if self.order.mixed:  # Each further group may leave one more short batch.
            totals, spare = [length], len(totals) - 1
        if self.options.drop_last:
            return max(0, sum(total // size for total in totals) - spare)
        return min(length, sum(-(-total // size) for total in totals) + spare)

    def batches(self, epoch: int, replica: int = 0) -> Batches:
        """The epoch's batches. `replica` is the rank when every rank reads all the data."""
        batches = self._usual_batches(epoch, replica)
        if len(batches.sizes) >= self.count:
            return batches
        sizes = split_to(batches.sizes, self.count)
        begins, ends = np.cumsum(sizes) - sizes, np.cumsum(batches.sizes)
        whole = np.searchsorted(ends, begins, "right")  # the batch that each is a piece of
        starts = begins + (batches.starts - ends + batches.sizes)[whole]
        return Batches(batches.draws, starts, sizes)

    def position_after(self, usual_batches: int, epoch: int) -> int:
        """The position that follows so many of the batches as they are before that last split."""
        if self.count == self.usual_count:
            return usual_batches
        samples = self._usual_batches(epoch, 0).sizes[:usual_batches].sum()
        return int(np.searchsorted(np.cumsum(self.batches(epoch).sizes), samples, "right"))

    def _usual_batches(self, epoch: int, replica: int) -> Batches:
        key = key_of(self.options.seed, replica)
        if not (self.options.train or self.options.shuffle):
            epoch = 0
        draws = self.order.draws(key, epoch)
        if not self.options.max_batch_duration:
            return self._by_count(draws)
        return self._by_duration(draws, key_of(key, "buckets", epoch))

    def _count_by_group(self, sizes: np.ndarray) -> int:
        least, most = self.order.group_counts(len(sizes))
        if self.options.drop_last:
            return int((least // sizes).sum())
        return min(self.order.length, int((-(-most // sizes)).sum()))

    def _size_limits(self, draws: np.ndarray) -> np.ndarray:
        """For each draw, the size of a full batch that holds it."""
        if self.options.group_sizes and self._groups is not None:
            return np.array(self.options.group_sizes)[self._groups[draws % self.rows]]
        return np.full(len(draws), self._most)

    def _by_count(self, draws: np.ndarray) -> Batches:
        groups = self._split_groups(draws, np.arange(len(draws)))
        limits = self._size_limits(draws[[group[0] for group in groups]]).tolist()
        firsts = (np.arange(0, len(g), limit) for g, limit in zip(groups, limits, strict=True))
        sizes = np.concatenate(
            [np.diff(f, append=len(g)) for f, g in zip(firsts, groups, strict=True)]
        )
        places = np.concatenate(groups)
        if not self.options.drop_last:
            sizes = split_to(sizes, self.count)
        starts = np.cumsum(sizes) - sizes
        is_short = sizes < self._size_limits(draws[places[starts]])
        order = np.lexsort((places[starts], is_short))[: self.count]  # short batches last
        return Batches(draws[places], starts[order], sizes[order])

    def _by_duration(self, draws: np.ndarray, key: int) -> Batches:
        if not (self.order.mixed or self.order.local):
            draws = np.arange(self.rows)
        shuffle, pools = self.options.shuffle, self._pools_within_count(draws)
        sorted_draws = []
        for places, _ in pools:
            noise = random_fractions(key, places) if shuffle else None
            members = draws[places]
            sorted_draws.append(members[longest_first(self._durations[members % self.rows], noise)])
        sizes = split_to(np.concatenate([sizes for _, sizes in pools]), self.usual_count)
        starts = np.cumsum(sizes) - sizes
        if shuffle:
            order = permutations(key_of(key, "order"), len(sizes))[0]
            order = order[np.argsort(starts[order] // self._pool_size, kind="stable")]
            starts, sizes = starts[order], sizes[order]
        return Batches(np.concatenate(sorted_draws), starts, sizes)

    @property
    def _pool_size(self) -> int:
        if self.order.local:
            return min(max(self.options.shuffle_n or 0, _LEAST_POOL), self.order.length)
        return self.order.length

    def _pools_within_count(self, draws: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Trainers stop at `len`, so an epoch that beats all odds gets a larger budget instead."""
        stretch, pools = 1.0, self._pools(draws)
        while sum(len(sizes) for _, sizes in pools) > self.count and stretch < _MOST_STRETCH:
            stretch *= 1.02
            pools = self._pools(draws, stretch)
        if stretch > 1:
            warnings.warn(
                "an epoch has drawn unusually long rows. To fit them into len(loader) steps, its "
                f"batches exceed max_batch_duration by up to {stretch - 1:.0%}",
                stacklevel=1,
            )
        return pools

    def _needed(self, draws: np.ndarray) -> int:
        return sum(len(sizes) for _, sizes in self._pools(draws))

    def _pools(self, draws: np.ndarray, scale: float = 1) -> list[tuple[np.ndarray, np.ndarray]]:
        """The places in `draws` that are bucketed together, each with its batch sizes."""
        budget, pools = scale * (self.options.max_batch_duration or math.inf), []
        for start in range(0, len(draws), self._pool_size):
            stretch = np.arange(start, min(start + self._pool_size, len(draws)))
            for places in self._split_groups(draws, stretch):
                durations = self._durations[draws[places] % self.rows]
                sizes = batch_sizes(durations, budget, self._most, self.options.shuffle)
                pools.append((places, sizes))
        return pools

    def _split_groups(self, draws: np.ndarray, places: np.ndarray) -> list[np.ndarray]:
        if self._groups is None:
            return [places]
        groups = self._groups[draws[places] % self.rows]
        order = rank_order(groups)
        return np.split(places[order], np.flatnonzero(np.diff(groups[order])) + 1)

    def _count_with_margin(self) -> int:
        """More batches than an epoch will need, where that depends on which rows it draws."""
        length, key = self.order.length, key_of(self.options.seed, 0)
        trials = max(2, min(48, 2_000_000 // max(length, self.rows)))
        if not (self.options.train or self.options.shuffle):
            trials = 1
        counts = [self._needed(self.order.draws(key, epoch)) for epoch in range(trials)]
        if trials == 1:
            return counts[0]
        # Few trials underestimate the spread, so it is not taken below that of a tight mix.
        spread = max(float(np.std(counts, ddof=1)), 0.5 * math.sqrt(max(counts)) / trials)
        return min(length, max(counts) + 1 + math.ceil(4 * spread))


def _known(durations: np.ndarray | None) -> np.ndarray:
    """Durations with the shortest standing in for those of broken rows."""
    assert durations is not None
    known = durations > 0
    if known.all():
        return durations
    return np.where(known, durations, durations[known].min() if known.any() else 1.0)
