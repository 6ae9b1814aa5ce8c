"""The boxes of moving objects, packed to the front of each sweep."""

import numpy as np

from python_ops.errors import BadData
from python_ops.lidar.npz import Npz

MOST_BOXES = 256
MEMBERS = ("box_object_to_world", "box_lwh", "box_valid", "box_is_moving", "box_track_id")


def moving_boxes(npz: Npz, sweeps: int, window: range) -> dict[str, np.ndarray]:
    """The batch's four box keys for one clip, as wide as its fullest sweep."""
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
    front = np.arange(counts.max()) < counts[:, None]
    packed = {}
    for name, values in fields.items():
        key = f"moving_box_{name}"
        packed[key] = np.full(front.shape + values.shape[2:], padding_of(key), values.dtype)
        packed[key][front] = values[kept]
    return packed


def padding_of(key: str) -> int:
    return -1 if key == "moving_box_track_id" else 0


def stack_boxes(key: str, clips: list[np.ndarray]) -> np.ndarray:
    """(B, F, 256, ...), in the widest dtype of the clips."""
    frames, _, *rest = clips[0].shape
    out = np.zeros((len(clips), frames, MOST_BOXES, *rest), np.result_type(*clips))
    if padding_of(key):
        out[:] = padding_of(key)
    for row, clip in zip(out, clips, strict=True):
        row[:, : clip.shape[1]] = clip
    return out
