"""The options `audio_cfg` and `augment`, checked."""

import difflib
from typing import Any

from dali_pipelines.engine.options import Options
from python_ops.augment.bank import Bank
from python_ops.augment.degradation import DEGRADATION_DEFAULTS, Degradation
from python_ops.settings import Settings
from python_ops.storage.files import Storage


def degradation_of(
    audio_cfg: Any, augments: bool, rate: int, settings: Options, storage: Storage
) -> Degradation:
    cfg = Settings("audio_cfg", audio_cfg, DEGRADATION_DEFAULTS)
    for key in cfg.others:
        close = difflib.get_close_matches(str(key), DEGRADATION_DEFAULTS, 1)
        advice = f"was {close[0]!r} meant?" if close else f"it takes {list(DEGRADATION_DEFAULTS)}"
        raise ValueError(f"audio_cfg has the unknown key {key!r}: {advice}")
    bank = Bank(storage, settings.max_sample_bytes)
    return Degradation.of(cfg, bank, rate) if augments else Degradation(bank)
