"""The video loader's options for sound, checked."""

from typing import TYPE_CHECKING, Any

from dali_pipelines.engine.options import Options
from python_ops import arguments
from python_ops.storage.files import Storage

if TYPE_CHECKING:
    from python_ops.video.sound import Sound

_DEFAULT_RATE = 16000


def sound_of(
    audio: Any,
    sample_rate: Any,
    audio_cfg: Any,
    augment: Any,
    as_dict: bool,
    settings: Options,
    storage: Storage,
) -> "Sound | None":
    """None without `audio`."""
    augments = settings.train if augment is None else arguments.flag("augment", augment)
    if augments and not settings.train and not audio_cfg:
        arguments.refuse("augment", augment, "left out without audio_cfg, which it applies")
    rate = arguments.integer("sample_rate", sample_rate, 1)
    if not arguments.flag("audio", audio):
        if rate != _DEFAULT_RATE:
            arguments.refuse("sample_rate", sample_rate, "left out, unless audio=True")
        if audio_cfg is not None:
            arguments.refuse("audio_cfg", audio_cfg, "left out, unless audio=True")
        return None
    if not as_dict:
        arguments.refuse("return_dict", False, "True with audio=True, which adds keys")

    # Imported here, so that a loader without sound does not load the audio libraries.
    from dali_pipelines.common.sound import degradation_of
    from python_ops.video.sound import Sound

    degradation = degradation_of(audio_cfg, augments, rate, settings, storage)
    return Sound(storage, rate, degradation, settings.max_sample_bytes)
