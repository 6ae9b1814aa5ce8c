"""One window of a clip in the processed PAI layout, as the fields of a sample."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from python_ops.errors import BadData
from python_ops.lidar import boxes
from python_ops.lidar.npz import FLAGS, Array, Npz
from python_ops.lidar.ranges import SWEEP, as_float32
from python_ops.lidar.sensor import FOR_OTHERS, PANDAR, Sensor, read_sensor
from python_ops.plan.randomness import KeyedRandom
from python_ops.samples.sample import Empty


class _RayTable(NamedTuple):
    rays: np.ndarray
    compressed: tuple[int, bytes]
    """What it was inflated from."""


BY_SWEEP = ("range_m", "valid_mask", "hdmap")
"""The large members, which have an image for each sweep."""
_MOST_RAY_TABLES = 8
_ray_tables: dict[tuple[int, int], _RayTable] = {}
"""By CRC and size. A sensor's clips share one table, which costs as much to inflate as 3 sweeps."""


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
    stride: int = 1
    any_sensor: bool = False

    @property
    def span(self) -> int:
        """The sweeps from a window's first to its last."""
        return (self.frames - 1) * self.stride + 1

    @property
    def members(self) -> tuple[str, ...]:
        names = ("range_m", "valid_mask", "ray_directions", *PANDAR, *self.fields)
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
    sensor: Sensor


def read_window(npz: Npz, mode: Mode, start: int | KeyedRandom, empty: Empty) -> Window:
    """From a given or a random sweep on. Ranges are in metres, as the file has them."""
    sensor, ranges = read_sensor(npz, mode.any_sensor), _ranges(npz, mode)
    sweeps, *grid = ranges.shape
    window, shape = choose_window(mode, sweeps, start), (mode.frames, *grid)
    fields: dict[str, Any] = {"range_m": empty(shape, np.float32), "valid_mask": empty(shape, bool)}
    for array in npz.array("valid_mask"), ranges:
        shown, hidden = np.split(fields[array.name], [mode.visible])
        if array.size:
            array.expect(FLAGS, *ranges.shape).fill(window[: mode.visible], shown)
        else:  # An empty mask masks nothing.
            shown[:] = True
        hidden[:] = 0
    if not mode.tokenizer:
        fields |= _poses(npz, sweeps, window)
    if mode.any_sensor:
        fields["sensor_dataset_id"] = sensor.id
        fields["sensor_depth_bounds"] = np.abs(np.array(sensor.bounds, np.float32))  # not -0.0
        if not mode.tokenizer:
            fields["fps"] = np.float32(sensor.fps / mode.stride)
    if mode.boxes:
        fields |= boxes.moving_boxes(npz, sweeps, window, empty)
    if mode.hdmap:
        fields["lidar_hdmap"] = out = empty(shape, np.float32)
        npz.array("hdmap").expect("fiu", *ranges.shape).fill(window, out)
    fields |= {name: _added(npz.array(name), ranges.shape, window) for name in mode.fields}
    if "fps" in mode.fields and mode.stride > 1:
        fields["fps"] = np.float32(sensor.fps / mode.stride)
    fields["sensor_ray_directions"] = out = empty((*grid, 3), np.float32)
    out[:] = _rays(npz, out.shape)
    return Window(fields | {"window_start": window.start}, sweeps, sensor)


def _ranges(npz: Npz, mode: Mode) -> Array:
    ranges = npz.array("range_m")
    shape = ranges.shape
    if not mode.any_sensor and len(shape) == 3 and shape[1:] != SWEEP:
        raise BadData(f"range_m has shape {shape}, but (any, 128, 1024) is needed; {FOR_OTHERS}")
    ranges.expect("f", None, *((None, None) if mode.any_sensor else SWEEP))
    if not (size := 4 * mode.frames * shape[1] * shape[2]):
        raise BadData(f"range_m has shape {shape}: its sweeps are empty")
    if size > mode.max_bytes:
        limit = f"max_sample_bytes is {mode.max_bytes}"
        raise BadData(f"{mode.frames} sweeps take {size} bytes, but {limit}")
    return ranges


def choose_window(mode: Mode, sweeps: int, start: int | KeyedRandom) -> range:
    if sweeps < mode.span:
        stride = f" at frame_stride={mode.stride}, so {mode.span}," * (mode.stride > 1)
        raise BadData(f"range_m has {sweeps} sweeps, but frames={mode.frames}{stride} are needed")
    first = start if isinstance(start, int) else start.up_to("window", sweeps - mode.span)
    if first + mode.span > sweeps:
        raise BadData(f"range_m has {sweeps} sweeps, fewer than when the loader was built")
    return range(first, first + mode.span, mode.stride)


def _added(array: Array, shape: tuple[int, ...], window: range) -> Any:
    """A member that the user asked for. One with an image for each sweep is cut to the window."""
    if array.shape[:3] == shape:
        return array.window(window)
    value = array.whole()
    return value if value.ndim or value.dtype.kind in "SU" else value[()]


def _rays(npz: Npz, shape: tuple[int, ...]) -> np.ndarray:
    info = npz.members.get("ray_directions")
    key = (info.CRC, info.file_size) if info else (0, 0)
    known = _ray_tables.get(key)

    def compressed() -> tuple[int, bytes]:
        return npz.archive.stream(npz.members["ray_directions"], False).compressed()

    # The very bytes that once gave this CRC would give it again, so comparing them is a full check.
    if known and known.rays.shape == shape and (not npz.check or compressed() == known.compressed):
        return known.rays
    # Always checked: a damaged table would be lent to every clip with its CRC.
    rays = as_float32(npz.array("ray_directions", check=True).expect("f", *shape).whole())
    if len(_ray_tables) >= _MOST_RAY_TABLES:
        _ray_tables.clear()
    _ray_tables[key] = _RayTable(rays, compressed())
    return rays


def _poses(npz: Npz, sweeps: int, window: range) -> dict[str, np.ndarray]:
    poses = npz.array("pose_sensor_start_end").expect("f", sweeps, 2, 4, 4).window(window)
    # In map coordinates, float32 would get a sweep's motion wrong by as much as the motion itself.
    poses = poses.astype(np.float64)
    try:
        if not np.isfinite(poses).all():
            raise BadData("pose_sensor_start_end holds NaN or infinity, but poses are needed")
        motion = np.linalg.inv(poses[:, 1]) @ poses[:, 0]
    except np.linalg.LinAlgError:
        raise BadData("pose_sensor_start_end has an end pose with no inverse") from None
    return {"lidar_to_world": as_float32(poses[:, 0]), "pose_sensor_start_end": as_float32(motion)}
