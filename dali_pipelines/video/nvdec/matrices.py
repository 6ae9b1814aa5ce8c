"""The matrix that turns what DALI decodes into the right RGB, or gray."""

from functools import cache

import numpy as np

_BT601 = 0.299, 0.114
_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}
"""Of red and of blue in luma, by the matrix's number in ITU-T H.273. All others are BT.601."""
_BLACK = np.array([16, 128, 128])


@cache
def colour_matrix(number: int, from_ycbcr: bool, gray: bool) -> tuple[np.ndarray, np.ndarray]:
    """M and T, for M @ pixel + T. A pixel that is not YCbCr has been made RGB as if by BT.601."""
    matrix = _to_rgb(*_WEIGHTS.get(number, _BT601))
    if not from_ycbcr:
        matrix = (matrix @ np.linalg.inv(_to_rgb(*_BT601))).round(7)
    if gray:
        matrix = _luma(*_BT601)[None] @ matrix
    return matrix.astype(np.float32), (-matrix @ _BLACK * from_ycbcr).astype(np.float32)


def _luma(red: float, blue: float) -> np.ndarray:
    return np.array([red, 1 - red - blue, blue])


def _to_rgb(red: float, blue: float) -> np.ndarray:
    """From video's YCbCr, less black. Luma spans 219 levels, and the two differences 224."""
    luma, (only_red, _, only_blue) = _luma(red, blue), np.eye(3)
    rows = 219 * luma, 112 * (only_blue - luma) / (1 - blue), 112 * (only_red - luma) / (1 - red)
    return np.linalg.inv(np.array(rows) / 255)
