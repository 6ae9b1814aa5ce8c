"""Where a cut's arrays and features are stored, and which times of the cut their frames are for."""

import io
import os
import pickle
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace

from python_ops.cuts.conversation.structs import StoredArray, Track
from python_ops.cuts.lhotse.recordings import SharMembers, locate, plain_cuts
from python_ops.cuts.lhotse.target import stretching
from python_ops.errors import BadData, summary
from python_ops.media.audio.mono import TOLERANCE_SECONDS
from python_ops.storage.lines import parse_seconds

_IN_MEMORY = {"memory_npy": "numpy", "memory_raw": "numpy", "memory_lilcom": "lilcom"}
_FILE_EACH = {"numpy_files": "numpy", "lilcom_files": "lilcom", "lilcom_url": "lilcom"}
_ARCHIVES = ("lilcom_chunky", "numpy_hdf5", "lilcom_hdf5", "chunked_lilcom_hdf5")
"""Kaldi's archives are not among them, as their names may be shell commands."""


def arrays_of(
    raw: dict[str, Any], names: Iterable[str], file: str, shar: SharMembers
) -> dict[str, list[StoredArray]]:
    """Those of the fields `names` that are arrays. A mixed cut may have one in several tracks."""
    found = {}
    for name in names:
        cuts = [(at, cut, _manifest(cut, name)) for at, cut in plain_cuts(raw)]
        parts = [(at, cut, manifest) for at, cut, manifest in cuts if _is_array(manifest)]
        if not parts:
            continue
        try:
            if "tracks" not in raw:
                found[name] = [_stored(raw, name, file, shar)]
                continue
            # Lhotse's `pad` notes the value to pad with in the padding's own field of that name.
            fill = next((value for *_, value in cuts if isinstance(value, int | float)), 0)
            placed = (
                _placed(_stored(cut, name, file, shar), at, cut, fill) for at, cut, _ in parts
            )
            found[name] = _in_order(list(placed))
        except BadData as error:
            raise BadData(f"its {name} {error}") from None
    return found


def _manifest(cut: dict[str, Any], name: str) -> Any:
    if name == "features" and cut.get("features"):
        return cut["features"]
    return (cut.get("custom") or {}).get(
        name, cut.get("feat_value") if name == "features" else None
    )


def _is_array(manifest: Any) -> bool:
    inner = manifest.get("array", manifest) if isinstance(manifest, dict) else None
    return isinstance(inner, dict) and "storage_type" in inner


def _stored(cut: dict[str, Any], name: str, file: str, shar: SharMembers) -> StoredArray:
    """From the dictionary of an `Array`, a `TemporalArray` or `Features`."""
    manifest = _manifest(cut, name)
    inner = manifest.get("array", manifest)
    shape = inner["shape"] if "shape" in inner else [inner["num_frames"], inner["num_features"]]
    array = StoredArray(*_place(inner, name, file, shar), list(map(int, shape)))
    if "frame_shift" not in manifest:
        return array
    array.axis = range(len(shape))[manifest.get("temporal_dim", 0)]
    array.frame_seconds = parse_seconds("frame_shift", manifest["frame_shift"])
    if rate := manifest.get("sampling_rate"):  # Features are a whole number of samples apart.
        array.frame_seconds = round(array.frame_seconds * rate) / rate
    if not array.frame_seconds:
        raise BadData("has a frame_shift of 0")
    if array.track.member:  # Shar stores the cut's own frames, but keeps the shape of all.
        array.shape[array.axis] = round(float(cut["duration"]) / array.frame_seconds)
        return array
    array.origin = parse_seconds("start", manifest["start"]) - parse_seconds("start", cut["start"])
    _check_clock(array, cut)
    return array


def _place(
    inner: dict[str, Any], name: str, file: str, shar: SharMembers
) -> tuple[str, Track, str]:
    """The format, the file, and the key within an archive."""
    kind, key = inner["storage_type"], inner["storage_key"]
    if isinstance(ref := shar.get(name), str):
        raise BadData(ref)
    if ref and ref.member:
        return "lilcom" if ref.member.name.endswith(".llc") else "numpy", Track(*ref), ""
    if kind == "shar":
        raise BadData(f"is in a Shar archive: give the Shar folder, with its {name} files")
    if kind in _IN_MEMORY:
        data = bytes(memoryview(key))  # No file can hold these, so they are a `CutSet`'s.
        return (
            _IN_MEMORY[kind],
            Track(file, data=_as_npy(data) if kind == "memory_raw" else data),
            "",
        )
    path = os.fspath(inner["storage_path"])
    if kind in _FILE_EACH:
        path = f"{path.rstrip('/')}/{key.lstrip('/')}" if path else key
        return _FILE_EACH[kind], Track(locate(path, file)), ""
    if kind in _ARCHIVES:
        return kind, Track(locate(path, file)), str(key)
    raise BadData(f"is stored as {kind!r}, which is not read: store it as numpy_files or in Shar")


def _check_clock(array: StoredArray, cut: dict[str, Any]) -> None:
    """Lhotse leaves a custom array as it is where it moves a cut's audio or changes its speed."""
    if not (recording := cut.get("recording")):
        return
    whole, own = float(recording["duration"]), float(cut["duration"])
    was_moved = any(source["type"] in ("memory", "shar") for source in recording["sources"])
    if was_moved and array.seconds > whole + TOLERANCE_SECONDS:
        why = "the cut's audio was stored without it, which forgets where the cut began"
    elif stretching(recording) and all(
        abs(array.seconds - seconds) > 2 * array.frame_seconds for seconds in (whole, own)
    ):
        why = "the cut's speed was changed without it"
    else:
        return
    raise BadData(f"lasts {array.seconds:g} s and the recording {whole:g} s: {why}")


def _placed(array: StoredArray, at: float, cut: dict[str, Any], fill: float) -> StoredArray:
    stretch = at, round(at + float(cut["duration"]), 8)
    return replace(array, origin=array.origin + at, stretch=stretch, fill=fill)


def _in_order(parts: list[StoredArray]) -> list[StoredArray]:
    parts.sort(key=lambda part: part.stretch)
    for one, other in pairwise(parts):
        is_alike = (one.axis, one.frame_seconds) == (other.axis, other.frame_seconds)
        if one.axis is None or not is_alike or other.stretch[0] < one.stretch[1] - 1e-3:
            raise BadData("is in several tracks that cannot be joined end to end")
    return parts


class _ArrayOnly(pickle.Unpickler):
    """It builds a NumPy array, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        is_numpy = module == "numpy" or module.endswith(("core.multiarray", "core.numeric"))
        makers = "_reconstruct", "_frombuffer", "ndarray", "dtype"
        if not (module.partition(".")[0] == "numpy" and is_numpy and name in makers):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def _as_npy(data: bytes) -> bytes:
    """`attach_tensor` and `move_to_memory` pickle their array, which the index must not hold."""
    try:
        np.save(file := io.BytesIO(), _ArrayOnly(io.BytesIO(data)).load(), allow_pickle=False)
    except (pickle.UnpicklingError, EOFError, ValueError) as error:
        raise BadData(f"is no plain NumPy array: {summary(error)}") from None
    return file.getvalue()
