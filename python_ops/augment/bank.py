"""Noise and impulse responses, decoded and resampled once."""

from collections import OrderedDict
from typing import Any

import numpy as np

from python_ops import arguments
from python_ops.errors import BadData, DataError, blame
from python_ops.media.audio.compressed import CompressedReader
from python_ops.media.audio.decode import decode
from python_ops.media.audio.mono import resample, to_float
from python_ops.media.audio.stretch import Stretch
from python_ops.storage.files import Storage
from python_ops.storage.paths import absolute
from python_ops.workers.lock import Lock

_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".m4a", ".aif", ".aiff")
_FILES_CHECKED = 64
MAX_BYTES = 512 * 2**20


class Bank:
    """The least recently used sounds go once they take more than MAX_BYTES."""

    def __init__(self, storage: Storage, max_sample_bytes: int) -> None:
        self._storage, self._max_sample_bytes = storage, max_sample_bytes
        self._sounds: OrderedDict[tuple, np.ndarray] = OrderedDict()
        self._bytes, self._lock = 0, Lock()
        self._compressed = CompressedReader(storage.cache)

    def __reduce__(self) -> tuple:
        return Bank, (self._storage, self._max_sample_bytes)  # A copy starts empty.

    def files(self, name: str, folder: Any) -> list[str]:
        """The sounds under the folder that the option `name` gives. Some are tried at once."""
        root = absolute(arguments.path(name, folder))
        with blame(root):
            paths = [p for p in self._storage.list_files(root) if p.lower().endswith(_SUFFIXES)]
        if not paths:
            arguments.refuse(name, folder, f"a folder with audio files ({', '.join(_SUFFIXES)})")
        try:
            for path in paths[:: -(-len(paths) // _FILES_CHECKED)]:
                self._decode(path, 0.01)
        except DataError as error:
            arguments.refuse(name, folder, f"a folder of sound audio files, but {error}")
        return paths

    def get(self, path: str, rate: int | None, first_channel: bool = False) -> np.ndarray:
        """Read-only mono samples; at the file's own rate if `rate` is None."""
        key = (path, rate, first_channel)
        with self._lock:
            if key in self._sounds:
                self._sounds.move_to_end(key)
                return self._sounds[key]
        samples, own_rate = self._decode(path, None)
        with blame(path):
            sound = to_float(samples[:, :1] if first_channel else samples)
        sound = resample(sound, own_rate, rate or own_rate) if len(sound) > 8 else sound
        sound.flags.writeable = False
        with self._lock:
            self._bytes += sound.nbytes * (key not in self._sounds)
            self._sounds[key] = sound
            while self._bytes > MAX_BYTES:
                self._bytes -= self._sounds.popitem(last=False)[1].nbytes
        return sound

    def _decode(self, path: str, seconds: float | None) -> tuple[np.ndarray, int]:
        with blame(path), self._storage.open(path) as extent:
            stretch = Stretch(0, seconds, self._max_sample_bytes)
            samples, rate, _ = decode(extent, stretch, self._compressed, lambda: None)
            if not len(samples):
                raise BadData("holds no samples")
        return samples, rate
