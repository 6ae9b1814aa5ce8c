"""What a clip says of the sensor that recorded it."""

import math
from typing import Any, NamedTuple

import numpy as np

from python_ops.errors import BadData
from python_ops.lidar.npz import Npz
from python_ops.lidar.ranges import FARTHEST_M, NEAREST_M, are_bounds

PANDAR: dict[str, Any] = {
    "dataset": "pandar",
    "sensor_dataset_id": 0,
    "min_range_m": NEAREST_M,
    "max_range_m": FARTHEST_M,
    "fps": 10,
    "has_prepend": False,
}
"""The scalars of LiDARverse's processed PAI layout."""
FOR_OTHERS = "for another sensor, pass any_sensor=True"
_MOST_SCALARS = 1000
_scalars: dict[tuple[int, int], Any] = {}
"""By CRC and size: most clips have the same few, and each costs a read."""


class Sensor(NamedTuple):
    id: int = PANDAR["sensor_dataset_id"]
    bounds: tuple[float, float] = (NEAREST_M, FARTHEST_M)
    fps: float = PANDAR["fps"]


def read_sensor(npz: Npz, any_sensor: bool) -> Sensor:
    if any_sensor:
        sensor = _any_sensor(npz)
    else:
        sensor = Sensor()
        for name, wanted in PANDAR.items():
            if name != "has_prepend" and (found := _scalar(npz, name)) != wanted:
                raise BadData(f"{name} is {found!r}, but {wanted!r} is needed; {FOR_OTHERS}")
    if (found := _scalar(npz, "has_prepend")) != 0:
        raise BadData(f"has_prepend is {found!r}, but False is needed")
    return sensor


def _any_sensor(npz: Npz) -> Sensor:
    names = "sensor_dataset_id", "min_range_m", "max_range_m", "fps"
    number, nearest, farthest, fps = values = [_scalar(npz, name) for name in names]
    for name, value in zip(names, values, strict=True):
        if isinstance(value, str) or not abs(value) < 2**31:
            raise BadData(f"{name} is {value!r}, but a number below 2**31 is needed")
    if number != math.floor(number):
        raise BadData(f"sensor_dataset_id is {number!r}, but a whole number is needed")
    if not are_bounds(np.array([nearest, farthest], np.float32)):
        raise BadData(f"min_range_m is {nearest} and max_range_m {farthest}: not 0 <= min < max")
    if fps <= 0:
        raise BadData(f"fps is {fps!r}, but it must be above 0")
    return Sensor(int(number), (nearest, farthest), fps)


def _scalar(npz: Npz, name: str) -> Any:
    info = npz.members.get(name)
    key = (info.CRC, info.file_size) if info else (0, 0)
    if not npz.check and (known := _scalars.get(key)) is not None:
        return known
    # Always checked: a damaged value would be lent to every clip with its CRC.
    array = npz.array(name, check=True)
    if array.shape not in ((), (1,)) or array.dtype.kind not in "biufSU":
        wanted = f"one value such as {PANDAR[name]!r}"
        raise BadData(f"{name} has shape {array.shape} of {array.dtype}, but {wanted} is needed")
    value = array.whole()
    if value.dtype.kind == "U":  # NumPy fails on a code point that is out of range.
        found = value.tobytes().decode("utf-32", "replace").rstrip("\0")
    else:
        found = value.item()
    if len(_scalars) >= _MOST_SCALARS:
        _scalars.clear()
    _scalars[key] = found = found.decode(errors="replace") if isinstance(found, bytes) else found
    return found
