"""Random values as hashes of what they are for.

NumPy's generators may change between its releases. These may not: a saved state has to continue
with the same batches in every later release.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")


def key_of(*parts: int | str) -> int:
    """64 bits that depend on every part and on their order."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def random_bits(key: int, counters: np.ndarray) -> np.ndarray:
    """One uint64 for each counter: the SplitMix64 sequence that starts at `key`."""
    bits = counters.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(key)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def random_fractions(key: int, counters: np.ndarray) -> np.ndarray:
    """One float64 in [0, 1) for each counter."""
    return (random_bits(key, counters) >> np.uint64(11)) * 2.0**-53


def rank_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of 32-bit keys along the last axis, several times faster than NumPy's."""
    packed = keys.astype(np.uint64)
    packed <<= np.uint64(32)
    packed |= np.arange(keys.shape[-1], dtype=np.uint64)
    packed.sort()
    packed &= np.uint64(0xFFFFFFFF)
    return packed.view(np.int64)


def permutations(key: int, length: int, first: int = 0, count: int = 1) -> np.ndarray:
    """Rows `first` to `first + count` of an endless table of permutations of range(length)."""
    counters = np.arange(first * length, (first + count) * length).reshape(count, length)
    return rank_order(random_bits(key, counters) >> np.uint64(32))


class KeyedRandom(NamedTuple):
    """One draw's random values. Asking twice for the same purpose gives the same value."""

    key: int

    def uniform(self, purpose: str, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * (key_of(self.key, purpose) >> 11) * 2.0**-53

    def coin(self, purpose: str, probability: float) -> bool:
        return self.uniform(purpose) < probability

    def up_to(self, purpose: str, most: int) -> int:
        """An integer from 0 to `most`, inclusive."""
        return key_of(self.key, purpose) % (most + 1)

    def pick(self, purpose: str, choices: Sequence[T]) -> T:
        return choices[self.up_to(purpose, len(choices) - 1)]
