"""Noise, a room, a microphone and a codec: the augmentation of speech, under NeMo's keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from python_ops import arguments
from python_ops.augment.bank import Bank
from python_ops.augment.codecs import DEFAULT_SETTINGS, Codec, parse_codec, round_trip
from python_ops.errors import DataError
from python_ops.plan.randomness import KeyedRandom
from python_ops.settings import Settings

if TYPE_CHECKING:
    from python_ops.augment.acoustics import ImpulseResponse, Noise

    _Stage = tuple[str, Noise | ImpulseResponse]

DEGRADATION_DEFAULTS = {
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


@dataclass(frozen=True)
class Degradation:
    """The audio stages, in the order in which they run."""

    bank: Bank
    stages: "tuple[_Stage, ...]" = ()
    codecs: tuple[Codec, ...] = ()
    codec_probability: float = 0.0

    @classmethod
    def of(cls, cfg: Settings, bank: Bank, rate: int) -> "Degradation":
        # A stage is imported only if it is switched on, as SciPy takes a second and 70 MB.
        stages: list[_Stage] = []
        if probability := cfg.stage("use_noise_aug", "noise_prob"):
            from python_ops.augment.acoustics import Noise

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
                from python_ops.augment.acoustics import ImpulseResponse

                files = bank.files(f"{name}ir_aug_path", cfg[f"{name}ir_aug_path"])
                loudness = cfg.flag(f"{name}ir_use_loudness_norm")
                stages.append((name, ImpulseResponse(name, files, probability, loudness)))
        settings = cfg["codec_settings"] or DEFAULT_SETTINGS
        if not isinstance(settings, Mapping):
            arguments.refuse("codec_settings", settings, "a mapping of name to ffmpeg's flags")
        probability = cfg.stage("use_codec_aug", "codec_prob")
        codecs = [parse_codec(name, settings[name], rate) for name in settings if probability]
        return cls(bank, tuple(stages), tuple(codecs), probability)

    def apply(self, audio: np.ndarray, rate: int, rng: KeyedRandom, sample: str) -> list[str]:
        """In place. Returns the names of the stages that ran. `sample` names it in errors."""
        done = []
        for name, stage in self.stages:
            if rng.coin(name, stage.probability):
                try:
                    stage.apply(audio, rate, rng, self.bank)
                except DataError as error:
                    raise DataError(error.path, f"the {name} for {sample}", error.cause) from None
                _limit_peak(audio)
                done.append(name)
        if self.codecs and rng.coin("codec", self.codec_probability):
            round_trip(rng.pick("which codec", self.codecs), audio, rate)
            _limit_peak(audio)
            done.append("codec")
        return done


def _limit_peak(audio: np.ndarray) -> None:
    """Scale into [-1, 1]. Clipping would distort, and change the signal-to-noise ratio."""
    peak = max(audio.max(initial=0), -audio.min(initial=0))
    if peak > 1:
        audio /= peak
