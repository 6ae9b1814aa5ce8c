"""From clips to LiDARverse's batch."""

import posixpath
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dali_pipelines.engine.options import Options
from dali_pipelines.engine.recipe import Recipe, Turn
from dali_pipelines.engine.runtime import Runtime
from dali_pipelines.engine.stats import Stats
from dali_pipelines.lidar.constants import constants
from dali_pipelines.lidar.graph import SweepGraph
from python_ops.errors import BadData, DataError, blame
from python_ops.lidar.archive import Archive
from python_ops.lidar.boxes import stack_boxes
from python_ops.lidar.catalog import ClipFile, LidarPart
from python_ops.lidar.clip import Mode, Window, read_window, survey_window
from python_ops.lidar.pack import write_packed
from python_ops.lidar.ranges import SWEEP
from python_ops.plan.catalog import Catalog
from python_ops.plan.randomness import KeyedRandom
from python_ops.plan.steps import Draw
from python_ops.storage.extents import Extent, LocalExtent, MemoryExtent
from python_ops.storage.files import Storage

_MOST_RAY_TABLES = 8


@dataclass
class LidarStats(Stats):
    verified: int = 0
    """Samples whose file was read whole, to check its CRCs."""
    from_cache: int = 0


@dataclass
class Sample:
    clip: ClipFile
    tags: Mapping[str, Any]
    rng: KeyedRandom | None
    window: Any = None
    verified: bool = False
    from_cache: bool = False


@dataclass
class Stage:
    samples: list[Sample]
    arrays: dict[str, np.ndarray]


