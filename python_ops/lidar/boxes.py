"""The boxes of moving objects, packed to the front of each sweep."""

import numpy as np

from python_ops.errors import BadData
from python_ops.lidar.npz import FLAGS, Array, Npz, as_flags
from python_ops.samples.sample import Empty

MOST_BOXES = 256
MEMBERS = ("box_object_to_world", "box_lwh", "box_valid", "box_is_moving", "box_track_id")


def moving_boxes(npz: Npz, sweeps: int, window: range, empty: Empty) -> dict[str, np.ndarray]:
    """The batch's four box keys for one clip, with MOST_BOXES places for each sweep."""
    flags = npz.array("box_valid")
    count = flags.expect(FLAGS, sweeps, None).shape[1] if flags.size else 0

    def read(array: Array, kinds: str, *box_shape: int) -> np.ndarray:
        shape = (sweeps, count, *box_shape)
        if count or array.size or (array.shape == shape and array.dtype.kind in kinds):
            return array.expect(kinds, *shape).window(window)
        # An array made from empty lists has neither the axes nor the dtype that were meant.
        return np.empty((len(window), *shape[1:]), np.float32)

    # Places that hold no box may be filled with anything, such as NaN, so they are not judged.
    valid = as_flags("box_valid", read(flags, FLAGS))
    moving = as_flags("box_is_moving", read(npz.array("box_is_moving"), FLAGS)[valid])
    tracks = _track_ids(read(npz.array("box_track_id"), "iuf"), valid)
    fields = {
        "object_to_world": read(npz.array("box_object_to_world"), "f", 4, 4),
        "lwh": read(npz.array("box_lwh"), "f", 3),
        "track_id": tracks,
        "valid": valid,
    }
    kept = valid & np.isin(tracks, tracks[valid][moving])
    counts = kept.sum(axis=1)
    if counts.max() > MOST_BOXES:
        raise BadData(
            f"box_valid has {counts.max()} boxes of moving tracks in sweep "
            f"{window[counts.argmax()]}, but at most {MOST_BOXES} fit"
        )
    front = np.arange(MOST_BOXES) < counts[:, None]
    packed = {}
    for name, values in fields.items():
        out = packed[f"moving_box_{name}"] = empty(front.shape + values.shape[2:], values.dtype)
        out.fill(-1 if name == "track_id" else 0)
        out[front] = values[kept]
    return packed


def _track_ids(tracks: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """As signed integers. pandas makes floats of them when it fills the gaps with NaN."""
    if tracks.dtype.kind == "f":
        tracks = np.where(valid, tracks, -1)
        exact_below = 2 ** (np.finfo(tracks.dtype).nmant + 1)  # Above it, two ids may be one float.
        if (wrong := tracks[(tracks != np.rint(tracks)) | (abs(tracks) >= exact_below)]).size:
            raise BadData(
                f"box_track_id holds {wrong[0]}, but as {tracks.dtype} it must hold whole numbers "
                f"below {exact_below}"
            )
    return tracks if tracks.dtype.kind == "i" else tracks.astype(np.int64)
