"""The sound that goes with a sample's frames."""

import numpy as np

from python_ops.plan.randomness import KeyedRandom
from python_ops.samples.sample import Empty
from python_ops.video.catalog import Entry
from python_ops.video.timing import Span


class Sound:
    rate: int

    def load(
        self, entry: Entry, span: Span, rng: KeyedRandom, empty: Empty
    ) -> tuple[np.ndarray, list[str]]:
        """(S,) float32, and the names of the augmentations that ran."""
        raise NotImplementedError
