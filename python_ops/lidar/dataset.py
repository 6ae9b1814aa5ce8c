"""A window of a LiDAR clip as a sample, read the quickest way that the cache allows."""

import posixpath
import zipfile
from contextlib import suppress
from typing import Any

import numpy as np

from python_ops.errors import BadData, blame
from python_ops.lidar.archive import Archive
from python_ops.lidar.catalog import LidarRows
from python_ops.lidar.clip import Mode, Window, read_window
from python_ops.lidar.npz import Npz
from python_ops.lidar.pack import write_packed
from python_ops.lidar.ranges import are_bounds
from python_ops.lidar.reads import LidarReads
from python_ops.lidar.seeking import read_with_restarts
from python_ops.plan.catalog import Catalog
from python_ops.plan.randomness import KeyedRandom
from python_ops.plan.steps import Draw
from python_ops.samples.sample import Array, Dataset, Empty, Sample
from python_ops.storage.extents import Extent, LocalExtent
from python_ops.storage.files import Storage
from python_ops.storage.paths import is_remote
from python_ops.storage.tar.reading import FileRef

_COMMON_KEYS = (
    "video",
    "window_start",
    "sensor_ray_directions",
    "clip_name",
    "__key__",
    "clip_path",
)
_RULES = 2
"""Raise it when what the cache says of clips is not to be trusted any longer."""
_TOKENIZER = ("recon_target", "loss_mask")
_DIFFUSION = ("lidar_to_world", "pose_sensor_start_end")
_MEMBER_OF = {
    "sensor_ray_directions": "ray_directions",
    "lidar_hdmap": "hdmap",
    "lidar_to_world": "pose_sensor_start_end",
    "pose_sensor_start_end": "pose_sensor_start_end",
    "moving_box_object_to_world": "box_object_to_world",
    "moving_box_lwh": "box_lwh",
}
"""The batch's floats that nothing masks, each with the member of the clip that it comes from."""


class LidarDataset(Dataset):
    def __init__(
        self,
        catalog: Catalog[LidarRows],
        storage: Storage,
        mode: Mode,
        train: bool,
        verify: bool,
        cache_decoded: bool,
    ) -> None:
        self.catalog, self.mode, self._storage = catalog, mode, storage
        self._train, self.verify, self.cache_decoded = train, verify, cache_decoded
        self._starts_late = train or any(part.starts is not None for part in catalog.sources)
        self.arrays = {"range_m": Array("float32", 3), "valid_mask": Array("bool", 3)}
        self.reserved = {
            *self.arrays,
            *_COMMON_KEYS,
            *["sensor_depth_bounds"] * mode.any_sensor,
            *(_TOKENIZER if mode.tokenizer else _DIFFUSION),
        }
        tagged = {name for part in catalog.sources for name in part.tags}
        self.tag_names = sorted(tagged - self.reserved)

    def origin(self, row: int) -> tuple[str, str]:
        part, index = self.catalog.locate(row)
        return part.record(index).origin

    def reads(self) -> LidarReads:
        return LidarReads(self._storage, self)

    def start(self, draw: Draw) -> int | KeyedRandom:
        """A window's first sweep, or what draws it."""
        part, index = self.catalog.locate(draw.row)
        if part.starts is not None:
            return int(part.starts[index])
        return draw.rng if self._train else 0

    def key(self, place: FileRef) -> tuple:
        """For what the cache has of a clip."""
        return "lidar", _RULES, place.identity(self._storage), self.mode.members

    def load(self, draw: Draw, given: None, empty: Empty) -> Sample:
        part, index = self.catalog.locate(draw.row)
        clip, sample = part.clip(index), Sample(draw, {})
        start = self.start(draw)
        with blame(*clip.origin):
            window = self._window(sample, clip.place, start, empty)
        stem = posixpath.splitext(posixpath.basename(clip.name))[0]
        names = {"clip_name": stem, "__key__": stem, "clip_path": clip.name}
        tags = {name: part.tags.get(name) for name in self.tag_names}
        sample.fields = tags | window.fields | names
        # `check` counts each clip once, however many windows it gives.
        if part.starts is None or not start:
            sample.notes = window.sweeps, window.sensor.fps
        return sample

    def complete(self, sample: Sample) -> None:
        shapes = [sample.fields[name].shape for name in self.arrays]
        if shapes[0] != shapes[1] or 0 in shapes[0]:
            raise ValueError(f"map must give range_m and valid_mask one shape, but gave {shapes}")
        if self.mode.any_sensor:
            bounds = np.asarray(sample.fields.get("sensor_depth_bounds", ()), np.float32)
            if not are_bounds(bounds):
                raise ValueError(f"map must keep sensor_depth_bounds, but gave {bounds}")
            sample.fields["sensor_depth_bounds"] = bounds
        if np.ndim(hdmap := sample.fields.get("lidar_hdmap", ())) == 3:
            sample.fields["lidar_hdmap"] = np.expand_dims(hdmap, 0)  # its one channel
        self._refuse_nan(sample)

    def _refuse_nan(self, sample: Sample) -> None:
        """This follows `map`, which may have filled the gaps."""
        for key, member in (_MEMBER_OF | {name: name for name in self.mode.fields}).items():
            values: Any = sample.fields.get(key)
            is_float = isinstance(values, np.ndarray | np.number) and values.dtype.kind in "fc"
            if is_float and not np.isfinite(values).all():
                raise BadData(
                    f"{member} would put NaN or infinity into the batch's {key}: mend the clip, "
                    "or replace those values in map="
                )

    def _window(
        self, sample: Sample, place: FileRef, start: int | KeyedRandom, empty: Empty
    ) -> Window:
        cache, mode = self._storage.cache, self.mode
        key = self.key(place)

        def read(npz: Npz) -> Window:
            return read_window(npz, mode, start, empty)

        if self.cache_decoded and (copy := self._unpacked(sample, place, key)):
            try:
                with copy:
                    return read(Npz(copy, False, mode.max_bytes))
            except BadData:  # The source says whether the fault is its own or the copy's.
                cache.discard("decoded", key)
                sample.counts["from_cache"] = 0
        with place.open(self._storage) as extent:
            found = None
            if is_remote(place.path):  # Opening it may have shown that it was replaced.
                key = self.key(place)
            if self._starts_late and not self.thorough:
                found = read_with_restarts(extent, cache, key, mode, self.verify, read)
            if found is None:
                check = self.thorough or (self.verify and not cache.has("verified", key))
                found = read(Npz(extent, check, mode.max_bytes)), check
        window, sample.counts["verified"] = found
        if sample.counts["verified"]:
            cache.mark("verified", key)
        return window

    def _unpacked(self, sample: Sample, place: FileRef, key: object) -> Extent | None:
        """The cache's uncompressed copy of the members needed, made now if there is room."""
        cache, members = self._storage.cache, self.mode.members
        file = cache.get("decoded", key)
        sample.counts["from_cache"] = int(file is not None)
        if file is None and cache.wants("decoded", key):
            with suppress(BadData), place.open(self._storage) as extent:
                archive = Archive(extent)
                stored = all(m.compress_type == zipfile.ZIP_STORED for m in archive.zip.infolist())
                if not stored or not extent.is_on_disk:
                    cache.offer("decoded", key, lambda out: write_packed(archive, out, members))
                    file, sample.counts["verified"] = cache.get("decoded", key), 1
        return LocalExtent(file, cache.folder) if file else None
