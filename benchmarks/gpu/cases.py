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

    @property
    def files(self) -> int:
        return BATCHES * self.batch_size

    def shortened(self) -> "Case":
        return replace(self, batch_size=min(self.batch_size, 2), frames=min(self.frames, 3))


CASES = {
    case.name: case
    for case in [
        Case("96x96", "video", 8, 50, (96, 96)),
        Case("224x224", "video", 8, 50, (224, 224)),
        Case("720p", "video", 4, 32, (720, 1280), resize=(224, 224)),
        Case("1080p", "video", 4, 32, (1080, 1920), resize=(224, 224)),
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
