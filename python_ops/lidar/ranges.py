"""Which returns are valid, and their scale. The DALI graph does the same with these constants."""

import numpy as np

SWEEP = (128, 1024)
NEAREST_M, FARTHEST_M = 2.5, 100.0
SCALE = np.float32(2 / (FARTHEST_M - NEAREST_M))
NEAREST_BITS, FARTHEST_BITS = np.array([NEAREST_M, FARTHEST_M], np.float32).view(np.int32)
"""Read as int32, positive floats keep their order; NaN and infinity lie above them all, or below 0.
So integer comparisons give validity, and no NaN reaches a multiplication."""
_SPAN_BITS = np.float32(FARTHEST_M - NEAREST_M).view(np.uint32)


def as_float32(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(array, np.float32, order="C")


def normalize(ranges: np.ndarray, mask: np.ndarray, out: np.ndarray) -> np.ndarray:
    """`out` gets valid ranges in [-1, 1], and -1 for all others. Returns 1 where they are valid."""
    with np.errstate(invalid="ignore"):
        bits = np.subtract(ranges, np.float32(NEAREST_M), out=out).view(np.uint32)
    valid = bits <= _SPAN_BITS  # As unsigned integers, negative floats and NaN lie above it too.
    valid &= mask  # A stored bool may be any byte; the result is 0 or 1.
    ones = valid.view(np.uint8)
    bits *= ones
    out *= SCALE
    out -= np.float32(1)
    return ones
