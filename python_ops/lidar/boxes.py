"""The boxes of moving objects, packed to the front of each sweep."""

import numpy as np

from python_ops.errors import BadData
from python_ops.lidar.npz import Npz
from python_ops.samples.sample import Empty

MOST_BOXES = 256
MEMBERS = ("box_object_to_world", "box_lwh", "box_valid", "box_is_moving", "box_track_id")


def moving_boxes(npz: Npz, sweeps: int, window: range, empty: Empty) -> dict[str, np.ndarray]:
    """The batch's four box keys for one clip, with MOST_BOXES places for each sweep."""
    flags = npz.array("box_valid").expect("biu", sweeps, None)
    shape = flags.shape
    valid = flags.window(window) != 0
    moving = npz.array("box_is_moving").expect("biu", *shape).window(window) != 0
    tracks = npz.array("box_track_id").expect("iu", *shape).window(window)
    fields = {
        "object_to_world": npz.array("box_object_to_world")
        .expect("f", *shape, 4, 4)
        .window(window),
        "lwh": npz.array("box_lwh").expect("f", *shape, 3).window(window),
        "track_id": tracks if tracks.dtype.kind == "i" else tracks.astype(np.int64),
        "valid": valid,
    }
    kept = valid & np.isin(tracks, tracks[valid & moving])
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
