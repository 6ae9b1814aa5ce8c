"""SpecAugment: bands and stretches of a sample's features that are set to 0."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from python_ops import arguments
from python_ops.plan.randomness import KeyedRandom, key_of, random_fractions

_MOST_MASKS = 1000


@dataclass(frozen=True)
class SpecAugment:
    """With NeMo's names, and the values of its Conformer recipes."""

    freq_masks: int = 2
    freq_width: int = 27
    time_masks: int = 10
    time_width: int | float = 0.05
    """An integer counts frames. A float is a share of the sample's."""

    @classmethod
    def of(cls, given: Any) -> "SpecAugment | None":
        """From the option `spec_augment`, which may be NeMo's block of that name."""
        if given is None or isinstance(given, bool | np.bool_):
            return cls() if given else None
        names = [field.name for field in fields(cls)]
        if not isinstance(given, Mapping) or not given.keys() <= {*names, "_target_"}:
            arguments.refuse("spec_augment", given, f"True, or a mapping with some of {names}")
        values: dict[str, Any] = {}
        for name in given.keys() & names:
            if name == "time_width" and not isinstance(given[name], numbers.Integral):
                values[name] = arguments.number(name, given[name], 0, 1)
            else:
                most = _MOST_MASKS if name.endswith("masks") else 2**31
                values[name] = arguments.integer(name, given[name], 0, most)
        return cls(**values)

    def draw(
        self, rng: KeyedRandom, mels: int, held: int, frames: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Factors of 0 or 1: (mels, 1) and (1, frames). Only the first `held` frames have audio."""
        widest = self.time_width if isinstance(self.time_width, int) else self.time_width * held
        bands = _kept(key_of(rng.key, "freq masks"), self.freq_masks, self.freq_width, mels, mels)
        times = _kept(key_of(rng.key, "time masks"), self.time_masks, int(widest), held, frames)
        return bands[:, None], times[None]


def _kept(key: int, count: int, widest: int, within: int, size: int) -> np.ndarray:
    kept = np.ones(size, np.float32)
    for width_share, start_share in (
        random_fractions(key, np.arange(2 * count)).reshape(-1, 2).tolist()
    ):
        width = int(width_share * (min(widest, within) + 1))
        start = int(start_share * (within - width + 1))
        kept[start : start + width] = 0
    return kept
