"""The public face of the video loader."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, cast, get_args

import numpy as np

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
from dali_pipelines.video.kind import VideoKind, VideoStats
from dali_pipelines.video.rows import video_catalog, video_sources
from dali_pipelines.video.sound import sound_of
from dali_pipelines.video.text import CHARACTER_DEFAULTS, text_encoder
from dali_pipelines.video.transform import VideoTransform, resolved
from python_ops import arguments
from python_ops.samples.loading import CollateFn, Map
from python_ops.storage.cache import DEFAULT_MAX_BYTES
from python_ops.text.tokenizers import TokenizerLike
from python_ops.video.dataset import VideoDataset
from python_ops.video.decoders.route import DecoderName
from python_ops.video.sampling import Sampling

_TUPLE_KEYS = ("video", "video_lens", "tokens", "token_lens", "sample_id")
_MOST_FPS, _MOST_FRAMES = 1000, 1_000_000


@documents_common_options
@suggests_options
class VideoTextLoader(BaseLoader[Any, VideoStats]):
    """Padded batches of video and transcripts, from a NeMo manifest or WebDataset shards.

    A batch is a tuple of tensors on the device: video (B, T, H, W, 3) uint8 unless `transform` says
    otherwise, its lengths (B,), tokens (B, U) and their lengths (B,), all int64, and with
    `return_sample_id` the rows' numbers (B,) int32. With `return_dict` it is a `VideoBatch`.
    docs/video.md has the details.

    Args:
        manifest_filepath: The rows: manifests in JSON lines, CSV or TSV, a list of dicts, video
            files, WebDataset shards, or `Source`s. Paths may be a list, a comma-separated string,
            a brace pattern or a glob. None takes the samples of `tar_filepaths` as the rows.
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
        return_dict: Give dicts, which also have `text` and room for the user's own fields.
        fps: Sample the frame on screen at this rate, from the row's offset on.
        num_frames: Sample one frame in each of this many equal parts of the row: the middle one, or
            in training a random one. With `fps`, this many in a window: centred, or in training at
            a random start.
        audio: Add the sound of the frames to a dict batch, from the row's `audio_filepath` or else
            the video's own track.
        sample_rate: With `audio`: its rate.
        audio_cfg: With `audio`: the noise, room, microphone and codec keys of `DuplexLoader`'s cfg.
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
        pad_id: The token to pad with. Left out, it is the tokenizer's own, or else 0.
        shuffle_n: Shuffle shards, then samples within a window this long. None shuffles all.
        shard_strategy: "scatter" splits the samples over ranks; "replicate" gives each rank all.
    """

    def __init__(
        self,
        manifest_filepath: Data | Sequence[Mapping[str, Any]] | None,
        *,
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
        return_dict: bool = False,
        fps: float | None = None,
        num_frames: int | None = None,
        audio: bool = False,
        sample_rate: int = 16000,
        audio_cfg: Mapping[str, Any] | None = None,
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
        pad_id: int = CHARACTER_DEFAULTS["pad_id"],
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
    ) -> None:
        settings = Options.of(locals())
        plan, storage = settings.plan(shuffle_n, shard_strategy), settings.storage(encoding)
        bounds = arguments.duration_range(min_duration, max_duration)
        max_utts = arguments.integer("max_utts", max_utts)
        sample_ids = arguments.flag("return_sample_id", return_sample_id)
        as_dict = arguments.flag("return_dict", return_dict)
        if (settings.fields or settings.pad) and not as_dict:
            arguments.refuse("return_dict", False, "True with fields or pad, which add keys")
        include_end = arguments.flag("include_end_frame", include_end_frame)
        if not isinstance(transform, VideoTransform | None):
            arguments.refuse("transform", transform, "a VideoTransform")
        given = [parser, normalize, unk_index, blank_index, bos_id, eos_id, pad_id]
        characters = dict(zip(CHARACTER_DEFAULTS, given, strict=True))
        text = text_encoder(tokenizer, labels, use_start_end_token, max_tokens, as_dict, characters)
        sound = sound_of(audio, sample_rate, audio_cfg, as_dict, settings, storage)
        sources = video_sources(manifest_filepath, tar_filepaths)
        sampling = _sampling(fps, num_frames)
        _check_decoder(decoder, sources, settings)
        has_budget = settings.max_batch_duration is not None
        catalog = video_catalog(sources, storage, bounds, max_utts, has_budget, text_field)
        dataset = VideoDataset(
            catalog,
            storage,
            text,
            sound,
            resolved(transform or VideoTransform(), settings.train),
            sampling,
            settings.fields,
            settings.train,
            include_end,
            settings.cache_decoded,
            settings.max_sample_bytes,
            as_dict,
        )
        filters = {"min_duration": bounds[0], "max_duration": bounds[1], "max_utts": max_utts}
        if has_budget and sampling and sampling.window:
            filters["num_frames / fps"] = sampling.window
            for part in catalog.sources:  # The budget counts the seconds that the frames span.
                part.durations = np.minimum(cast(np.ndarray, part.durations), sampling.window)
        keys = None if as_dict else _TUPLE_KEYS[: 4 + sample_ids]
        budget = arguments.integer("gpu_decode_bytes", gpu_decode_bytes, 1)
        kind = VideoKind(dataset, filters, decoder, budget, settings.map is not None, keys)
        super().__init__(kind, settings, plan)

    def get_manifest_sample(self, sample_id: int) -> dict[str, Any]:
        """The manifest row behind an id from `return_sample_id`."""
        if not 0 <= int(sample_id) < len(self.dataset):
            raise IndexError(f"sample id {int(sample_id)} is not below {len(self.dataset)}")
        part, index = self._kind.dataset.catalog.locate(int(sample_id))
        return part.fields(index)


def _sampling(fps: Any, count: Any) -> Sampling | None:
    if fps is not None:
        fps = arguments.number("fps", arguments.positive("fps", fps), 0, _MOST_FPS)
    if count is not None:
        count = arguments.integer("num_frames", count, 1, _MOST_FRAMES)
    return Sampling(fps, count) if fps or count else None


def _check_decoder(decoder: str, sources: list[Source], settings: Options) -> None:
    arguments.choice("decoder", decoder, get_args(DecoderName))
    if settings.map and decoder in ("dali_reader", "dali_decoder"):
        arguments.refuse("decoder", decoder, "'auto' or 'pyav' with map, which runs on the CPU")
    if decoder == "dali_reader" and any(source.tar_filepaths is not None for source in sources):
        allowed = "'auto', 'dali_decoder' or 'pyav' with tar shards: the reader opens loose files"
        arguments.refuse("decoder", decoder, allowed)
