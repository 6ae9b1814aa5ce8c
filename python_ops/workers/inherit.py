"""Process-wide settings of fsspec and Lhotse, carried into worker processes.

A worker process is a fresh interpreter, so it would not know of credentials or file systems that
the user's script has set up. Each library's settings are adopted only when the worker first needs
that library, as importing it takes time.
"""

import pickle
import sys
import threading
from typing import Any

import cloudpickle

from python_ops.errors import NotPortable, summary

_waiting: dict[str, bytes | str] = {}
"""By library, its pickled settings, or why they cannot be pickled."""
_descriptors: dict[int, int] = {}
"""Those that have another number here than in the training process."""
_adopting = threading.Lock()
_is_worker = False


def capture() -> dict[str, bytes | str]:
    """In the training process: the settings of the libraries that it has imported."""
    captured: dict[str, bytes | str] = {}
    for library in _LIBRARIES.keys() & sys.modules.keys():
        try:
            captured[library] = cloudpickle.dumps(_LIBRARIES[library][0]())
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            captured[library] = summary(error)
    return captured


def receive(captured: dict[str, bytes | str]) -> None:
    """In a worker process, at its start."""
    global _is_worker
    _is_worker = True
    _waiting.update(captured)


def renumber(descriptors: dict[int, int]) -> None:
    """In a worker process that was sent descriptors after its start."""
    _descriptors.update(descriptors)


def descriptor(number: int) -> int:
    """This process's number for a descriptor of the training process."""
    return _descriptors.get(number, number)


def is_worker_process() -> bool:
    return _is_worker


def adopt(library: str) -> None:
    """Call this before using the library. In the training process it does nothing."""
    if library not in _waiting:
        return
    with _adopting:  # The process that reads ahead has many threads.
        if isinstance(settings := _waiting.get(library), bytes):
            try:
                _LIBRARIES[library][1](*pickle.loads(settings))
                del _waiting[library]
            except Exception as error:
                _waiting[library] = summary(error)
    if isinstance(reason := _waiting.get(library), str):
        raise NotPortable(f"{library}'s settings cannot be copied: {reason}")


def _get_fsspec() -> tuple:
    from fsspec.config import conf
    from fsspec.registry import known_implementations, registry

    return conf, known_implementations, dict(registry)


def _set_fsspec(settings: dict, by_name: dict, classes: dict) -> None:
    from fsspec.config import conf
    from fsspec.registry import known_implementations, register_implementation

    conf.update(settings)
    known_implementations.update(by_name)
    for protocol, implementation in classes.items():
        register_implementation(protocol, implementation, clobber=True)


def _get_lhotse() -> tuple:
    import lhotse

    tolerance = lhotse.get_audio_duration_mismatch_tolerance()
    transforms = lhotse.augmentation.AudioTransform.KNOWN_TRANSFORMS
    return tolerance, lhotse.audio.backend.CURRENT_AUDIO_BACKEND, transforms


def _set_lhotse(tolerance: float, backend: Any, transforms: dict) -> None:
    import lhotse

    if tolerance != lhotse.get_audio_duration_mismatch_tolerance():
        lhotse.set_audio_duration_mismatch_tolerance(tolerance)
    if backend is not None:
        lhotse.set_current_audio_backend(backend)
    lhotse.augmentation.AudioTransform.KNOWN_TRANSFORMS.update(transforms)


_LIBRARIES: dict[str, tuple[Any, Any]] = {
    "fsspec": (_get_fsspec, _set_fsspec),
    "lhotse": (_get_lhotse, _set_lhotse),
}
