"""The public face of the video loader."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from dali_pipelines.engine.loader import Loader
from dali_pipelines.engine.options import LoaderOptions, Options
from dali_pipelines.engine.source import Source, as_sources, build_catalog
from dali_pipelines.video.graphs import FrameTransform
from dali_pipelines.video.intake import Intake
from dali_pipelines.video.recipe import VideoRecipe, VideoStats
from dali_pipelines.video.routing import DECODERS
from dali_pipelines.video.transform import VideoTransform
from python_ops import arguments
from python_ops.storage.paths import expand
from python_ops.text.characters import CharacterParser
from python_ops.text.tokenizers import adapt
from python_ops.video.catalog import VideoPart, index_video
from python_ops.video.transcripts import TranscriptEncoder

if TYPE_CHECKING:
    from typing_extensions import Unpack

_CHARACTER_DEFAULTS = {
    "parser": "en",
    "normalize": True,
    "unk_index": -1,
    "blank_index": -1,
    "bos_id": None,
    "eos_id": None,
    "pad_id": 0,
}


class VideoTextLoader(Loader[tuple[torch.Tensor, ...], VideoStats]):
    """Padded batches of video and transcripts, from a NeMo manifest or WebDataset shards.

    A batch is a tuple of tensors on the device: video (B, T, H, W, 3) uint8 unless `transform` says
    otherwise, its lengths (B,), tokens (B, U) and their lengths (B,), all int64, and with
    `return_sample_id` the rows' numbers (B,) int32. docs/video.md has the details.

    Args:
        manifest_filepath: A path, a list, a comma-separated string, a brace pattern, or `Source`s.
            None takes the samples of `tar_filepaths` as the rows.
        tokenizer: A SentencePiece model or its path, a Hugging Face or NeMo tokenizer, or a dict
            of language to tokenizer.
        labels: Characters, in place of a tokenizer. `parser`, `normalize`, `unk_index`,
            `blank_index`, `bos_id`, `eos_id` and `pad_id` belong to it.
        tar_filepaths: Shards that hold the videos, as a list or a pattern.
        min_duration: With `max_duration`, inclusive bounds in seconds on the rows kept.
        max_utts: The most rows to keep after that; 0 for all.
        decoder: "auto", "dali_reader", "dali_decoder" or "pyav".
        include_end_frame: Add a frame that starts exactly at a row's end, as NeMo does.
        use_start_end_token: Add the tokenizer's BOS and EOS.
        shuffle_n: Shuffle shards, then samples within a window this long. None shuffles all.
        shard_strategy: "scatter" splits the samples over ranks; "replicate" gives each rank all.
        options: Those of every loader; see docs/loading.md.
    """

    def __init__(
        self,
        manifest_filepath: Any,
        *,
        tokenizer: Any = None,
        labels: Iterable[str] | None = None,
        tar_filepaths: Any = None,
        min_duration: float | None = None,
        max_duration: float | None = None,
        max_utts: int = 0,
        return_sample_id: bool = False,
        transform: VideoTransform | None = None,
        decoder: str = "auto",
        include_end_frame: bool = False,
        use_start_end_token: bool = True,
        parser: str | Callable[[str], Any] = "en",
        normalize: bool = True,
        unk_index: int = -1,
        blank_index: int = -1,
        bos_id: int | None = None,
        eos_id: int | None = None,
        pad_id: int = 0,
        shuffle_n: int | None = None,
        shard_strategy: str = "scatter",
        **options: "Unpack[LoaderOptions]",
    ) -> None:
        settings = Options.of("VideoTextLoader", options)
        plan, storage = settings.plan(shuffle_n, shard_strategy), settings.storage()
        bounds = arguments.duration_range(min_duration, max_duration)
        max_utts = arguments.integer("max_utts", max_utts)
        sample_ids = arguments.flag("return_sample_id", return_sample_id)
        include_end = arguments.flag("include_end_frame", include_end_frame)
        if not isinstance(transform, VideoTransform | None):
            arguments.refuse("transform", transform, "a VideoTransform")
        given = [parser, normalize, unk_index, blank_index, bos_id, eos_id, pad_id]
        characters = dict(zip(_CHARACTER_DEFAULTS, given, strict=True))
        text = _text_encoder(tokenizer, labels, use_start_end_token, characters)
        sources = as_sources("manifest_filepath", manifest_filepath, tar_filepaths)
        _check_decoder(decoder, sources, settings)
        taken = 0

        def index(source: Source) -> VideoPart:
            nonlocal taken
            part = index_video(
                storage,
                [] if source.path is None else expand("manifest_filepath", source.path),
                []
                if source.tar_filepaths is None
                else expand("tar_filepaths", source.tar_filepaths),
                dict(source.tags or {}),
                bounds=bounds,
                most=max_utts - taken if max_utts else None,
                needs_durations=settings.max_batch_duration is not None,
            )
            taken += part.count * (
                source.weight is None
            )  # In a mix, each source has its own limit.
            return part

        catalog = build_catalog(sources, index)
        treatment = FrameTransform.of(transform or VideoTransform(), settings.train)
        intake = Intake(catalog, storage, settings, text, treatment, decoder, include_end)
        filters = {"min_duration": bounds[0], "max_duration": bounds[1], "max_utts": max_utts}
        super().__init__("video", VideoRecipe(intake, filters, sample_ids), settings, plan)

    def get_manifest_sample(self, sample_id: int) -> dict[str, Any]:
        """The manifest row behind an id from `return_sample_id`."""
        if not 0 <= int(sample_id) < len(self.dataset):
            raise IndexError(f"sample id {int(sample_id)} is not below {len(self.dataset)}")
        part, index = self._recipe.catalog.locate(int(sample_id))
        return part.fields(index)


def _text_encoder(
    tokenizer: Any, labels: Any, start_end: bool, characters: dict[str, Any]
) -> TranscriptEncoder:
    arguments.flag("use_start_end_token", start_end)
    if tokenizer is not None:
        if labels is not None:
            arguments.refuse("labels", labels, "None when a tokenizer is given")
        for name, default in _CHARACTER_DEFAULTS.items():
            if characters[name] != default:
                arguments.refuse(name, characters[name], "left out when a tokenizer is given")
        adapted = adapt(tokenizer)
        ends = (adapted.bos, adapted.eos) if start_end else (None, None)
        return TranscriptEncoder(adapted, *ends, adapted.pad or 0)
    bos, eos, pad = (characters.pop(name) for name in ("bos_id", "eos_id", "pad_id"))
    if abs(arguments.integer("pad_id", pad, None)) > 2**24:  # DALI pads with a float32.
        arguments.refuse("pad_id", pad, "at most 2**24 in size")
    return TranscriptEncoder(
        None if labels is None else CharacterParser(labels, **characters),
        None if bos is None else arguments.integer("bos_id", bos),
        None if eos is None else arguments.integer("eos_id", eos),
        int(pad),
    )


def _check_decoder(decoder: str, sources: list[Source], settings: Options) -> None:
    arguments.choice("decoder", decoder, DECODERS)
    conflicts = {
        "tar shards": any(source.tar_filepaths is not None for source in sources),
        "max_batch_duration": settings.max_batch_duration is not None,
        "cache_decoded": settings.cache_decoded,
    }
    for name, present in conflicts.items():
        if present and decoder == "dali_reader":
            reason = "DALI's reader decodes loose files, in batches of a fixed size"
            arguments.refuse(
                "decoder", decoder, f"'auto', 'dali_decoder' or 'pyav' with {name}: {reason}"
            )
