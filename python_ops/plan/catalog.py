"""What the plan knows of the data: a few NumPy columns for each source."""

import bisect
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

_BY_SHARDS = " in indexed shards"


@dataclass(kw_only=True)
class SourceRows:
    """One source's rows, after filtering. Each loader subclasses it with a way to read them."""

    count: int
    digest: str
    """Changes with the rows, but not with where they are stored."""
    durations: np.ndarray | None = None
    groups: np.ndarray | None = None
    """Rows of different groups never share a batch."""
    shards: np.ndarray | None = None
    kept: np.ndarray | None = None
    """Where each row is in the source's index, if some were left out."""

    @property
    def is_outlined(self) -> bool:
        """Whether it is known from a stored index, so that its `digest` goes by its shards."""
        return False

    def digest_by(self, shards: bool) -> str:
        """The `digest` as it is with a stored index, or without. The latter may take long."""
        return self.digest

    def position(self, index: int) -> int:
        """Where a row is in the source's index."""
        return index if self.kept is None else int(self.kept[index])

    def keep(self, chosen: np.ndarray) -> None:
        """Leave out all rows but those with these numbers, which rise."""
        if len(chosen) < self.count:
            self.count, self.kept = len(chosen), chosen if self.kept is None else self.kept[chosen]
            for name in "durations", "shards", "groups":
                if (column := getattr(self, name)) is not None:
                    setattr(self, name, column[chosen])


P = TypeVar("P", bound=SourceRows)


class Catalog(Generic[P]):
    """The sources' rows, numbered end to end."""

    def __init__(self, sources: Sequence[P], weights: Sequence[float] | None = None) -> None:
        self.sources = list(sources)
        self.weights = None if weights is None else list(weights)
        self.starts = [0, *itertools.accumulate(part.count for part in sources)]

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, row: int) -> tuple[P, int]:
        """The source of a row, and the row's number within it."""
        source = bisect.bisect_right(self.starts, row) - 1
        return self.sources[source], row - self.starts[source]

    def digest(self) -> str:
        return self._digest(any(part.is_outlined for part in self.sources))

    def has_digest(self, saved: str) -> bool:
        """Whether `saved` is its `digest`, or would be with or without a stored index."""
        by_shards = _BY_SHARDS in saved
        return saved.startswith(f"{len(self)} rows") and saved == self._digest(by_shards)

    def _digest(self, by_shards: bool) -> str:
        joined = " ".join(part.digest_by(by_shards) for part in self.sources)
        digest = hashlib.sha256(joined.encode()).hexdigest()[:24]
        return f"{len(self)} rows{_BY_SHARDS * by_shards}, digest {digest}"

    def column(self, name: str) -> np.ndarray | None:
        """A column over all sources, zero where a source lacks it; None if all do."""
        columns = [getattr(part, name) for part in self.sources]
        if len(columns) == 1 or all(column is None for column in columns):
            return columns[0]
        return np.concatenate(
            [
                np.zeros(part.count, np.int8) if column is None else column
                for part, column in zip(self.sources, columns, strict=True)
            ]
        )


def within(durations: np.ndarray, bounds: tuple[float | None, float | None]) -> np.ndarray:
    """Which rows pass `min_duration` and `max_duration`.

    A broken row has no duration (NaN) and passes, so that its error is not filtered out unseen.
    """
    shortest, longest = bounds
    return ~((durations < (shortest or 0)) | (durations > (np.inf if longest is None else longest)))
