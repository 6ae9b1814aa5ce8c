"""Which of a row's frames `fps` and `num_frames` pick."""

import math

import msgspec
import numpy as np

from python_ops.media.video.timing import REACH
from python_ops.plan.randomness import KeyedRandom, key_of, random_fractions


class Sampling(msgspec.Struct, frozen=True):
    """At least one of the two is given."""

    fps: float | None
    num_frames: int | None

    @property
    def window(self) -> float | None:
        """The most seconds that the frames span, if that is not the whole row."""
        return self.num_frames / self.fps if self.fps and self.num_frames else None

    def instants(self, offset: float, seconds: float, rng: KeyedRandom | None) -> np.ndarray:
        """The times to sample in a row that lasts `seconds`. Without `rng`, nothing is random."""
        if not self.fps:
            parts = np.arange(self.num_frames or 1)
            within = random_fractions(key_of(rng.key, "frames"), parts) if rng else 0.5
            return offset + (parts + within) * (seconds / len(parts))
        count = max(1, math.ceil((seconds - REACH) * self.fps))
        spare = max(0.0, seconds - (self.window or math.inf))
        start = offset + spare * (rng.uniform("window") if rng else 0.5)
        return start + np.arange(min(count, self.num_frames or count)) / self.fps
