"""NeMo's `train_ds` block with a manifest of video or speech, where it does not use Lhotse."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dali_pipelines.config.block import ConfigBlock, lookup, unquoted
from dali_pipelines.config.telling_apart import are_speech, lists_speech
from dali_pipelines.engine.options import Options
from dali_pipelines.engine.source import Source
from dali_pipelines.speech.loader import SpeechLoader
from dali_pipelines.video.loader import VideoTextLoader
from python_ops.errors import DataError
from python_ops.storage.files import Storage
from python_ops.storage.paths import expand

# Choices of order, and settings of features that must be off.
_HARMLESS = (
    "shard_manifests", "bucketing_strategy", "concat_sampling_technique",
    "concat_sampling_temperature",
)  # fmt: skip
_UNUSED_FOR_VIDEO = ("sample_rate", "int_values", "trim_silence", "channel_selector")
_SPECIAL_IDS = ("unk_index", "blank_index", "bos_id", "eos_id", "pad_id")


def video_loader(block: ConfigBlock, model: Any, train: bool) -> VideoTextLoader:
    data, options = _data_and_options(block, model, train)
    if block.overrides.get("audio"):  # Only then does the block's rate mean anything.
        options |= block.take_numbers("sample_rate")
    block.finish(_HARMLESS + _UNUSED_FOR_VIDEO)
    options["include_end_frame"] = True
    return VideoTextLoader(data, **(options | block.overrides))


def speech_loader(block: ConfigBlock, model: Any, train: bool) -> SpeechLoader:
    data, options = _data_and_options(block, model, train)
    options |= block.take_numbers("sample_rate", channel="channel_selector")
    block.finish(_HARMLESS)
    return SpeechLoader(data, **(options | block.overrides))


def names_speech(block: ConfigBlock) -> bool:
    """Whether the block's first manifest lists audio and no video."""
    first = block.peek("manifest_filepath")
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, str | os.PathLike):
        with suppress(DataError):  # The loader says what is wrong.
            return lists_speech(storage_of(block), expand("manifest_filepath", first)[0])
    return are_speech([first])


def storage_of(block: ConfigBlock) -> Storage:
    """For a look at the data before there is a loader."""
    cache = {k: v for k, v in block.overrides.items() if k in ("cache_dir", "cache_max_bytes")}
    return Options(**cache).storage(block.overrides.get("encoding", "utf-8"))


def text_options(block: ConfigBlock, model: Any) -> dict[str, Any]:
    """The model's tokenizer, unless one is among the overrides; or else the labels."""
    options = {}
    # NeMo pads with the tokenizer's own id whatever the block says, so only an override counts.
    if block.overrides.get("pad_id") is not None:
        options["pad_id"] = block.overrides["pad_id"]
    characters = block.take_all("labels", "parser") | block.take_numbers(*_SPECIAL_IDS)
    normalize = unquoted(block.take("normalize_transcripts", False))
    if "tokenizer" not in block.overrides and (stored := lookup(model, "tokenizer")):
        options["tokenizer"] = _tokenizer(stored)
    if (block.overrides.get("tokenizer") or options.get("tokenizer")) is None:
        options |= {"labels": characters.get("labels") or lookup(model, "labels")}
        options |= characters | {"normalize": normalize}
    return options


def _tokenizer(stored: Any) -> Any:
    if stored.get("type") == "agg" and isinstance(stored.get("langs"), Mapping):
        return {lang: _tokenizer(each) for lang, each in stored["langs"].items()}
    if stored.get("type") != "bpe" or not stored.get("dir"):
        raise ValueError("model.tokenizer is no SentencePiece folder: pass tokenizer=")
    return os.path.join(stored["dir"], "tokenizer.model")


def _data_and_options(block: ConfigBlock, model: Any, train: bool) -> tuple[Any, dict[str, Any]]:
    options: dict[str, Any] = {"train": train} | text_options(block, model)
    options |= block.take_numbers(
        "batch_size", "shuffle", "drop_last", "num_workers", "seed", "min_duration", "max_duration",
        "max_utts", "return_sample_id", "use_start_end_token",
    )  # fmt: skip
    data, tars = block.take("manifest_filepath"), block.take("tarred_audio_filepaths")
    sharding = block.take_numbers("shuffle_n", shard_strategy="tarred_shard_strategy")
    if not unquoted(block.take("is_tarred", False)):
        return data, options
    if tars is None:
        raise ValueError("the config has is_tarred, but no tarred_audio_filepaths")
    paths = isinstance(data, list) and not any(isinstance(item, Mapping) for item in data)
    if paths and isinstance(tars, list) and len(data) == len(tars):
        # NeMo's buckets: a manifest for each set of shards, whose members may share names.
        pairs = zip(data, tars, strict=True)
        return [Source(rows, tar_filepaths=shards) for rows, shards in pairs], options | sharding
    return data, options | sharding | {"tar_filepaths": tars}
