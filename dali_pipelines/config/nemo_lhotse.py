"""NeMo's Lhotse `train_ds` block, and the duplex settings around it."""

import math
from typing import Any

from dali_pipelines.config.block import Block, lookup
from dali_pipelines.config.nemo_inputs import sources_of
from dali_pipelines.duplex.loader import DuplexLoader
from python_ops.duplex.config import DATA_DEFAULTS, MODEL_DEFAULTS

_DATASET_KEYS = (
    "frame_length",
    "source_sample_rate",
    "input_roles",
    "output_roles",
    "aug_by_swap_role",
)
# How NeMo approximates shuffling and bucketing, and settings of features that must be off.
_HARMLESS = (
    "use_lhotse", "is_tarred", "use_bucketing", "num_buckets", "num_cuts_for_bins_estimate",
    "bucket_duration_bins", "bucket_buffer_size", "concurrent_bucketing", "shuffle_buffer_size",
    "bucketing_2d_strict_mode", "shard_seed", "max_open_streams", "cuda_expandable_segments",
    "force_finite", "force_map_dataset", "force_iterable_dataset", "pretokenize", "lang_field",
    "sampler_fusion", "measure_total_length", "use_multimodal_sampling", "target_sample_rate",
    "noise_snr", "noise_mix_prob", "concatenate_gap_seconds", "concatenate_duration_factor",
    "concatenate_merge_supervisions", "db_norm", "truncate_offset_type", "cut_into_windows_hop",
    "keep_excessive_supervisions", "rir_path", "rir_prob", "pad_direction", "lowpass_prob",
    "lowpass_frequencies_interval", "compression_prob", "compression_level_interval",
    "compression_codecs", "clipping_gain_db", "clipping_normalize", "clipping_oversampling",
    "clipping_prob_hard", "clipping_prob",
)  # fmt: skip
_NEUTRAL = {
    **dict.fromkeys(("min_tps", "min_tpt", "min_context_speaker_similarity"), -1),
    **dict.fromkeys(("max_tps", "max_tpt", "max_cer"), math.inf),
    "keep": "pass",
    "text_field": "text",
    "reweight_temperature": 1,
}


class MissingTokenizer(ValueError):
    pass


def duplex_loader(block: Block, data: Any, model: Any, train: bool) -> DuplexLoader:
    """`data` and `model` are the sections of those names, if the whole config was given."""
    if block.overrides.get("tokenizer") is None:
        raise MissingTokenizer(
            "a duplex config needs the model's tokenizer: from_config(config, tokenizer=...)"
        )
    options: dict[str, Any] = {"train": train}
    options |= block.take_all(
        "batch_size", "shuffle", "drop_last", "num_workers", "seed", "min_duration", "max_duration",
        max_batch_duration="batch_duration", source_sample_rate="sample_rate",
        channel="channel_selector",
    )  # fmt: skip
    if options.get("min_duration") == -1:
        del options["min_duration"]
    options |= _present(data, _DATASET_KEYS) | block.take_all(*_DATASET_KEYS)
    for name, section, known in ("cfg", data, DATA_DEFAULTS), ("model_cfg", model, MODEL_DEFAULTS):
        # The other keys come along, without their values, so that a near miss still warns.
        others = dict.fromkeys(
            key for key in section or () if key not in DATA_DEFAULTS | MODEL_DEFAULTS
        )
        options[name] = others | _present(section, known) | block.take_all(*known)
        options[name] |= block.overrides.pop(name, None) or {}
    sources = sources_of(block)
    block.finish(
        _HARMLESS, _NEUTRAL | {"token_equivalent_duration": options.get("frame_length", 0.08)}
    )
    return DuplexLoader(sources, **(options | block.overrides))


def _present(section: Any, keys: Any) -> dict[str, Any]:
    return {key: value for key in keys if (value := lookup(section, key)) is not None}
