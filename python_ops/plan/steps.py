"""One rank's share of an epoch.

Step s of rank r is batch `position + s * world_size + r` of the epoch's list, so a position in
that list means the same at every world size.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from python_ops.plan.planner import Planner, PlanOptions
from python_ops.plan.randomness import KeyedRandom, key_of, permutations

_MOST_SUBSTITUTES = 1000


class Draw(NamedTuple):
    """One use of a row."""

    row: int
    rng: KeyedRandom
    lap: int = 0
    """A key that all rows share in one pass over their source. Passes of a mix span epochs."""


def step_count(batches: int, rank: int, world_size: int, options: PlanOptions) -> int:
    if options.replicate:
        return batches
    whole, left = divmod(batches, world_size)
    if options.drop_last:
        return whole
    return whole + (left > 0 if options.even_steps else rank < left)


def first_draw(options: PlanOptions, row: int, rank: int) -> Draw:
    """A row as epoch 0 first draws it."""
    key = _epoch_key(options, 0, rank if options.replicate else 0)
    return Draw(row, KeyedRandom(key_of(key, row, 0)), key)


def _epoch_key(options: PlanOptions, epoch: int, replica: int) -> int:
    return key_of(options.seed, epoch if options.train else 0, replica)


class Steps:
    """What is left of an epoch for one rank, from `position` on."""

    def __init__(
        self, planner: Planner, epoch: int, position: int, rank: int, world_size: int
    ) -> None:
        self.epoch, self._options, self._rows = epoch, planner.options, planner.rows
        replica = 0
        if self._options.replicate:
            replica, rank, world_size = rank, 0, 1
        self._batches = planner.batches(epoch, replica)
        self.total = len(self._batches.sizes)
        self._first, self._rank, self._world = min(position, self.total), rank, world_size
        self._key = _epoch_key(self._options, epoch, replica)
        self._replica, self._mixed = replica, planner.order.mixed

    def __len__(self) -> int:
        return step_count(self.total - self._first, self._rank, self._world, self._options)

    def position(self, step: int) -> int:
        """How many of the epoch's batches all ranks have had before this step."""
        return min(self.total, self._first + step * self._world)

    def finishes(self, step: int) -> bool:
        """Whether no rank has a batch after this step."""
        return step + 1 >= step_count(self.total - self._first, 0, self._world, self._options)

    def draws(self, step: int) -> list[Draw]:
        draws, repeat = self._share(step)
        return [self._draw(draw, key_of(self._key, draw, repeat)) for draw in draws.tolist()]

    def repeats(self, step: int) -> bool:
        """Whether a lower rank has the same rows in this step."""
        return self._share(step)[1] > 0

    def substitutes(self, step: int) -> Iterator[Draw]:
        """Rows to try, in turn, for a step whose own samples are all bad."""
        key = key_of(self._key, "substitute", self.position(step) + self._rank)
        draws = self._batches.draws
        if len(draws) <= _MOST_SUBSTITUTES:
            places = iter(permutations(key, len(draws))[0].tolist())
        else:
            places = (key_of(key, attempt) % len(draws) for attempt in itertools.count())
        for place in itertools.islice(places, _MOST_SUBSTITUTES):
            yield self._draw(int(draws[place]), key_of(key, "dice", place))

    def _draw(self, draw: int, key: int) -> Draw:
        lap, row = divmod(draw, self._rows)
        lap_key = _epoch_key(self._options, lap, self._replica) if self._mixed else self._key
        return Draw(row, KeyedRandom(key), lap_key)

    def _share(self, step: int) -> tuple[np.ndarray, int]:
        start = self.position(step)
        if self._options.even_steps and self.total - start < self._world:
            return self._resplit(start)
        return self._batch(start + self._rank), 0

    def _batch(self, index: int) -> np.ndarray:
        return self._batches.draws[self._batches.starts[index] :][: self._batches.sizes[index]]

    def _resplit(self, start: int) -> tuple[np.ndarray, int]:
        """This rank's piece of the last batches, and how often that piece was given out before.

        Batches are only ever split, never joined, so the pieces keep every limit.
        """
        sizes = self._batches.sizes[start:]
        pieces = np.ones(len(sizes), np.int64)
        for _ in range(min(self._world, int(sizes.sum())) - len(sizes)):
            pieces[np.argmax(sizes / pieces)] += 1
        ends = np.cumsum(pieces)
        repeat, piece = divmod(self._rank, int(ends[-1]))
        batch = int(np.searchsorted(ends, piece, "right"))
        parts = np.array_split(self._batch(start + batch), pieces[batch])
        return parts[piece - ends[batch]], repeat
