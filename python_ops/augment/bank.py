"""The files of noise and impulse responses, decoded and resampled once and kept in memory."""

import os
from typing import Any

import numpy as np

from python_ops import arguments
from python_ops.errors import BadData, DataError, blame
from python_ops.media.audio.compressed import CompressedReader
from python_ops.media.audio.files import read_audio
from python_ops.media.audio.mono import resample, to_float
from python_ops.media.audio.timing import AudioRequest
from python_ops.storage.files import Storage
from python_ops.storage.lru import LruCache
from python_ops.storage.paths import absolute, base_name

_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".m4a", ".aif", ".aiff")
_FILES_CHECKED = 64
MAX_BYTES = 512 * 2**20


class Bank:
    """Drops the least recently used sounds once they take more than MAX_BYTES."""

    def __init__(self, storage: Storage, max_sample_bytes: int) -> None:
        self._storage, self._max_sample_bytes = storage, max_sample_bytes
        self._sounds = LruCache[np.ndarray](MAX_BYTES)
        self._compressed = CompressedReader(storage.cache)

    def files(self, name: str, folder: Any) -> list[str]:
        """The audio files under `folder`, or it alone if it is one. It is the value of the option
        `name`. Some are checked now."""
        root = absolute(arguments.path(name, folder))
        with blame(root):
            is_file = base_name(root).lower().endswith(_SUFFIXES) and not os.path.isdir(root)
            listed = [] if is_file else self._storage.list_files(root)
        paths = [root] if is_file else [path for path in listed if path.lower().endswith(_SUFFIXES)]
        if not paths:
            arguments.refuse(
                name,
                folder,
                f"an audio file, or a folder with audio files ({', '.join(_SUFFIXES)})",
            )
        try:
            for path in paths[:: -(-len(paths) // _FILES_CHECKED)]:
                self._decode(path, 0.01)
        except DataError as error:
            arguments.refuse(name, folder, f"a folder of sound audio files, but {error}")
        return paths

    def get(self, path: str, rate: int | None, first_channel: bool = False) -> np.ndarray:
        """Read-only mono samples; at the file's own rate if `rate` is None."""
        key = (path, rate, first_channel)
        if (sound := self._sounds.get(key)) is not None:
            return sound
        samples, own_rate = self._decode(path, None)
        with blame(path):
            sound = to_float(samples[:, :1] if first_channel else samples)
        sound = resample(sound, own_rate, rate or own_rate) if len(sound) > 8 else sound
        sound.flags.writeable = False
        self._sounds.put(key, sound, sound.nbytes)
        return sound

    def _decode(self, path: str, seconds: float | None) -> tuple[np.ndarray, int]:
        with blame(path), self._storage.open(path) as extent:
            request = AudioRequest(0, seconds, self._max_sample_bytes)
            samples, rate, _ = read_audio(extent, request, self._compressed, lambda: None)
            if not len(samples):
                raise BadData("holds no samples")
        return samples, rate
