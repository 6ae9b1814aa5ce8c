"""The public face of the LiDAR loader."""

from collections.abc import Mapping, Sequence

from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.options import (
    DEFAULT_SAMPLE_BYTES,
    Device,
    OnError,
    Options,
    Path,
    ShardStrategy,
    WorkerType,
    documents_common_options,
)
from dali_pipelines.engine.signatures import suggests_options
from dali_pipelines.engine.source import Data, Source, as_sources, build_catalog
from dali_pipelines.lidar.kind import LidarBatch, LidarKind, LidarStats
from python_ops import arguments
from python_ops.lidar.catalog import LidarRows, index_clips
from python_ops.lidar.clip import Mode
from python_ops.lidar.dataset import LidarDataset
from python_ops.lidar.survey import group_by_grid, survey
from python_ops.samples.loading import CollateFn, Map
from python_ops.storage.cache import DEFAULT_MAX_BYTES
from python_ops.storage.paths import expand

_MOST_SWEEPS = 10**6


@documents_common_options
@suggests_options
class LidarLoader(BaseLoader[LidarBatch, LidarStats]):
    """Windows of range images from NPZ clips in the processed PAI layout.

    A batch is a dict as LiDARverse's trainers take it, with its tensors on the device.
    docs/lidar.md lists the keys.

    Args:
        root: A folder searched recursively for clips, tar shards of clips, or `Source`s.
        frames: Sweeps in a sample. The first is random in training, else sweep 0.
        frame_stride: 2 takes every second sweep, with the poses, boxes and `fps` to match.
        hop: Make a sample of every window that starts at a multiple of this many sweeps.
        any_sensor: Take the grid, range bounds, rate and sensor id from each clip. A batch then
            holds one grid.
        tokenizer: Batches for a tokenizer, in place of those for a diffusion model.
        input_frames: In diffusion mode, sweeps from this one on are -1 in `video`.
        hdmap: In diffusion mode, read the map; else `lidar_hdmap` is all -1.
        boxes: In diffusion mode, add the boxes of moving objects.
        verify: Check a file's CRCs the first time that it is used.
        shuffle_n: Shuffle shards, then samples within a window this long. None shuffles all.
        shard_strategy: "scatter" splits the samples over ranks; "replicate" gives each rank all.
    """

    def __init__(
        self,
        root: Data,
        *,
        frames: int = 21,
        frame_stride: int = 1,
        hop: int | None = None,
        any_sensor: bool = False,
        tokenizer: bool = False,
        input_frames: int | None = None,
        hdmap: bool = True,
        boxes: bool = True,
        verify: bool = True,
        shuffle_n: int | None = None,
        shard_strategy: ShardStrategy = "scatter",
        batch_size: int | None = None,
        max_batch_duration: float | None = None,
        train: bool = True,
        shuffle: bool | None = None,
        even_steps: bool | None = None,
        seed: int = 0,
        drop_last: bool = False,
        samples_per_epoch: int | None = None,
        map: Map | None = None,
        collate_fn: CollateFn | None = None,
        fields: Sequence[str] | None = None,
        pad: Mapping[str, float] | None = None,
        device: Device = "auto",
        num_workers: int | None = None,
        worker_type: WorkerType = "auto",
        prefetch: int = 2,
        timeout: float | None = None,
        global_rank: int | None = None,
        world_size: int | None = None,
        on_error: OnError = "raise",
        max_errors: int = 100,
        max_sample_bytes: int = DEFAULT_SAMPLE_BYTES,
        cache_dir: Path | None = None,
        cache_max_bytes: int = DEFAULT_MAX_BYTES,
        cache_decoded: bool = False,
        index_dir: Path | None = None,
    ) -> None:
        settings = Options.of(locals())
        if settings.max_batch_duration is not None:
            budget = settings.max_batch_duration
            arguments.refuse("max_batch_duration", budget, "None: all windows are equally long")
        plan, storage = settings.plan(shuffle_n, shard_strategy), settings.storage()
        frames = visible = arguments.integer("frames", frames, 1)
        diffusion = not arguments.flag("tokenizer", tokenizer)
        if input_frames is not None:
            visible = arguments.integer("input_frames", input_frames)
            if visible > frames or (visible < frames and not diffusion):
                allowed = f"at most frames={frames}" if diffusion else "None in tokenizer mode"
                arguments.refuse("input_frames", input_frames, allowed)
        mode = Mode(
            frames,
            not diffusion,
            visible,
            arguments.flag("hdmap", hdmap) and diffusion,
            arguments.flag("boxes", boxes) and diffusion,
            settings.max_sample_bytes,
            settings.fields,
            arguments.integer("frame_stride", frame_stride, 1, _MOST_SWEEPS),
            arguments.flag("any_sensor", any_sensor),
        )
        hop = None if hop is None else arguments.integer("hop", hop, 1, _MOST_SWEEPS)
        verify = arguments.flag("verify", verify)

        def index(source: Source) -> LidarRows:
            roots = source.path if source.tar_filepaths is None else source.tar_filepaths
            part = index_clips(storage, expand("root", roots), dict(source.tags or {}))
            if hop or mode.any_sensor:
                survey(part, storage, mode.span, hop)
            return part

        catalog = build_catalog(as_sources("root", root), index)
        if mode.any_sensor:
            group_by_grid(catalog.sources)
        dataset = LidarDataset(
            catalog, storage, mode, settings.train, verify, settings.cache_decoded
        )
        super().__init__(LidarKind(dataset, {"hop": hop} if hop else {}, {}), settings, plan)
