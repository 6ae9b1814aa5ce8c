"""Which returns are valid, and their scale. The DALI graph does the same with these constants."""

import numpy as np

SWEEP = (128, 1024)
NEAREST_M, FARTHEST_M = 2.5, 100.0
SCALE = np.float32(2 / (FARTHEST_M - NEAREST_M))
NEAREST_BITS, FARTHEST_BITS = np.array([NEAREST_M, FARTHEST_M], np.float32).view(np.int32)
"""Read as int32, positive floats keep their order; NaN and infinity lie above them all, or below 0.
So integer comparisons give validity, and no NaN reaches a multiplication."""


def as_float32(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(array, np.float32, order="C")


def normalize(ranges: np.ndarray, mask: np.ndarray, validity: np.ndarray) -> None:
    """In place, valid ranges to [-1, 1] and all others to -1; `validity` gets 1.0 or 0.0."""
    bits, clipped = ranges.view(np.int32), validity.view(np.int32)
    bits.clip(NEAREST_BITS, FARTHEST_BITS, out=clipped)
    valid = clipped == bits
    valid &= mask  # A stored bool may be any byte; the result is 0 or 1.
    np.subtract(validity, np.float32(NEAREST_M), out=ranges)
    validity[:] = valid.view(np.uint8)
    ranges *= SCALE
    ranges *= validity
    ranges -= np.float32(1)
