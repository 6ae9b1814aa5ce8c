"""NeMo's video `train_ds` block."""

import os
from collections.abc import Mapping
from typing import Any

from dali_pipelines.config.block import Block, lookup
from dali_pipelines.engine.source import Source
from dali_pipelines.video.loader import VideoTextLoader

# Audio settings that NeMo's video data sets accept and never use, and choices of order.
_HARMLESS = (
    "sample_rate", "int_values", "trim_silence", "channel_selector", "shard_manifests",
    "bucketing_strategy", "concat_sampling_technique", "concat_sampling_temperature",
)  # fmt: skip
_CHARACTER_KEYS = ("labels", "parser", "unk_index", "blank_index", "bos_id", "eos_id", "pad_id")


def video_loader(block: Block, model: Any, train: bool) -> VideoTextLoader:
    options: dict[str, Any] = {"train": train, "include_end_frame": True}
    options |= block.take_all(
        "batch_size", "shuffle", "drop_last", "num_workers", "seed", "min_duration", "max_duration",
        "max_utts", "return_sample_id", "use_start_end_token",
    )  # fmt: skip
    if block.overrides.get("audio"):  # Only then does the block's rate mean anything.
        options |= block.take_all("sample_rate")
    # NeMo pads with the tokenizer's own id whatever the block says, so only an override counts.
    if block.overrides.get("pad_id") is not None:
        options["pad_id"] = block.overrides["pad_id"]
    characters = block.take_all(*_CHARACTER_KEYS)
    normalize = block.take("normalize_transcripts", False)
    if "tokenizer" not in block.overrides and (stored := lookup(model, "tokenizer")):
        if stored.get("type") != "bpe" or not stored.get("dir"):
            raise ValueError("model.tokenizer is no SentencePiece folder: pass tokenizer=")
        options["tokenizer"] = os.path.join(stored["dir"], "tokenizer.model")
    if (block.overrides.get("tokenizer") or options.get("tokenizer")) is None:
        options |= {"labels": characters.get("labels") or lookup(model, "labels")}
        options |= characters | {"normalize": normalize}

    data, tars = block.take("manifest_filepath"), block.take("tarred_audio_filepaths")
    sharding = block.take_all("shuffle_n", shard_strategy="tarred_shard_strategy")
    if block.take("is_tarred", False):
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
