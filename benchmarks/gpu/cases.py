"""What is measured, and for how long."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

Batch = dict[str, torch.Tensor]

BATCHES = 2
"""A case's files fill this many batches. All of them are checked, and then they repeat."""
UNITS = {"video": "frames", "duplex": "audio seconds", "lidar": "sweeps"}


@dataclass(frozen=True)
class Case:
    name: str
    kind: Literal["video", "duplex", "lidar"]
    batch_size: int
    frames: int = 0
    """Frames or sweeps in each clip. Every contender loads whole clips."""
    size: tuple[int, int] = (0, 0)
    """The (height, width) of a video file."""
    resize: tuple[int, int] | None = None
    bt709: bool = False
    """Whether the files are tagged so, as real HD is. Else they have no colour tags."""

    @property
    def files(self) -> int:
        return BATCHES * self.batch_size

    def shortened(self) -> "Case":
        """For a quick run. Large frames come one clip to a batch."""
        batch_size = 1 if self.resize else min(self.batch_size, 2)
        return replace(self, batch_size=batch_size, frames=min(self.frames, 2))


CASES = {
    case.name: case
    for case in [
        Case("96x96", "video", 8, 50, (96, 96)),
        Case("224x224", "video", 8, 50, (224, 224)),
        Case("720p", "video", 4, 32, (720, 1280), resize=(224, 224), bt709=True),
        Case("1080p", "video", 2, 100, (1080, 1920), resize=(224, 224), bt709=True),
        Case("duplex", "duplex", 16),
        Case("lidar", "lidar", 1, 21),
    ]
}


@dataclass(frozen=True)
class Settings:
    device: str
    """Either "cuda" or "cpu"."""
    workers: int
    seconds: float
    """The shortest time over which a loader's rate is taken."""


@dataclass(frozen=True)
class Setup:
    """What every contender of a case is given."""

    case: Case
    folder: Path
    settings: Settings

    @property
    def cuda(self) -> bool:
        return self.settings.device == "cuda"

    @property
    def tokenizer(self) -> Path:
        return self.folder / "tokenizer.model"

    def paths(self, suffix: str) -> list[Path]:
        return [self.folder / f"clip{number}{suffix}" for number in range(self.case.files)]


@dataclass(frozen=True)
class Feed:
    """A contender that is ready to load."""

    batches: Iterator[Batch]
    """Endless, on the device, and in the order of the files."""
    burst: int = 1
    """How many batches are made side by side, and so tend to arrive together."""
    details: Callable[[], dict[str, Any]] = dict
    """What else belongs in the contender's rows."""
