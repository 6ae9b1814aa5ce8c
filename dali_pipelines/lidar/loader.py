"""The public face of the LiDAR loader."""

from typing import TYPE_CHECKING, Any

from dali_pipelines.engine.loader import Loader
from dali_pipelines.engine.options import LoaderOptions, Options
from dali_pipelines.engine.source import Source, as_sources, build_catalog
from dali_pipelines.lidar.recipe import LidarRecipe, LidarStats
from python_ops import arguments
from python_ops.lidar.catalog import LidarPart, index_clips
from python_ops.lidar.clip import Mode
from python_ops.storage.paths import expand

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LidarLoader(Loader[dict[str, Any], LidarStats]):
    """Windows of range images from NPZ clips in the processed PAI layout.

    A batch is a dict as LiDARverse's trainers take it, with its tensors on the device.
    docs/lidar.md lists the keys.

    Args:
        root: A folder searched recursively for clips, tar shards of clips, or `Source`s.
        frames: Consecutive sweeps in a sample. The first is random in training, else sweep 0.
        tokenizer: Batches for a tokenizer, in place of those for a diffusion model.
        input_frames: In diffusion mode, sweeps from this one on are -1 in `video`.
        hdmap: In diffusion mode, read the map; else `lidar_hdmap` is all -1.
        boxes: In diffusion mode, add the boxes of moving objects.
        verify: Check a file's CRCs the first time that it is used.
        shuffle_n: Shuffle shards, then samples within a window this long. None shuffles all.
        shard_strategy: "scatter" splits the samples over ranks; "replicate" gives each rank all.
        options: Those of every loader; see docs/loading.md.
    """

    def __init__(
        self,
        root: Any,
        *,
        frames: int = 21,
        tokenizer: bool = False,
        input_frames: int | None = None,
        hdmap: bool = True,
        boxes: bool = True,
        verify: bool = True,
        shuffle_n: int | None = None,
        shard_strategy: str = "scatter",
        **options: "Unpack[LoaderOptions]",
    ) -> None:
        settings = Options.of("LidarLoader", options)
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
        )
        verify = arguments.flag("verify", verify)

        def index(source: Source) -> LidarPart:
            roots = source.path if source.tar_filepaths is None else source.tar_filepaths
            return index_clips(storage, expand("root", roots), dict(source.tags or {}))

        catalog = build_catalog(as_sources("root", root), index)
        super().__init__(
            "lidar", LidarRecipe(catalog, mode, verify, storage, settings), settings, plan
        )