class LidarRecipe(Recipe[Sample, Stage]):
    stats_type = LidarStats
    recheck = False
    """Check CRCs even where that was done before."""

    def __init__(
        self,
        catalog: Catalog[LidarPart],
        mode: Mode,
        verify: bool,
        storage: Storage,
        options: Options,
    ) -> None:
        self.catalog, self.filters = catalog, {}
        self._mode, self._verify, self._storage, self._options = mode, verify, storage, options
        self._tag_names = sorted({name for part in catalog.parts for name in part.tags})
        self._device_rays: dict[tuple[int, int], torch.Tensor] = {}

    def read(self, draw: Draw, turn: Turn, runtime: Runtime) -> Sample:
        part, index = self.catalog.locate(draw.row)
        sample = Sample(part.clip(index), part.tags, draw.rng if self._options.train else None)
        frames, limit = self._mode.frames, self._mode.max_bytes
        if (size := 4 * frames * SWEEP[0] * SWEEP[1]) > limit:
            cause = f"{frames} sweeps take {size} bytes, but max_sample_bytes is {limit}"
            raise DataError(*sample.clip.origin, cause)
        return sample

    def stage(self, samples: list[Sample], runtime: Runtime) -> Stage:
        mode = self._mode
        window = (len(samples), mode.frames, *SWEEP)
        shapes = {"rays": (len(samples), *SWEEP, 3)}
        if runtime.as_on_gpu:
            shapes |= {"ranges": window, "mask": window}
        elif mode.tokenizer:  # DALI's arithmetic is slow on the CPU, so the workers finish the job.
            doubled = (len(samples), mode.frames + 1, *SWEEP)
            shapes |= dict.fromkeys(("video", "recon_target", "loss_mask"), doubled)
        else:
            shapes["video"] = window
        if mode.hdmap:
            shapes["lidar_hdmap"] = window
        dtypes = {"mask": np.uint8}
        return Stage(
            samples, {k: runtime.empty(v, dtypes.get(k, np.float32)) for k, v in shapes.items()}
        )

    def fill(self, stage: Stage, index: int, runtime: Runtime) -> None:
        sample, cache = stage.samples[index], self._storage.cache
        rows = {name: array[index] for name, array in stage.arrays.items()}

        with blame(*sample.clip.origin):
            key = ("lidar", sample.clip.place.identity(self._storage), self._mode.members)
            if self._options.cache_decoded and (copy := self._unpacked(sample, key)):
                try:
                    with copy:
                        given = copy, self._mode, sample.rng, False, b"", rows
                        sample.window = runtime.call(read_window, *given)
                    return
                except BadData:  # The source says whether the fault is its own or the copy's.
                    cache.discard("decoded", key)
                    sample.from_cache = False
            self._from_source(sample, key, rows, runtime)

    def _from_source(self, sample: Sample, key: object, rows: Any, runtime: Runtime) -> None:
        cache, mode, index_key = self._storage.cache, self._mode, (key, self._mode.frames)
        index = cache.get("restarts", index_key) if sample.rng else None
        with (
            LocalExtent(index) if index else MemoryExtent(b"") as known,
            sample.clip.place.open(self._storage) as extent,
        ):
            if self._verify and sample.rng and not (index or cache.full):
                sample.verified = True
                sample.window = runtime.call(survey_window, extent, mode, sample.rng, rows)
                cache.offer("restarts", index_key, lambda out: out.write(sample.window.restarts))
            else:
                due = self._verify and not (index or cache.has("verified", key))
                sample.verified = self.recheck or due
                given = extent, mode, sample.rng, sample.verified, known, rows
                sample.window = runtime.call(read_window, *given)
        if sample.verified:
            cache.open("verified", key, lambda _: None).close()

    def _unpacked(self, sample: Sample, key: object) -> Extent | None:
        """The cache's uncompressed copy of the members needed, made now if there is room."""
        cache = self._storage.cache
        file = cache.get("decoded", key)
        sample.from_cache = file is not None
        if file is None and not cache.full:
            with suppress(BadData), sample.clip.place.open(self._storage) as extent:
                archive = Archive(extent)
                stored = all(m.compress_type == zipfile.ZIP_STORED for m in archive.zip.infolist())
                if not (stored and isinstance(extent, LocalExtent)):
                    cache.offer(
                        "decoded", key, lambda out: write_packed(archive, out, self._mode.members)
                    )
                    file, sample.verified = cache.get("decoded", key), True
        return LocalExtent(file) if file else None

    def finish(self, stage: Stage, stats: LidarStats, runtime: Runtime) -> dict[str, Any]:
        samples, arrays = stage.samples, dict(stage.arrays)
        windows: list[Window] = [sample.window for sample in samples]
        small = {"window_start": np.array([window.start for window in windows], np.int64)}
        for key in windows[0].small:
            values = [window.small[key] for window in windows]
            small[key] = (
                stack_boxes(key, values) if key.startswith("moving_box") else np.stack(values)
            )
        rays = self._rays(arrays.pop("rays"), windows, runtime)
        if runtime.as_on_gpu:
            feeds = {"bits": arrays.pop("ranges").view(np.int32), "mask": arrays.pop("mask")}
            images = runtime.run(SweepGraph(self._mode.tokenizer), feeds)
            if self._mode.tokenizer:
                images["recon_target"] = images["video"].clone()
            images |= runtime.carry(arrays) if arrays else {}
            carried = runtime.carry(small)
        else:
            images = {key: torch.from_numpy(array) for key, array in arrays.items()}
            carried = {key: torch.from_numpy(array) for key, array in small.items()}
        stats.verified = sum(sample.verified for sample in samples)
        stats.from_cache = sum(sample.from_cache for sample in samples)
        stems = [posixpath.splitext(posixpath.basename(s.clip.name))[0] for s in samples]
        return {
            **{name: [sample.tags.get(name) for sample in samples] for name in self._tag_names},
            **{key: tensor.unsqueeze(1) for key, tensor in images.items()},
            **carried,
            **constants(self._mode, len(samples), runtime.device),
            "sensor_ray_directions": rays,
            "clip_name": stems,
            "__key__": list(stems),
            "clip_path": [sample.clip.name for sample in samples],
        }

    def stop(self) -> None:
        self._device_rays.clear()

    def _rays(self, rays: np.ndarray, windows: list[Window], runtime: Runtime) -> torch.Tensor:
        """A table crosses the bus only when it is new."""
        if not runtime.as_on_gpu:
            return torch.from_numpy(rays)
        if len(self._device_rays) > _MOST_RAY_TABLES:
            self._device_rays.clear()
        for window, table in zip(windows, rays, strict=True):
            if window.rays not in self._device_rays:
                self._device_rays[window.rays] = torch.from_numpy(table).to(
                    runtime.device, copy=True
                )
        return torch.stack([self._device_rays[window.rays] for window in windows])
