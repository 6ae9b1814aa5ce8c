"""NeMo's `cfg` and `model_cfg`, checked once."""

import difflib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from python_ops.augment.degradation import DEGRADATION_DEFAULTS
from python_ops.settings import Settings

DATA_DEFAULTS = {
    "word_align_position": "left",
    "prepend_word_space": True,
    "timestamp_unit": None,
    "use_word_alignments": False,
    "add_mcq_val_prompt": False,
    "early_interruption_prob": 0,
    "early_interruption_overlap_tokens": 13,
    "force_use_noise_augmentation": False,
    **DEGRADATION_DEFAULTS,
}
MODEL_DEFAULTS = {
    "predict_user_text": False,
    "force_align_user_text": False,
    "force_align_model": "facebook/wav2vec2-base-960h",
    "force_align_device": None,
}
_OTHER_DATASETS = {
    "EAR-TTS (DuplexEARTTSDataset)": (
        "audio_prompt_duration", "add_audio_prompt", "add_audio_prompt_after_description",
        "add_text_bos_and_eos_in_each_turn", "p_drop_description", "ignore_data_system_prompt",
        "num_delay_speech_tokens", "tts_config",
    ),
    "SALM (SALMDataset)": ("audio_locator_tag",),
}  # fmt: skip
"""NeMo's data sets that read the same cuts and make other batches, with keys that only they use."""


def refuse_other_datasets(keys: Iterable[Any]) -> None:
    present = set(keys)
    for dataset, telling in _OTHER_DATASETS.items():
        if found := [key for key in telling if key in present]:
            raise unsupported_dataset(", ".join(found), dataset)


def unsupported_dataset(evidence: str, dataset: str) -> ValueError:
    return ValueError(
        f"the config has {evidence}, so it is for NeMo's {dataset}, whose batches are not made "
        "here: only those of DuplexSTTDataset and DuplexS2SDataset are. To load with another "
        "data set, give it to dali_pipelines.Loader"
    )


def settings_of(name: str, given: Any, defaults: dict[str, Any], elsewhere: Mapping) -> Settings:
    """The known keys of one mapping. Users pass whole configs, so other keys are allowed."""
    settings = Settings(name, given, defaults)
    refuse_other_datasets(settings.others)
    for key in settings.others:
        if key in DATA_DEFAULTS | MODEL_DEFAULTS:
            if key not in elsewhere:
                warnings.warn(f"{key!r} has no effect in {name}", stacklevel=4)
        elif close := difflib.get_close_matches(str(key), defaults, 1, 0.85):
            warnings.warn(f"{name} has the key {key!r}: was {close[0]!r} meant?", stacklevel=4)
    return settings
