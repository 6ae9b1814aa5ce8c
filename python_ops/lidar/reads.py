"""The bytes of a clip that a window will read."""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from python_ops.lidar import restarts
from python_ops.lidar.clip import BY_SWEEP, choose_window
from python_ops.lidar.npz import Npz
from python_ops.lidar.seeking import saved_restarts
from python_ops.plan.steps import Draw
from python_ops.read_ahead.reads import ByteRange, Read, Reads
from python_ops.storage.extents import Extent
from python_ops.storage.paths import is_remote
from python_ops.storage.tar.reading import FileRef

if TYPE_CHECKING:
    from python_ops.lidar.dataset import LidarDataset

_WHOLE_BYTES = 32 * 2**20  # A larger clip is likely to have members that are not wanted.
_HEAD_BYTES = 20 * 1024  # A member's zip and NumPy headers, and the inflater's first input.
_OVERSHOOT_BYTES = 576 * 1024  # The inflater takes its input in pieces.
_END_BYTES = 128  # Before the zip's directory, where its reader looks for a zip64 record.


@dataclass(eq=False)
class LidarReads(Reads):
    dataset: "LidarDataset"

    def of(self, draw: Draw) -> Iterator[Read]:
        part, index = self.dataset.catalog.locate(draw.row)
        place = part.clip(index).place
        is_ranged = place.member is not None and is_remote(place.path)
        whole_up_to = 0 if is_ranged and not self._is_checked_now(place) else _WHOLE_BYTES
        is_cached = partial(self._is_cached, place) if self.dataset.cache_decoded else None
        yield Read(place, whole_up_to, partial(self._spans, place, draw), is_cached)

    def _is_cached(self, place: FileRef) -> bool:
        return self.storage.cache.has("decoded", self.dataset.key(place))

    def _is_checked_now(self, place: FileRef) -> bool:
        """Whether this read takes whole members, for their CRCs or to fill the decoded cache."""
        dataset, cache, key = self.dataset, self.storage.cache, self.dataset.key(place)
        fills = dataset.cache_decoded and cache.wants("decoded", key)
        return fills or (dataset.verify and not cache.has("verified", key))

    def _spans(self, place: FileRef, draw: Draw, extent: Extent) -> Iterator[ByteRange]:
        mode, whole = self.dataset.mode, self._is_checked_now(place)
        npz = Npz(extent, False, mode.max_bytes)
        sweeps = npz.array("range_m").shape[0]
        window = choose_window(mode, sweeps, self.dataset.start(draw))
        known = saved_restarts(self.storage.cache, self.dataset.key(place), mode) or {}
        yield npz.archive.zip.start_dir - _END_BYTES, extent.size
        for name in npz.members.keys() & mode.members:
            info = npz.members[name]
            start, stop = 0, info.compress_size
            if name in BY_SWEEP and not whole:
                share = window[0] / sweeps, (window[-1] + 1) / sweeps
                start, stop = _input_for(info, *share, known.get(restarts.key_of(info), []))
            elif name == "ray_directions" and not whole:
                continue  # A worker reads it once for all clips.
            yield info.header_offset, info.header_offset + _HEAD_BYTES
            yield info.header_offset + start, info.header_offset + _HEAD_BYTES + stop


def _input_for(
    info: zipfile.ZipInfo, first: float, last: float, known: list[restarts.Restart]
) -> ByteRange:
    """About where a member has what lies between two shares of its content."""
    start, stop = (int(share * info.file_size) for share in (first, last))
    if info.compress_type == zipfile.ZIP_STORED:
        return start, stop
    taken = max((r.taken for r in known if r.position <= start), default=0)
    # Sweeps shrink about equally, so the end is found by proportion from the restart before it.
    before = max(((r.position, r.taken) for r in known if r.position <= stop), default=(0, 0))
    ratio = (info.compress_size - before[1]) / max(1, info.file_size - before[0])
    end = before[1] + int((stop - before[0]) * ratio) + _OVERSHOOT_BYTES
    return taken, min(end, info.compress_size)
