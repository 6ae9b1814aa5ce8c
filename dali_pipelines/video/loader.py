"""The public face of the video loader."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, cast, get_args

import numpy as np

from dali_pipelines.common.rows import row_sources
from dali_pipelines.common.text import CHARACTER_DEFAULTS, text_encoder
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
from dali_pipelines.engine.source import Data, Source
from dali_pipelines.video.buckets import Bucket, Buckets
from dali_pipelines.video.kind import MAPPED, VIEWS, VideoKind, VideoStats
from dali_pipelines.video.rows import labels_of, video_catalog
from dali_pipelines.video.sampling import refuse_beside, sampling_of, views_of
from dali_pipelines.video.sound import sound_of
from dali_pipelines.video.transform import VideoTransform, resolved
from python_ops import arguments
from python_ops.rows.manifest import Layout
from python_ops.samples.loading import CollateFn, Map
from python_ops.storage.cache import DEFAULT_MAX_BYTES
from python_ops.text.tokenizers import TokenizerLike
from python_ops.video.dataset import Shape, VideoDataset
from python_ops.video.decoders.route import DecoderName
from python_ops.video.sampling import Pick
from python_ops.video.schema import SCHEMA

_TUPLE_KEYS = ("video", "video_lens", "tokens", "token_lens", "sample_id")


@documents_common_options
@suggests_options
class VideoTextLoader(BaseLoader[Any, VideoStats]):
    """Padded batches of video and transcripts, from a NeMo manifest or WebDataset shards.

    A batch is a tuple of tensors on the device: video (B, T, H, W, 3) uint8 unless `transform` says
    otherwise, its lengths (B,), tokens (B, U) and their lengths (B,), all int64, and with
    `return_sample_id` the rows' numbers (B,) int32. With `return_dict` it is a `VideoBatch`.
    docs/video.md has the details.

    Args:
        manifest_filepath: The rows: manifests in JSON, CSV, TSV or Parquet, a list of dicts, a
            pandas frame, a Hugging Face `Dataset`, video or image files, a folder of videos,
            WebDataset shards, or `Source`s. Paths may be a list, a comma-separated string, a brace
            pattern or a glob. None takes the samples of `tar_filepaths` as the rows.
        columns: The names of the columns of a file with no header. Or a mapping from our names for
            fields to the data's, such as `{"video_filepath": "clip"}`.
        root: Where relative paths start. It may name fields of the row: "/data/{dataset}".
        label_field: The field that gives `batch["label"]`. Whole numbers are kept, and names are
            numbered in sorted order. Every row has the field "folder".
        classes: With `label_field`: the names, in the order of their numbers.
        tokenizer: A SentencePiece model or its path, a Hugging Face tokenizer or its name or
            folder, a NeMo tokenizer, or a dict of language to tokenizer. With neither this nor
            `labels`, `return_dict` gives the raw `text`.
        labels: Characters, in place of a tokenizer.
        text_field: The field of a row that holds its transcript.
        encoding: Of manifests and transcripts that have no BOM, such as "cp1252".
        max_tokens: Cut longer transcripts to this many tokens, start and end tokens included.
        tar_filepaths: Shards that hold the videos, as a list or a pattern.
        min_duration: The shortest row to keep, in seconds, inclusive.
        max_duration: The longest, likewise.
        max_utts: The most rows to keep after that; 0 for all.
        return_sample_id: Add the rows' numbers to a tuple batch.
        return_dict: Give dicts, which also have `text` and room for the user's own fields. None is
            True with `label_field` or `views`.
        fps: Sample the frame on screen at this rate, from the row's offset on.
        num_frames: Sample one frame in each of this many equal parts of the row: the middle one, or
            in training a random one. With `fps`, this many in a window: centred, or in training at
            a random start.
        frame_stride: With `num_frames`: take every so many frames, in such a window. A short row
            repeats its last frame.
        max_frames: Where `fps`, or all frames, would be more, spread this many over the whole row.
        pick: `pick(clip, rng)` returns the numbers of the row's frames to take, in any order.
            `clip` has `times`, `fps`, `size` and the row's `fields`.
        views: Several samples from one decode of each row. In training, so many draws of window
            and crop. Else (windows, crops), spread evenly over the row and its longer side.
        bucket: `bucket(row)` returns the row's `Bucket`, or None to leave it out. A batch holds
            one bucket, which sets its frames, their size and the batch size.
        audio: Add the sound of the frames to a dict batch, from the row's `audio_filepath` or else
            the video's own track.
        sample_rate: With `audio`: its rate.
        audio_cfg: With `audio`: the noise, room, microphone and codec keys of `DuplexLoader`'s cfg.
        augment: Whether `audio_cfg` applies. None is as `train`.
        transform: What to do to the frames.
        decoder: "pyav" decodes on the CPU, and "dali_reader" and "dali_decoder" on NVDEC. On a GPU,
            "auto" is "dali_reader" for each clip from 720p up that it can take, if at least half
            of the frames that have to be decoded are wanted. For every other clip it is "pyav".
        gpu_decode_bytes: The GPU memory that NVDEC's frames may take on their way into the batch.
            More than that is decoded in parts.
        include_end_frame: Add a frame that starts exactly at a row's end, as NeMo does.
        use_start_end_token: Add the tokenizer's BOS and EOS, or apply its template if that has
            other tokens, such as BERT's CLS and SEP. "tokenizer" applies any template.
        parser: With `labels`: how text is normalised, by language or by a function.
        normalize: With `labels`: False leaves the text as it is.
        unk_index: With `labels`: what an unknown character becomes.
        blank_index: With `labels`: an index that is then removed.
        bos_id: With `labels`: a token to begin with.
        eos_id: With `labels`: a token to end with.
        pad_id: The token to pad with. None is the tokenizer's own, or else 0.
        shuffle_n: Shuffle shards, then samples within a window this long. None shuffles all.
        shard_strategy: "scatter" splits the samples over ranks; "replicate" gives each rank all.
    """

    def __init__(
        self,
        manifest_filepath: Data | Iterable[Any] | None,
        *,
        columns: Sequence[str] | Mapping[str, str] | None = None,
        root: Path | None = None,
        label_field: str | None = None,
        classes: Iterable[str] | None = None,
        tokenizer: TokenizerLike | Mapping[str, TokenizerLike] | None = None,
        labels: Iterable[str] | None = None,
        text_field: str = "text",
        encoding: str = "utf-8",
        max_tokens: int | None = None,
        tar_filepaths: Path | Sequence[Path] | None = None,
        min_duration: float | None = None,
        max_duration: float | None = None,
        max_utts: int = 0,
        return_sample_id: bool = False,
        return_dict: bool | None = None,
        fps: float | None = None,
        num_frames: int | None = None,
        frame_stride: int | None = None,
        max_frames: int | None = None,
        pick: Pick | None = None,
        views: int | Sequence[int] | None = None,
        bucket: Callable[[dict[str, Any]], Bucket | None] | None = None,
        audio: bool = False,
        sample_rate: int = 16000,
        audio_cfg: Mapping[str, Any] | None = None,
        augment: bool | None = None,
        transform: VideoTransform | None = None,
        decoder: DecoderName = "auto",
        gpu_decode_bytes: int = 2 * 2**30,
        include_end_frame: bool = False,
        use_start_end_token: bool | Literal["tokenizer"] = True,
        parser: Literal["en", "base", "ru"] | Callable[[str], Any] = "en",
        normalize: bool = True,
        unk_index: int = -1,
        blank_index: int = -1,
        bos_id: int | None = None,
        eos_id: int | None = None,
        pad_id: int | None = None,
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
        plan, storage = settings.plan(shuffle_n, shard_strategy), settings.storage(encoding)
        bounds = arguments.duration_range(min_duration, max_duration)
        max_utts = arguments.integer("max_utts", max_utts)
        sample_ids = arguments.flag("return_sample_id", return_sample_id)
        as_dict = _gives_dicts(return_dict, settings, label_field, views)
        given = [parser, normalize, unk_index, blank_index, bos_id, eos_id, pad_id]
        characters = dict(zip(CHARACTER_DEFAULTS, given, strict=True))
        text = text_encoder(tokenizer, labels, use_start_end_token, max_tokens, as_dict, characters)
        sound = sound_of(audio, sample_rate, audio_cfg, augment, as_dict, settings, storage)

        if not isinstance(transform, VideoTransform | None):
            arguments.refuse("transform", transform, "a VideoTransform")
        applied = resolved(transform or VideoTransform(), settings.train)
        counts = {"fps": fps, "num_frames": num_frames, "max_frames": max_frames}
        if pick is not None:
            if not callable(pick):
                arguments.refuse("pick", pick, "a function of a clip and a random generator")
            refuse_beside("pick", "chooses the frames", frame_stride=frame_stride, **counts)
        buckets = None if bucket is None else Buckets(bucket)
        if buckets:
            sizes = {
                name: getattr(applied, name) for name in ("resize", "short_side", "crop", "cover")
            }
            limits = {"batch_size": batch_size, "max_batch_duration": max_batch_duration}
            refuse_beside("bucket", "sets it for each row", pick=pick, **counts, **sizes, **limits)
        sampling = sampling_of(fps, 1 if buckets else num_frames, frame_stride, max_frames)
        if views is not None and settings.cache_decoded:
            arguments.refuse("cache_decoded", True, "False with views")
        host_reason = MAPPED if settings.map else VIEWS if views is not None else None

        sources = row_sources(manifest_filepath, tar_filepaths, SCHEMA)
        _check_decoder(decoder, sources, host_reason)
        layout, has_budget = Layout.of(SCHEMA, text_field, columns, root), bool(max_batch_duration)
        catalog = video_catalog(sources, storage, layout, bounds, max_utts, has_budget, buckets)
        shapes = buckets.shapes(applied, frame_stride) if buckets else [Shape(sampling, applied)]
        has_window = bool(sampling and sampling.num_frames)
        dataset = VideoDataset(
            catalog=catalog,
            storage=storage,
            text=text,
            sound=sound,
            labels=labels_of(catalog, label_field, classes),
            shapes=shapes,
            pick=pick,
            views=views_of(views, settings.train, has_window, shapes[0].transform),
            fields=settings.fields,
            train=settings.train,
            include_end=arguments.flag("include_end_frame", include_end_frame),
            cache_decoded=settings.cache_decoded,
            max_bytes=settings.max_sample_bytes,
            takes_fields=as_dict,
        )
        self.classes = dataset.labels.classes if dataset.labels else None
        """With `label_field`, the names of the labels 0, 1 and on. None if the data has none."""

        filters: dict[str, Any] = {"min_duration": bounds[0], "max_duration": bounds[1]}
        filters["max_utts"] = max_utts
        if has_budget and sampling and sampling.window:
            filters["num_frames / fps"] = sampling.window
            for part in catalog.sources:  # The budget counts the seconds that the frames span.
                part.durations = np.minimum(cast(np.ndarray, part.durations), sampling.window)
        if buckets:
            filters["bucket"] = buckets.digest(catalog)
            plan = replace(plan, batch_size=None, group_sizes=buckets.batch_sizes)
        keys = None if as_dict else _TUPLE_KEYS[: 4 + sample_ids]
        budget = arguments.integer("gpu_decode_bytes", gpu_decode_bytes, 1)
        kind = VideoKind(dataset, filters, decoder, budget, host_reason, settings.pad, keys)
        super().__init__(kind, settings, plan)

    def get_manifest_sample(self, sample_id: int) -> dict[str, Any]:
        """The manifest row behind an id from `return_sample_id`."""
        if not 0 <= int(sample_id) < len(self.dataset):
            raise IndexError(f"sample id {int(sample_id)} is not below {len(self.dataset)}")
        part, index = self._kind.dataset.catalog.locate(int(sample_id))
        return part.fields(index)


def _gives_dicts(return_dict: Any, settings: Options, label_field: Any, views: Any) -> bool:
    implied = label_field is not None or views is not None
    as_dict = implied if return_dict is None else arguments.flag("return_dict", return_dict)
    if (settings.fields or settings.pad or implied) and not as_dict:
        adding = "label_field or views" if implied else "fields or pad"
        arguments.refuse("return_dict", False, f"True with {adding}, which add keys")
    return as_dict


def _check_decoder(decoder: str, sources: list[Source], host_reason: str | None) -> None:
    arguments.choice("decoder", decoder, get_args(DecoderName))
    if host_reason and decoder in ("dali_reader", "dali_decoder"):
        option = "map, which runs" if host_reason == MAPPED else "views, which are cut"
        arguments.refuse("decoder", decoder, f"'auto' or 'pyav' with {option} on the CPU")
    if decoder == "dali_reader" and any(source.tar_filepaths is not None for source in sources):
        allowed = "'auto', 'dali_decoder' or 'pyav' with tar shards: the reader opens loose files"
        arguments.refuse("decoder", decoder, allowed)
