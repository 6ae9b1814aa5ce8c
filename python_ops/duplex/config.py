"""NeMo's `cfg` and `model_cfg`, checked once."""

import difflib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from python_ops import arguments
from python_ops.audio.bank import Bank
from python_ops.audio.codecs import DEFAULT_SETTINGS, Codec, parse_codec

if TYPE_CHECKING:
    from python_ops.audio.noise import Noise
    from python_ops.audio.response import Response

    _Stage = tuple[str, Noise | Response]

DATA_DEFAULTS = {
    "word_align_position": "left",
    "prepend_word_space": True,
    "timestamp_unit": None,
    "add_mcq_val_prompt": False,
    "early_interruption_prob": 0,
    "early_interruption_overlap_tokens": 13,
    "force_use_noise_augmentation": False,
    "use_noise_aug": False,
    "noise_aug_path": None,
    "noise_prob": 0.99,
    "noise_min_snr": 20,
    "noise_max_snr": 50,
    "snr_measure_dur": 0,
    "noise_resample": True,
    "noise_prob_low_pass": 0.1,
    "noise_prob_scale_user": 0.3,
    "noise_prob_scale_user_min_snr": -15,
    "noise_prob_scale_user_max_snr": 24,
    "use_room_ir_aug": False,
    "roomir_aug_path": None,
    "roomir_prob": 0,
    "roomir_use_loudness_norm": True,
    "use_mic_ir_aug": False,
    "micir_aug_path": None,
    "micir_prob": 0,
    "micir_use_loudness_norm": True,
    "use_codec_aug": False,
    "codec_prob": 0,
    "codec_settings": None,
}
MODEL_DEFAULTS = {
    "predict_user_text": False,
    "force_align_user_text": False,
    "force_align_model": "facebook/wav2vec2-base-960h",
    "force_align_device": None,
}


class Settings:
    """The known keys of one mapping. Users pass whole configs, so other keys are allowed."""

    def __init__(self, name: str, given: Any, defaults: dict[str, Any], elsewhere: Mapping) -> None:
        if not isinstance(given, Mapping | None):
            arguments.refuse(name, given, "a mapping")
        given = given or {}
        for key in given:
            if key in defaults or key in DATA_DEFAULTS | MODEL_DEFAULTS:
                if key not in defaults and key not in elsewhere:
                    warnings.warn(f"{key!r} has no effect in {name}", stacklevel=5)
            elif close := difflib.get_close_matches(str(key), defaults, 1, 0.85):
                warnings.warn(f"{name} has the key {key!r}: was {close[0]!r} meant?", stacklevel=5)
        self._values = {
            key: default if given.get(key) is None else given[key]
            for key, default in defaults.items()
        }

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def flag(self, key: str) -> bool:
        return arguments.flag(key, self[key])

    def probability(self, key: str) -> float:
        return arguments.number(key, self[key], 0, 1)

    def decibels(self, low: str, high: str) -> tuple[float, float]:
        least = arguments.number(low, self[low], -200, 200)
        return least, arguments.number(high, self[high], least, 200)

    def stage(self, switch: str, key: str) -> float:
        """The probability of an augmentation stage; 0 if it is switched off."""
        if not self.flag(switch):
            return 0.0
        if not self.probability(key):
            warnings.warn(f"{switch} is on, but {key} is 0, so it never applies", stacklevel=6)
        return self.probability(key)


@dataclass(frozen=True)
class Degradation:
    """The audio stages, in the order in which they run."""

    stages: "tuple[_Stage, ...]" = ()
    codecs: tuple[Codec, ...] = ()
    codec_probability: float = 0.0
    on_every_task: bool = False

    @classmethod
    def of(cls, cfg: Settings, bank: Bank, rate: int) -> "Degradation":
        # A stage is imported only if it is switched on, as SciPy takes a second and 70 MB.
        stages: list[_Stage] = []
        if probability := cfg.stage("use_noise_aug", "noise_prob"):
            from python_ops.audio.noise import Noise

            noise = Noise(
                bank.files("noise_aug_path", cfg["noise_aug_path"]),
                probability,
                cfg.decibels("noise_min_snr", "noise_max_snr"),
                arguments.number("snr_measure_dur", cfg["snr_measure_dur"], 0, 1e9),
                cfg.flag("noise_resample"),
                cfg.probability("noise_prob_low_pass"),
                cfg.probability("noise_prob_scale_user"),
                cfg.decibels("noise_prob_scale_user_min_snr", "noise_prob_scale_user_max_snr"),
            )
            stages.append(("noise", noise))
        for name in "room", "mic":
            if probability := cfg.stage(f"use_{name}_ir_aug", f"{name}ir_prob"):
                from python_ops.audio.response import Response

                files = bank.files(f"{name}ir_aug_path", cfg[f"{name}ir_aug_path"])
                loudness = cfg.flag(f"{name}ir_use_loudness_norm")
                stages.append((name, Response(name, files, probability, loudness)))
        settings = cfg["codec_settings"] or DEFAULT_SETTINGS
        if not isinstance(settings, Mapping):
            arguments.refuse("codec_settings", settings, "a mapping of name to ffmpeg's flags")
        probability = cfg.stage("use_codec_aug", "codec_prob")
        codecs = [parse_codec(name, settings[name], rate) for name in settings if probability]
        return cls(
            tuple(stages), tuple(codecs), probability, cfg.flag("force_use_noise_augmentation")
        )
