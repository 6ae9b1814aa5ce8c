"""What a loader counts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from python_ops.errors import DataError
from python_ops.samples.sample import Sample


@dataclass
class Stats:
    """This rank's current epoch, over the batches handed to the caller."""

    samples: int = 0
    batches: int = 0
    wait_seconds: float = 0.0
    """How long the caller waited for batches."""
    skipped: list[DataError] = field(default_factory=list)
    substituted: int = 0
    """Good samples that stood in for an emptied batch."""
    fallback_batches: int = 0
    """Batches that were finished on the host, because a DALI graph had failed."""
    stage_seconds: dict[str, float] = field(default_factory=Counter)  # type: ignore[arg-type]
    """Time spent in "read", "decode", "map" and "graph", summed over workers."""
    filled: int = 0
    """Frames or audio samples that hold data."""
    padded: int = 0
    """Frames or audio samples that hold padding."""

    @property
    def padding_fraction(self) -> float:
        return self.padded / max(1, self.filled + self.padded)

    def count_batch(self, samples: Sequence[Sample], lengths: Sequence[int | None]) -> None:
        """Add what each sample counted for itself. A length of None takes no part in padding."""
        self.samples += len(samples)
        self.batches += bool(samples)
        for sample in samples:
            for stage, seconds in sample.seconds.items():
                self.stage_seconds[stage] += seconds
            for name, count in sample.counts.items():
                if isinstance(count, list):
                    getattr(self, name).update(count)
                else:
                    setattr(self, name, getattr(self, name) + count)
        known = [length for length in lengths if length is not None]
        self.filled += sum(known)
        self.padded += max(known, default=0) * len(known) - sum(known)

    def add(self, batch: "Stats") -> None:
        for name, value in vars(batch).items():
            if value and isinstance(value, Counter):
                getattr(self, name).update(value)
            elif value:
                setattr(self, name, getattr(self, name) + value)
