"""One window of a clip in the processed PAI layout, as the fields of a sample."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from python_ops.errors import BadData
from python_ops.lidar import boxes
from python_ops.lidar.npz import Array, Npz
from python_ops.lidar.ranges import SWEEP, as_float32
from python_ops.plan.randomness import KeyedRandom
from python_ops.samples.sample import Empty

CONTRACT: dict[str, Any] = {
    "dataset": "pandar",
    "sensor_dataset_id": 0,
    "min_range_m": 2.5,
    "max_range_m": 100,
    "fps": 10,
    "has_prepend": False,
}
_MOST_RAY_TABLES = 8
_ray_tables: dict[tuple[int, int], np.ndarray] = {}
"""By CRC and size. A sensor's clips share one table, which costs as much to inflate as 3 sweeps."""
_good_scalars: set[object] = set()
"""Members of the contract that were found right, by name, CRC and size."""


class Mode(msgspec.Struct, frozen=True):
    frames: int
    tokenizer: bool
    visible: int
    """Sweeps from this one on are -1 in the video, and are not read."""
    hdmap: bool
    boxes: bool
    max_bytes: int
    fields: tuple[str, ...]
    """Further members to read."""

    @property
    def members(self) -> tuple[str, ...]:
        names = ("range_m", "valid_mask", "ray_directions", *CONTRACT, *self.fields)
        if self.tokenizer:
            return names
        return (
            *names,
            "pose_sensor_start_end",
            *["hdmap"] * self.hdmap,
            *boxes.MEMBERS * self.boxes,
        )


class Window(NamedTuple):
    fields: dict[str, Any]
    """Under their keys in the batch, but for "range_m" and "valid_mask"."""
    sweeps: int
    """In the whole clip."""


def read_window(npz: Npz, mode: Mode, rng: KeyedRandom | None, empty: Empty) -> Window:
    """Without `rng`, the first window. Ranges are in metres, as the file has them."""
    _check_contract(npz)
    ranges = npz.array("range_m").expect("f", None, *SWEEP)
    sweeps = ranges.shape[0]
    if sweeps < mode.frames:
        raise BadData(f"range_m has {sweeps} sweeps, but frames={mode.frames} are needed")
    start = rng.up_to("window", sweeps - mode.frames) if rng else 0
    window, shape = range(start, start + mode.frames), (mode.frames, *SWEEP)
    masks = npz.array("valid_mask").expect("biu", sweeps, *SWEEP)
    fields: dict[str, Any] = {"range_m": empty(shape, np.float32), "valid_mask": empty(shape, bool)}
    for array in masks, ranges:
        array.fill(window[: mode.visible], fields[array.name][: mode.visible])
        fields[array.name][mode.visible :] = 0
    if not mode.tokenizer:
        fields |= _poses(npz, sweeps, window)
    if mode.boxes:
        fields |= boxes.moving_boxes(npz, sweeps, window, empty)
    if mode.hdmap:
        fields["lidar_hdmap"] = out = empty(shape, np.float32)
        npz.array("hdmap").expect("fiu", sweeps, *SWEEP).fill(window, out)
    fields |= {name: _added(npz.array(name), sweeps, window) for name in mode.fields}
    fields["sensor_ray_directions"] = out = empty((*SWEEP, 3), np.float32)
    out[:] = _rays(npz)
    return Window(fields | {"window_start": start}, sweeps)


def _added(array: Array, sweeps: int, window: range) -> Any:
    """A member that the user asked for. One with an image for each sweep is cut to the window."""
    if array.shape[:3] == (sweeps, *SWEEP):
        return array.window(window)
    value = array.whole()
    return value if value.ndim or value.dtype.kind in "SU" else value[()]


def _check_contract(npz: Npz) -> None:
    for name, wanted in CONTRACT.items():
        info = npz.members.get(name)
        key = (name, info.CRC, info.file_size) if info else None
        if not npz.check and key in _good_scalars:
            continue
        array = npz.array(name)
        if array.shape not in ((), (1,)) or array.dtype.kind not in "biufSU":
            raise BadData(
                f"{name} has shape {array.shape} of {array.dtype}, but {wanted!r} is needed"
            )
        value = array.whole()
        if value.dtype.kind == "U":  # NumPy fails on a code point that is out of range.
            found = value.tobytes().decode("utf-32", "replace").rstrip("\0")
        else:
            found = value.item()
        found = found.decode(errors="replace") if isinstance(found, bytes) else found
        if found != wanted:
            raise BadData(f"{name} is {found!r}, but {wanted!r} is needed")
        _good_scalars.add(key)


def _rays(npz: Npz) -> np.ndarray:
    info = npz.members.get("ray_directions")
    key = (info.CRC, info.file_size) if info else (0, 0)
    table = None if npz.check else _ray_tables.get(key)
    if table is None:
        # Always checked: a damaged table would be lent to every clip with its CRC.
        npz.check = True
        table = as_float32(npz.array("ray_directions").expect("f", *SWEEP, 3).whole())
        if len(_ray_tables) >= _MOST_RAY_TABLES:
            _ray_tables.clear()
        _ray_tables[key] = table
    return table


def _poses(npz: Npz, sweeps: int, window: range) -> dict[str, np.ndarray]:
    poses = npz.array("pose_sensor_start_end").expect("f", sweeps, 2, 4, 4).window(window)
    poses = poses.astype(np.promote_types(poses.dtype, np.float32))  # LAPACK has no float16.
    try:
        if not np.isfinite(poses).all():
            raise BadData("pose_sensor_start_end holds NaN or infinity, but poses are needed")
        motion = np.linalg.inv(poses[:, 1]) @ poses[:, 0]
    except np.linalg.LinAlgError:
        raise BadData("pose_sensor_start_end has an end pose with no inverse") from None
    return {"lidar_to_world": as_float32(poses[:, 0]), "pose_sensor_start_end": as_float32(motion)}
