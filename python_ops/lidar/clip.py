"""One window of a clip in the processed PAI layout, read into its rows of the batch."""

from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from python_ops.errors import BadData
from python_ops.lidar import boxes, restarts
from python_ops.lidar.npz import Array, Npz
from python_ops.lidar.ranges import SWEEP, as_float32, normalize
from python_ops.plan.randomness import KeyedRandom
from python_ops.storage.extents import Content, reopen

CONTRACT: dict[str, Any] = {
    "dataset": "pandar",
    "sensor_dataset_id": 0,
    "min_range_m": 2.5,
    "max_range_m": 100,
    "fps": 10,
    "has_prepend": False,
}
_Out = dict[str, np.ndarray]
_WORTH_A_RESTART = 4  # sweeps before the latest window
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

    @property
    def members(self) -> tuple[str, ...]:
        names = ("range_m", "valid_mask", "ray_directions", *CONTRACT)
        if self.tokenizer:
            return names
        return (
            *names,
            "pose_sensor_start_end",
            *["hdmap"] * self.hdmap,
            *boxes.MEMBERS * self.boxes,
        )


class Window(msgspec.Struct):
    start: int
    sweeps: int
    """In the whole clip."""
    rays: tuple[int, int]
    """Equal for clips with the same ray directions."""
    small: dict[str, np.ndarray]
    """Poses and boxes, under their keys in the batch."""
    restarts: bytes = b""
    """From `survey_window`, for later reads of this file."""


def read_window(
    content: Content, mode: Mode, rng: KeyedRandom | None, check: bool, known: Content, out: _Out
) -> Window:
    """Fill `out`: "rays", perhaps "lidar_hdmap", and either the raw "ranges" and "mask" for the
    graph, or the finished "video" (with "recon_target" and "loss_mask" in tokenizer mode).

    With `check`, every member that is needed is read to its end and its CRC compared. `known` is
    an earlier window's `restarts`, or empty.
    """
    with reopen(content) as extent, reopen(known) as saved:
        npz = Npz(extent, check, mode.max_bytes)
        npz.archive.restarts = {} if check else restarts.load(saved.read(0, saved.size))
        return _read(npz, mode, rng, out)


def survey_window(content: Content, mode: Mode, rng: KeyedRandom | None, out: _Out) -> Window:
    """As `read_window` with `check`, finding restarts on the way if a window can begin late."""
    with reopen(content) as extent:
        npz = Npz(extent, True, mode.max_bytes)
        with suppress(BadData):  # A wrong guess at a restart looks like damage.
            if npz.array("range_m").shape[:1] >= (mode.frames + _WORTH_A_RESTART,):
                large = (npz.members.get(name) for name in ("range_m", "valid_mask", "hdmap"))
                npz.archive.restarts = {restarts.key_of(info): [] for info in large if info}
            window = _read(npz, mode, rng, out)
            window.restarts = restarts.dump(npz.archive.restarts)
            return window
        return _read(Npz(extent, True, mode.max_bytes), mode, rng, out)


def _read(npz: Npz, mode: Mode, rng: KeyedRandom | None, out: _Out) -> Window:
    _check_contract(npz)
    ranges = npz.array("range_m").expect("f", None, *SWEEP)
    sweeps = ranges.shape[0]
    if sweeps < mode.frames:
        raise BadData(f"range_m has {sweeps} sweeps, but frames={mode.frames} are needed")
    start = rng.up_to("window", sweeps - mode.frames) if rng else 0
    window = range(start, start + mode.frames)
    masks = npz.array("valid_mask").expect("biu", sweeps, *SWEEP)
    _fill_sweeps(ranges, masks, window[: mode.visible], out)
    small = {}
    if not mode.tokenizer:
        small = _poses(npz, sweeps, window) | (
            boxes.moving_boxes(npz, sweeps, window) if mode.boxes else {}
        )
    if "lidar_hdmap" in out:
        npz.array("hdmap").expect("fiu", sweeps, *SWEEP).fill(window, out["lidar_hdmap"])
    return Window(start, sweeps, _rays(npz, out["rays"]), small)


def _fill_sweeps(ranges: Array, masks: Array, rows: range, out: _Out) -> None:
    count, doubled = len(rows), int("loss_mask" in out)
    video = out["ranges" if "ranges" in out else "video"][doubled:]
    valid = out["mask"].view(bool) if "mask" in out else np.empty((count, *SWEEP), bool)
    masks.fill(rows, valid[:count])
    if "mask" in out:
        ranges.fill(rows, video[:count])
        valid[count:] = False
        return
    video[count:] = -1
    scratch = np.empty(SWEEP, np.float32)
    # Each sweep as it arrives, so that all passes find it in the CPU's cache.
    for place, sweep in enumerate(ranges.filling(rows, video[:count]), 1):
        normalize(sweep, valid[place - 1], out["loss_mask"][place] if doubled else scratch)
        if doubled:
            out["recon_target"][place] = sweep
    for key in ("video", "recon_target", "loss_mask") * doubled:
        out[key][0] = out[key][1]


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


def _rays(npz: Npz, out: np.ndarray) -> tuple[int, int]:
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
    out[:] = table
    return key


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
