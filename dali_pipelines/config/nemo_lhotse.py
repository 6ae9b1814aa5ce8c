"""NeMo's Lhotse `train_ds` block, for a duplex model or for recognition."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dali_pipelines.config.block import ConfigBlock, lookup, unquoted
from dali_pipelines.config.nemo_batching import batching_of
from dali_pipelines.config.nemo_inputs import HARMLESS, mix_of
from dali_pipelines.config.nemo_loader import NemoDuplexLoader, NemoSpeechLoader
from dali_pipelines.config.nemo_manifest import storage_of, text_options
from dali_pipelines.config.telling_apart import DUPLEX_OPTIONS, SPEECH_OPTIONS, are_utterances
from dali_pipelines.duplex.options import (
    DATA_DEFAULTS,
    MODEL_DEFAULTS,
    refuse_other_datasets,
)
from dali_pipelines.engine.base import BaseLoader
from python_ops import arguments
from python_ops.cuts.lhotse.inputs import first_cuts
from python_ops.errors import DataError, redact
from python_ops.storage.paths import expand

_DATASET_NUMBERS = (
    "frame_length",
    "source_sample_rate",
    "aug_by_swap_role",
    "user_channel",
    "agent_channel",
)
_ROLES = ("input_roles", "output_roles")
_DUPLEX_KEYS = {*DUPLEX_OPTIONS, *DATA_DEFAULTS, *MODEL_DEFAULTS, "cut_into_windows_duration"}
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
_ONLY_WITHOUT_LHOTSE = (
    "use_start_end_token", "shuffle_n", "bucketing_strategy", "bucketing_batch_size",
    "shard_manifests", "tarred_shard_strategy", "trim_silence",
)  # fmt: skip
"""Keys that stay in a recipe's block once `use_lhotse` is set, and that NeMo then ignores."""
_NEUTRAL = {
    **dict.fromkeys(("min_tps", "min_tpt", "min_context_speaker_similarity"), -1),
    **dict.fromkeys(("max_tps", "max_tpt", "max_cer"), math.inf),
    "keep": "pass",
}


class MissingTokenizer(ValueError):
    pass


def lhotse_loader(block: ConfigBlock, data: Any, model: Any, train: bool) -> BaseLoader:
    """`data` and `model` are the sections of those names, if the whole config was given."""
    keys = {*block.keys, *(data or ()), *(model or ())}
    refuse_other_datasets(keys)
    keys |= block.overrides.keys()
    options: dict[str, Any] = {"train": train} | block.take_numbers(
        "batch_size", "shuffle", "drop_last", "num_workers", "seed", "min_duration", "max_duration",
        max_batch_duration="batch_duration", channel="channel_selector",
    )  # fmt: skip
    if options.get("min_duration") == -1:
        del options["min_duration"]
    by_field = isinstance(given := options.get("channel"), str) and given not in ("auto", "average")
    channel_field = options.pop("channel") if by_field else None
    # NeMo's DataModule makes all but training finite.
    finite = unquoted(block.take("force_finite")) is True or not (
        train or block.overrides.get("samples_per_epoch")
    )
    mix = mix_of(block, None if "channel" in block.overrides else channel_field)
    is_recognition = _is_for_recognition(block, keys, model, list(mix.sources()))
    options |= _recognition(block, model) if is_recognition else _duplex(block, data, model)
    batching = batching_of(block, options)
    neutral = _NEUTRAL | {"token_equivalent_duration": options.get("frame_length", 0.08)}
    block.finish(_HARMLESS + _ONLY_WITHOUT_LHOTSE * is_recognition, neutral)
    loader = NemoSpeechLoader if is_recognition else NemoDuplexLoader
    return loader(mix, finite, batching, options | block.overrides)


def _is_for_recognition(block: ConfigBlock, keys: set[Any], model: Any, sources: list[Any]) -> bool:
    """By the model if it is given, else by the keys, and else by the data."""
    # A duplex model has its preprocessor within `perception`.
    front = model.get("preprocessor") if model else None
    if isinstance(front, Mapping) and "nemo.collections.asr." in str(lookup(front, "_target_")):
        return True
    rows = [source for source in sources if source.is_rows]
    if keys & _DUPLEX_KEYS or any(source.conversion for source in sources):
        if rows:
            raise ValueError(
                redact(f"{rows[0].label} is speech with no turns. To train a duplex model on it, ")
                + "list it in input_cfg with type: nemo_tarred_to_duplex"
            )
        return False
    if rows or block.overrides.keys() & SPEECH_OPTIONS:
        return True
    return all(are_utterances(_first_cuts(block, source.path)) for source in sources)


def _first_cuts(block: ConfigBlock, path: Any) -> list[dict[str, Any]]:
    first = path.get("cuts") if isinstance(path, Mapping) else path  # a Shar by its fields
    with suppress(ValueError, DataError):  # The loader says what is wrong.
        return first_cuts(storage_of(block), expand("cuts", first)[0])
    return []


def _recognition(block: ConfigBlock, model: Any) -> dict[str, Any]:
    """With Lhotse, NeMo adds no BOS or EOS whatever the block says, and pads with 0."""
    options: dict[str, Any] = {"pad_id": 0, "use_start_end_token": False}
    options |= text_options(block, model) | block.take_numbers("sample_rate")
    if unquoted(block.take("perturb_speed")):
        options["speed"] = 0.9, 1.0, 1.1
    return options


def _duplex(block: ConfigBlock, data: Any, model: Any) -> dict[str, Any]:
    if block.overrides.get("tokenizer") is None:
        raise MissingTokenizer(
            "a duplex config needs the model's tokenizer: from_config(config, tokenizer=...)"
        )
    # NeMo's encoder all-reduces in validation too, so a rank with fewer steps would hang the rest.
    options: dict[str, Any] = {"even_steps": True}
    options |= block.take_numbers(
        source_sample_rate="sample_rate", window="cut_into_windows_duration"
    )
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
    return options


def _speech_to_speech(block: ConfigBlock, data: Any) -> dict[str, Any]:
    """A config does not say which of NeMo's data sets it is for: its training script does."""
    asked = block.overrides.get("target_sample_rate") is not None
    rate = unquoted(block.take("target_sample_rate", lookup(data, "target_sample_rate")))
    if block.overrides.get("audio") is False and not asked:
        return {}
    if asked or (form := block.overrides.get("batch_format")) == "s2s":
        return {"target_sample_rate": rate}
    if rate is not None and form is None:
        warnings.warn(
            "the config has target_sample_rate, but batches will have no target_audio: for a "
            "speech-to-speech model pass batch_format='s2s', and else batch_format='stt'",
            stacklevel=6,
        )
    return {}


def _is_number(key: str, default: Any) -> bool:
    return isinstance(default, int | float) or key == "timestamp_unit"


def _present(section: Any, keys: Any) -> dict[str, Any]:
    return {key: value for key in keys if (value := lookup(section, key)) is not None}
