"""NeMo's video `train_ds` block."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dali_pipelines.config.block import ConfigBlock, lookup, unquoted
from dali_pipelines.config.nemo_inputs import FOR_SPEECH_ROWS
from dali_pipelines.engine.options import Options
from dali_pipelines.engine.source import Source
from dali_pipelines.video.loader import VideoTextLoader
from python_ops.errors import BadData, DataError, blame, redact
from python_ops.rows.manifest import form_of
from python_ops.rows.records import file_records, parse_record
from python_ops.storage.paths import expand
from python_ops.video.schema import SCHEMA

# Audio settings that NeMo's video data sets accept and never use, and choices of order.
_HARMLESS = (
    "sample_rate", "int_values", "trim_silence", "channel_selector", "shard_manifests",
    "bucketing_strategy", "concat_sampling_technique", "concat_sampling_temperature",
)  # fmt: skip
_ROWS_LOOKED_AT = 100
_SPECIAL_IDS = ("unk_index", "blank_index", "bos_id", "eos_id", "pad_id")


def video_loader(block: ConfigBlock, model: Any, train: bool) -> VideoTextLoader:
    _refuse_speech(block)
    options: dict[str, Any] = {"train": train, "include_end_frame": True}
    options |= block.take_numbers(
        "batch_size", "shuffle", "drop_last", "num_workers", "seed", "min_duration", "max_duration",
        "max_utts", "return_sample_id", "use_start_end_token",
    )  # fmt: skip
    if block.overrides.get("audio"):  # Only then does the block's rate mean anything.
        options |= block.take_numbers("sample_rate")
    # NeMo pads with the tokenizer's own id whatever the block says, so only an override counts.
    if block.overrides.get("pad_id") is not None:
        options["pad_id"] = block.overrides["pad_id"]
    characters = block.take_all("labels", "parser") | block.take_numbers(*_SPECIAL_IDS)
    normalize = unquoted(block.take("normalize_transcripts", False))
    if "tokenizer" not in block.overrides and (stored := lookup(model, "tokenizer")):
        if stored.get("type") != "bpe" or not stored.get("dir"):
            raise ValueError("model.tokenizer is no SentencePiece folder: pass tokenizer=")
        options["tokenizer"] = os.path.join(stored["dir"], "tokenizer.model")
    if (block.overrides.get("tokenizer") or options.get("tokenizer")) is None:
        options |= {"labels": characters.get("labels") or lookup(model, "labels")}
        options |= characters | {"normalize": normalize}

    data, tars = block.take("manifest_filepath"), block.take("tarred_audio_filepaths")
    sharding = block.take_numbers("shuffle_n", shard_strategy="tarred_shard_strategy")
    if unquoted(block.take("is_tarred", False)):
        if tars is None:
            raise ValueError("the config has is_tarred, but no tarred_audio_filepaths")
        paths = isinstance(data, list) and not any(isinstance(item, Mapping) for item in data)
        if paths and isinstance(tars, list) and len(data) == len(tars):
            # NeMo's buckets: a manifest for each set of shards, whose members may share names.
            data = [
                Source(manifest, tar_filepaths=shards)
                for manifest, shards in zip(data, tars, strict=True)
            ]
        else:
            options["tar_filepaths"] = tars
        options |= sharding
    block.finish(_HARMLESS)
    return VideoTextLoader(data, **(options | block.overrides))


def _refuse_speech(block: ConfigBlock) -> None:
    """A block for speech recognition has the same keys, so only its first rows give it away."""
    first = block.peek("manifest_filepath")
    while isinstance(first, list | tuple) and first:
        first = first[0]
    name, rows = "manifest_filepath", [first] if isinstance(first, Mapping) else []
    if isinstance(first, str | os.PathLike):
        cache = {k: v for k, v in block.overrides.items() if k in ("cache_dir", "cache_max_bytes")}
        # Whatever else is wrong with the file, the loader says.
        with suppress(BadData, DataError), blame(name := expand(name, first)[0]):
            if form_of([name], SCHEMA) == "manifests":
                _, records = next(file_records(Options(**cache).storage(), name, SCHEMA), ((), []))
                rows = [parse_record(record) for record in records[:_ROWS_LOOKED_AT]]
    paths = {
        key for row in rows for key in row if str(key).startswith(("audio_file", "video_file"))
    }
    if paths and not any(key.startswith("video") for key in paths):
        raise ValueError(redact(f"{name} lists audio and no video. {FOR_SPEECH_ROWS}"))
