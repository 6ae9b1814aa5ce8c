"""A conversation's arrays, such as codec tokens, with the frames that lie under its audio."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from python_ops.cuts.conversation.structs import Conversation, StoredArray
from python_ops.errors import BadData, blame, raise_machine_fault, summary
from python_ops.media.audio.mono import TOLERANCE_SECONDS
from python_ops.media.audio.timing import check_size, sample_count
from python_ops.samples.values import is_numeric
from python_ops.storage.extents import Extent, MemoryExtent
from python_ops.storage.files import Storage
from python_ops.storage.npy import read_header
from python_ops.storage.paths import is_remote
from python_ops.storage.tar.reading import FileRef


class Gap(NamedTuple):
    """Some seconds that are taken out of a sample, so that what follows them comes sooner."""

    start: float
    seconds: float


NO_GAP = Gap(0, 0)


def is_agents(name: str) -> bool:
    """Whether an array goes with the agent's audio, as NeMo's `target_codes` do."""
    return name.startswith(("target", "agent"))


@dataclass(frozen=True)
class ArrayReader:
    storage: Storage
    max_bytes: int
    time_axes: dict[str, int]
    """Of the temporal arrays, the axis along which a batch has their frames."""

    def read(
        self, talk: Conversation, gap: Gap = NO_GAP, agents_gap: Gap = NO_GAP
    ) -> dict[str, np.ndarray]:
        found = {}
        for name, parts in talk.arrays.items():
            with blame(parts[0].track.path, f"the {name} of cut {talk.id}"):
                if parts[0].axis is None:
                    if name in self.time_axes:
                        raise BadData("has no frame_shift, but those of other cuts have one")
                    found[name] = self._load(parts[0], 0, None)
                    continue
                times = _frame_times(
                    talk, parts[0], agents_gap if is_agents(name) else gap, self.max_bytes
                )
                frames = self._frames_at(times, parts, may_stop_early=is_agents(name))
                found[name] = np.moveaxis(frames, 0, self.time_axes[name])
        return found

    def _frames_at(
        self, times: np.ndarray, parts: Collection[StoredArray], may_stop_early: bool
    ) -> np.ndarray:
        """For each of the cut's `times`, the frame that starts nearest to it. Time is axis 0."""
        out = None
        for part in parts:
            low, high = np.searchsorted(times + part.frame_seconds / 2, part.stretch)
            numbers = (times[low:high] - part.origin) / part.frame_seconds
            numbers = np.floor(numbers.round(6) + 0.5).astype(np.int64)
            if high > low and numbers[0] < 0:
                raise BadData(f"begins {part.origin - times[low]:g} s after the cut does")
            first, stop = (numbers[0], numbers[-1] + 1) if high > low else (0, 1)
            stored = self._load(part, int(first), int(stop))
            frames = stored[numbers[numbers < first + len(stored)] - first]
            missing = (high - low - len(frames)) * part.frame_seconds
            if missing > TOLERANCE_SECONDS + part.frame_seconds and not may_stop_early:
                raise BadData(
                    f"ends {missing:g} s before the cut does: its start counts from the "
                    "recording's, and its frame_shift is in seconds"
                )
            if part.stretch[1] == math.inf:  # The cut is not mixed, so this is all.
                return frames
            if out is None:
                out = _filled((len(times), *frames.shape[1:]), part.fill, frames.dtype)
            if frames.shape[1:] != out.shape[1:]:
                raise BadData(f"has frames of the shapes {out.shape[1:]} and {frames.shape[1:]}")
            out[low : low + len(frames)] = frames
        assert out is not None
        return out

    def _load(self, part: StoredArray, first: int, stop: int | None) -> np.ndarray:
        """The frames from `first` up to `stop`, along axis 0. Or all of an array without time."""
        axis, track = part.axis or 0, part.track
        along_first = (0, None) if axis else (first, stop)
        ref = FileRef(track.path, track.member)
        if part.format not in ("numpy", "lilcom") and is_remote(track.path):
            raise BadData(f"is remote, but {part.format} is read only from local files")
        with ref.open(self.storage) if track.data is None else MemoryExtent(track.data) as extent:
            if part.format == "numpy":
                array = _from_npy(extent, *along_first, self.max_bytes)
            else:
                check_size(math.prod(part.shape), self.max_bytes)
                array = _through_lhotse(part, extent, *along_first)
        if part.axis is not None and array.shape == (0,):  # Lhotse's answer past an archive's end
            array = array.reshape(0, *part.shape[1:])
        shape = list(array.shape)
        if part.axis is not None and len(shape) == len(part.shape):
            shape[axis] = part.shape[axis]  # The caller checks the count of frames.
        if shape != part.shape or not is_numeric(array):
            raise BadData(f"is {array.dtype} of shape {array.shape}, but {part.shape} is declared")
        return np.moveaxis(array, axis, 0)[first:stop] if axis else array


def _frame_times(talk: Conversation, part: StoredArray, gap: Gap, max_bytes: int) -> np.ndarray:
    """When each of the sample's frames starts, in the seconds of its cut."""
    count = sample_count((talk.duration - gap.seconds) / part.frame_seconds, 1)
    check_size(2 * count, max_bytes)
    times = np.arange(count) * part.frame_seconds
    return talk.start_in_cut + times + gap.seconds * (times + part.frame_seconds / 2 > gap.start)


def _filled(shape: tuple[int, ...], fill: float, dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "iu" and not (
        fill % 1 == 0 and np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
    ):
        raise BadData(f"is {dtype}, but its cut was padded with {fill:g}")
    return np.full(shape, fill, dtype)


def _from_npy(extent: Extent, first: int, stop: int | None, max_bytes: int) -> np.ndarray:
    """Of an hour of features, a window reads only its own rows."""
    file = extent.file()
    shape, is_fortran, dtype = read_header(file.read, "it")
    is_whole = is_fortran or not shape
    rows = range(1) if is_whole else range(shape[0])[first:stop]
    row_bytes = math.prod(shape if is_whole else shape[1:]) * dtype.itemsize
    check_size(len(rows) * row_bytes // 4, max_bytes)
    data = np.frombuffer(
        extent.read(file.tell() + rows.start * row_bytes, len(rows) * row_bytes), dtype
    )
    if not is_whole:
        return data.reshape(len(rows), *shape[1:])
    return data.reshape(shape, order="F")[first:stop] if shape else data.reshape(())


def _through_lhotse(part: StoredArray, extent: Extent, first: int, stop: int | None) -> np.ndarray:
    """Its readers raise an ImportError that names `lilcom` or `h5py`, if they need either."""
    from lhotse.features.io import get_reader

    is_one = part.format == "lilcom"
    reader = get_reader("memory_lilcom" if is_one else part.format)
    key = extent.read(0, extent.size) if is_one else part.key
    try:
        return reader(part.track.path).read(key, first, stop)
    except (KeyError, ValueError, OSError, RuntimeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise_machine_fault(error)
        raise BadData(f"cannot be read as {part.format}: {summary(error)}") from None
