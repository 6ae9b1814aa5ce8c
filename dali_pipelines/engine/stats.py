"""What a loader counts."""

from collections import Counter
from dataclasses import dataclass, field

from python_ops.errors import DataError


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
    stage_seconds: dict[str, float] = field(default_factory=Counter)  # type: ignore[arg-type]
    """Time spent in "read", "decode" and "graph", summed over workers."""
    filled: int = 0
    """Frames or audio samples that hold data."""
    padded: int = 0
    """Frames or audio samples that hold padding."""

    @property
    def padding_fraction(self) -> float:
        return self.padded / max(1, self.filled + self.padded)

    def count_time(self, stage: str, seconds: float) -> None:
        self.stage_seconds[stage] += seconds

    def count_padding(self, lengths: list[int]) -> None:
        self.filled += sum(lengths)
        self.padded += max(lengths, default=0) * len(lengths) - sum(lengths)

    def add(self, batch: "Stats") -> None:
        for name, value in vars(batch).items():
            total = getattr(self, name)
            total += value
            setattr(self, name, total)
