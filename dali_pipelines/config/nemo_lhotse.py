"""NeMo's Lhotse `train_ds` block, and the duplex settings around it."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from dali_pipelines.config.block import ConfigBlock, lookup, unquoted
from dali_pipelines.config.nemo_batching import batching_of
from dali_pipelines.config.nemo_inputs import HARMLESS, mix_of
from dali_pipelines.config.nemo_loader import NemoDuplexLoader
from dali_pipelines.duplex.loader import DuplexLoader
from dali_pipelines.duplex.options import (
    DATA_DEFAULTS,
    MODEL_DEFAULTS,
    refuse_other_datasets,
    unsupported_dataset,
)
from python_ops import arguments

_DATASET_NUMBERS = (
    "frame_length",
    "source_sample_rate",
    "aug_by_swap_role",
    "user_channel",
    "agent_channel",
)
_ROLES = ("input_roles", "output_roles")
# How NeMo approximates shuffling and bucketing, and settings of features that must be off.
_HARMLESS = (
    "use_lhotse", "is_tarred", "use_bucketing", "num_buckets", "num_cuts_for_bins_estimate",
    "bucket_duration_bins", "bucket_buffer_size", "concurrent_bucketing", "shuffle_buffer_size",
    "bucketing_2d_strict_mode", "cuda_expandable_segments", "pretokenize", *HARMLESS,
    "sampler_fusion", "measure_total_length", "use_multimodal_sampling",
    "noise_snr", "noise_mix_prob", "concatenate_gap_seconds", "concatenate_duration_factor",
    "concatenate_merge_supervisions", "db_norm", "truncate_offset_type",
    "keep_excessive_supervisions", "rir_path", "rir_prob", "pad_direction", "lowpass_prob",
    "lowpass_frequencies_interval", "compression_prob", "compression_level_interval",
    "compression_codecs", "clipping_gain_db", "clipping_normalize", "clipping_oversampling",
    "clipping_prob_hard", "clipping_prob",
)  # fmt: skip
_NEUTRAL = {
    **dict.fromkeys(("min_tps", "min_tpt", "min_context_speaker_similarity"), -1),
    **dict.fromkeys(("max_tps", "max_tpt", "max_cer"), math.inf),
    "keep": "pass",
}


class MissingTokenizer(ValueError):
    pass


def duplex_loader(block: ConfigBlock, data: Any, model: Any, train: bool) -> DuplexLoader:
    """`data` and `model` are the sections of those names, if the whole config was given."""
    _refuse_other_models(block, data, model)
    if block.overrides.get("tokenizer") is None:
        raise MissingTokenizer(
            "a duplex config needs the model's tokenizer: from_config(config, tokenizer=...)"
        )
    # NeMo's encoder all-reduces in validation too, so a rank with fewer steps would hang the rest.
    options: dict[str, Any] = {"train": train, "even_steps": True}
    options |= block.take_numbers(
        "batch_size", "shuffle", "drop_last", "num_workers", "seed", "min_duration", "max_duration",
        max_batch_duration="batch_duration", source_sample_rate="sample_rate",
        channel="channel_selector", window="cut_into_windows_duration",
    )  # fmt: skip
    if options.get("min_duration") == -1:
        del options["min_duration"]
    by_field = isinstance(given := options.get("channel"), str) and given not in ("auto", "average")
    channel_field = options.pop("channel") if by_field else None
    options |= {key: unquoted(value) for key, value in _present(data, _DATASET_NUMBERS).items()}
    options |= _present(data, _ROLES) | block.take_all(*_ROLES)
    options |= block.take_numbers(*_DATASET_NUMBERS)
    for name, section, known in ("cfg", data, DATA_DEFAULTS), ("model_cfg", model, MODEL_DEFAULTS):
        # The other keys come along, without their values, so that a near miss still warns.
        others = dict.fromkeys(
            key for key in section or () if key not in DATA_DEFAULTS | MODEL_DEFAULTS
        )
        options[name] = others | {
            key: unquoted(value) if _is_number(key, known[key]) else value
            for key, value in (_present(section, known) | block.take_all(*known)).items()
        }
        options[name] |= block.overrides.pop(name, None) or {}
    options |= _speech_to_speech(block, data)
    hop = unquoted(block.take("cut_into_windows_hop"))
    if "window" in options and hop not in (None, options["window"]):
        arguments.refuse("cut_into_windows_hop", hop, "None: windows cover their cut once")
    # NeMo's DataModule makes all but training finite.
    finite = unquoted(block.take("force_finite")) is True or not (
        train or block.overrides.get("samples_per_epoch")
    )
    mix = mix_of(block, None if "channel" in block.overrides else channel_field)
    batching = batching_of(block, options)
    block.finish(
        _HARMLESS, _NEUTRAL | {"token_equivalent_duration": options.get("frame_length", 0.08)}
    )
    return NemoDuplexLoader(mix, finite, batching, options | block.overrides)


def _refuse_other_models(block: ConfigBlock, data: Any, model: Any) -> None:
    refuse_other_datasets([*block.keys, *(data or ()), *(model or ())])
    # A duplex model has its preprocessor within `perception`.
    front = model.get("preprocessor") if model else None
    if isinstance(front, Mapping) and "nemo.collections.asr." in str(lookup(front, "_target_")):
        raise unsupported_dataset("model.preprocessor", "speech recognition")


def _speech_to_speech(block: ConfigBlock, data: Any) -> dict[str, Any]:
    """A config does not say which of NeMo's data sets it is for: its training script does."""
    asked = block.overrides.get("target_sample_rate") is not None
    rate = unquoted(block.take("target_sample_rate", lookup(data, "target_sample_rate")))
    if asked or (form := block.overrides.get("batch_format")) == "s2s":
        return {"target_sample_rate": rate}
    if rate is not None and form is None:
        warnings.warn(
            "the config has target_sample_rate, but batches will have no target_audio: for a "
            "speech-to-speech model pass batch_format='s2s', and else batch_format='stt'",
            stacklevel=5,
        )
    return {}


def _is_number(key: str, default: Any) -> bool:
    return isinstance(default, int | float) or key == "timestamp_unit"


def _present(section: Any, keys: Any) -> dict[str, Any]:
    return {key: value for key in keys if (value := lookup(section, key)) is not None}
