"""The video loader's options for sound, checked."""

from typing import Any

from dali_pipelines.engine.options import Options
from python_ops.storage.files import Storage
from python_ops.video.sound import Sound


def sound_of(
    audio: Any, sample_rate: Any, audio_cfg: Any, as_dict: bool, settings: Options, storage: Storage
) -> Sound | None:
    return None
