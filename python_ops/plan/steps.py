"""One rank's share of an epoch.

Step s of rank r is batch `position + s * world_size + r` of the epoch's list, so a position in
that list means the same at every world size. Where the batches do not come out even, the last steps
hold fewer of them than there are ranks, and split them.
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


def step_count(planner: Planner, rank: int, world_size: int) -> int:
    """A rank's steps in every whole epoch."""
    options = planner.options
    whole, left = divmod(planner.count, 1 if options.replicate else world_size)
    if options.drop_last or not left:
        return whole
    if options.even_steps or rank < left:
        return whole + 1
    if options.train or not planner.has_fixed_sizes:
        return whole
    return len(Steps(planner, 0, 0, rank, world_size))


def last_steps(sizes: np.ndarray, world_size: int) -> list[int]:
    """The first batch of each of the last steps, such that every step has a sample for each rank.

    A step takes whole batches, so that a position stays a count of them. Each takes as few as it
    can, from the last step back, until the rest come out even. Empty if they never do.
    """
    missing, stop, starts = -len(sizes) % world_size, len(sizes), list[int]()
    before = np.concatenate([[0], np.cumsum(sizes)])
    if before[-1] < len(sizes) + missing:
        return []
    while missing and before[stop] >= world_size:
        latest = int(np.searchsorted(before, before[stop] - world_size, "right")) - 1
        start = min(latest, stop - world_size + missing)
        starts.append(start)
        missing, stop = missing - (world_size - stop + start), start
    return [] if missing else starts[::-1]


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
        whole, left = divmod(self.total - self._first, world_size)
        self._most = whole + (left > 0 and not self._options.drop_last)
        """The steps of rank 0."""
        self._split = self._last_steps(planner) if self._most > whole else []
        """Of the last steps, which split their batches: where each begins, from `position`."""
        self._count = self._most if self._split or rank < left else whole
        last = self._batches.sizes[self.position(self._most - 1) :] if self._split else None
        self.has_repeats = last is not None and int(last.sum()) < world_size
        """Whether the last step has too few samples to go round."""

    def __len__(self) -> int:
        return self._count

    def position(self, step: int) -> int:
        """How many of the epoch's batches all ranks have had before this step."""
        if self._most - len(self._split) <= step < self._most:
            return self._first + self._split[step - self._most]
        return min(self.total, self._first + step * self._world)

    def finishes(self, step: int) -> bool:
        """Whether no rank has a batch after this step."""
        return step + 1 >= self._most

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

    def _last_steps(self, planner: Planner) -> list[int]:
        options, sizes = self._options, self._batches.sizes[self._first :]
        # Training splits only its very last step, which saved states rely on.
        may_reach_back = not options.train and (options.even_steps or planner.has_fixed_sizes)
        if may_reach_back and (starts := last_steps(sizes, self._world)):
            return starts
        return [len(sizes) - len(sizes) % self._world] if options.even_steps else []

    def _draw(self, draw: int, key: int) -> Draw:
        lap, row = divmod(draw, self._rows)
        lap_key = _epoch_key(self._options, lap, self._replica) if self._mixed else self._key
        return Draw(row, KeyedRandom(key), lap_key)

    def _share(self, step: int) -> tuple[np.ndarray, int]:
        start = self.position(step)
        if step >= self._most - len(self._split):
            return self._resplit(start, self.position(step + 1))
        return self._batch(start + self._rank), 0

    def _batch(self, index: int) -> np.ndarray:
        return self._batches.draws[self._batches.starts[index] :][: self._batches.sizes[index]]

    def _resplit(self, start: int, stop: int) -> tuple[np.ndarray, int]:
        """This rank's piece of some batches, and how often that piece was given out before.

        Batches are only ever split, never joined, so the pieces keep every limit.
        """
        sizes = self._batches.sizes[start:stop]
        pieces = np.ones(len(sizes), np.int64)
        for _ in range(min(self._world, int(sizes.sum())) - len(sizes)):
            pieces[np.argmax(sizes / pieces)] += 1
        ends = np.cumsum(pieces)
        repeat, piece = divmod(self._rank, int(ends[-1]))
        batch = int(np.searchsorted(ends, piece, "right"))
        parts = np.array_split(self._batch(start + batch), pieces[batch])
        return parts[piece - ends[batch]], repeat
