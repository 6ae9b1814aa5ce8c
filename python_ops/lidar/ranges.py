"""Which returns are valid, and their scale. The DALI graph does the same with these numbers."""

import numpy as np

SWEEP = (128, 1024)
NEAREST_M, FARTHEST_M = 2.5, 100.0
PANDAR_BOUNDS = np.array([NEAREST_M, FARTHEST_M], np.float32)
_AT_ONCE = 2 * SWEEP[0] * SWEEP[1]  # So many ranges stay in the CPU's cache through every step.


def as_float32(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(array, np.float32, order="C")


def are_bounds(bounds: np.ndarray) -> bool:
    return bounds.shape == (2,) and bool(0 <= bounds[0] < bounds[1] < np.inf)


def scale_of(bounds: np.ndarray) -> np.float32:
    return np.float32(2 / (float(bounds[1]) - float(bounds[0])))


def normalize(
    ranges: np.ndarray, mask: np.ndarray, bounds: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """`out` gets valid ranges in [-1, 1], and -1 for all others. Returns 1 where they are valid."""
    valid, step = np.empty(ranges.shape, bool), max(1, _AT_ONCE // ranges[0].size)
    for start in range(0, len(ranges), step):
        sweeps = slice(start, start + step)
        _normalize(ranges[sweeps], mask[sweeps], bounds, out[sweeps], valid[sweeps])
    return valid.view(np.uint8)


def _normalize(
    ranges: np.ndarray, mask: np.ndarray, bounds: np.ndarray, out: np.ndarray, valid: np.ndarray
) -> None:
    nearest, farthest = bounds
    with np.errstate(invalid="ignore"):
        bits = np.subtract(ranges, nearest, out=out).view(np.uint32)
    # As unsigned integers, floats from 0 up keep their order, and negative ones and NaN lie above.
    np.less_equal(bits, (farthest - nearest).view(np.uint32), out=valid)
    if np.nextafter(farthest, np.float32(np.inf)) - nearest == farthest - nearest:
        valid &= ranges <= farthest  # The subtraction has rounded that difference away.
    valid &= mask  # A stored bool may be any byte; the result is 0 or 1.
    bits *= valid.view(np.uint8)
    out *= scale_of(bounds)
    out -= np.float32(1)
