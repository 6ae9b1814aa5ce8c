"""Rows that depend on what the clips hold: a window every `hop` sweeps, and one grid a batch."""

import hashlib
from collections.abc import Sequence

import numpy as np

from python_ops.errors import BadData, Unreachable, blame, raise_machine_fault
from python_ops.lidar.catalog import ClipFile, LidarRows, clips_in, fingerprint
from python_ops.lidar.npz import Npz
from python_ops.storage.files import Storage
from python_ops.storage.remote import thread_pool
from python_ops.storage.tables import TableWriter, cached_table
from python_ops.storage.tar.index import Outline
from python_ops.storage.tar.members import Listing

_AT_ONCE, _CHUNK = 16, 1024


def survey(part: LidarRows, storage: Storage, span: int, hop: int | None) -> None:
    """Note each row's grid. With `hop`, make a row of each window of `span` sweeps."""
    shapes = _shapes(part, storage)
    # A clip that is broken or too short keeps one row, so that its error is seen.
    counts = np.maximum(0, shapes[:, 0] - span) // hop + 1 if hop else np.ones(part.count, int)
    part.clips = np.repeat(np.arange(part.count), counts)
    if hop:
        part.starts = (np.arange(counts.sum()) - (np.cumsum(counts) - counts)[part.clips]) * hop
    part.grids = shapes[part.clips, 1:]
    assert part.shards is not None
    part.count, part.shards = len(part.clips), part.shards[part.clips]
    part.digest += hashlib.sha1(counts.tobytes(), usedforsecurity=False).hexdigest()


def group_by_grid(parts: Sequence[LidarRows]) -> None:
    """For surveyed parts. Broken clips, which have no grid, join the first group."""
    grids = [part.grids[:, 0] << 32 | part.grids[:, 1] for part in parts if part.grids is not None]
    known = np.setdiff1d(np.concatenate(grids), [0])
    for part, own in zip(parts, grids, strict=True):
        part.groups = np.searchsorted(known, own)
        part.digest += hashlib.sha1(own.tobytes(), usedforsecurity=False).hexdigest()


def outline_clips(storage: Storage, shard: str, listing: Listing) -> Outline:
    """For a stored index."""
    clips = clips_in(shard, listing)
    shapes = np.array([_shape(storage, clip) for clip in clips], "<i8")
    return Outline(len(clips), fingerprint(clips), shapes.tobytes())


def _shapes(part: LidarRows, storage: Storage) -> np.ndarray:
    """Each clip's sweeps, rows and columns, from its header; zeros for a broken one."""
    if part.is_outlined:
        return part.table.columns["shapes"].reshape(-1, 3)
    clips = [part.record(index) for index in range(part.count)]
    files = list(dict.fromkeys(clip.place.path for clip in clips))

    def fill(table: TableWriter) -> None:
        column = table.column("shapes", "q")
        with thread_pool(_AT_ONCE) as pool:
            for start in range(0, len(clips), _CHUNK):
                for shape in pool.map(lambda c: _shape(storage, c), clips[start : start + _CHUNK]):
                    column.extend(shape)

    key = storage.versions(files), part.table.notes["digest"]
    return cached_table(storage.cache, "lidar-shapes", key, fill).columns["shapes"].reshape(-1, 3)


def _shape(storage: Storage, clip: ClipFile) -> tuple[int, ...]:
    if clip.damage:
        return 0, 0, 0
    with blame(*clip.origin), clip.place.open(storage) as extent:
        try:
            shape = Npz(extent, False, 0).array("range_m").expect("f", None, None, None).shape
        except Unreachable:  # It may be back in a moment, and then this would be wrong for ever.
            raise
        except BadData as error:
            raise_machine_fault(error, None)
            return 0, 0, 0
    return shape if all(shape) else (0, 0, 0)
