"""Whether frames from DALI are those that PyAV gives.

The two round, interpolate colour and scale differently, by more than one frame of a talking face
differs from the next. So no bound on the difference can tell a shift. Instead, a frame must be no
nearer to its neighbours than to itself.
"""

from typing import NamedTuple

import numpy as np

from dali_pipelines.video.nvdec.matrices import colour_matrix

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_MOST_OFFSET = 8.0  # of 255, in a channel's mean. The wrong matrix moves a strong red by 17.
_MOST_DEVIATION = 6.0  # of 255, in luma on average
_MOST_CLIPPED_LUMA = 22.0  # that of pure green
_LEAST_MOTION = 0.25  # mean square; a neighbour that is nearer differs only as rounding does
_CLEARLY = 0.9  # In a slow fade, a difference in rounding can bring a neighbour a little nearer.


class Verdict(NamedTuple):
    fault: str | None
    saw_motion: bool
    """Without enough, a shift would not have shown."""


def compare(
    ours: np.ndarray, right: np.ndarray, before: np.ndarray, after: np.ndarray, corrected: int = 2
) -> Verdict:
    """All are (T, H, W, C) uint8. `before` and `after` have the frames next to the `right` ones.

    `corrected` is the number of the colour matrix that ours were given after DALI had made RGB.
    """
    saw_motion = False
    for frame, wanted, *neighbours in zip(ours, right, before, after, strict=True):
        luma, own = _centred_luma(frame), _centred_luma(wanted)
        error = np.square(luma - own).mean()
        for side, other in zip(("before", "after"), map(_centred_luma, neighbours), strict=True):
            if (motion := np.square(other - own).mean()) >= _LEAST_MOTION:
                if np.square(luma - other).mean() < _CLEARLY * error:
                    return Verdict(f"a frame is more like the one {side} it", True)
                saw_motion = saw_motion or bool(motion > 2 * (1 - _CLEARLY) * error)
        known = _clipping(wanted, corrected)
        offset = np.abs(frame.mean((0, 1)) - wanted.mean((0, 1))).max()
        if offset > _MOST_OFFSET + known:
            return Verdict(f"a frame's colours are off by {offset:.0f} of 255", saw_motion)
        if (deviation := np.abs(luma - own).mean()) > _MOST_DEVIATION + known:
            return Verdict(f"a frame's luma is off by {deviation:.0f} of 255", saw_motion)
    return Verdict(None, saw_motion)


def _clipping(frame: np.ndarray, corrected: int) -> float:
    """What right pixels are off by on average, as BT.601 has clipped their strongest colours."""
    matrix = colour_matrix(corrected, from_ycbcr=False, gray=False)[0]
    if frame.shape[-1] == 1:  # It does not show how strong they were.
        return 0.0 if np.array_equal(matrix, np.eye(3)) else _MOST_CLIPPED_LUMA
    restored = (frame @ np.linalg.inv(matrix).T).clip(0, 255) @ matrix.T
    return float(np.abs(restored - frame).mean((0, 1)).max())


def _centred_luma(frame: np.ndarray) -> np.ndarray:
    luma = frame @ _LUMA if frame.shape[-1] == 3 else frame[..., 0].astype(np.float32)
    return luma - luma.mean()
