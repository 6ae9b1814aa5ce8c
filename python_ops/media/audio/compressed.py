"""Reading a time range of a compressed file: from its start if that is near, else by its index."""

import functools
import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

import av
import numpy as np

from python_ops.errors import BadData, CacheError
from python_ops.media.audio.mono import TOLERANCE_SECONDS
from python_ops.media.audio.packet_decoder import FrameBuffer, to_array
from python_ops.media.audio.seek import SeekIndex, build_index, read_by_index
from python_ops.media.audio.stream import AudioFile, DamagedAudio
from python_ops.media.audio.timing import AudioRequest, Decoded, check_size
from python_ops.storage.cache import Cache, reopened
from python_ops.storage.extents import Extent, LocalExtent
from python_ops.storage.lru import LruCache

Identity = Callable[[], object]
"""Gives a cache key that changes with the file's content, or None to hash the content."""

_NEAR_SECONDS = 10  # A read that starts this early is decoded from the start, with no index.
_MAX_BYTES_IN_MEMORY = 64 * 2**20
_INDEX_VERSION = 1
"""Part of the cache key. Raise it with any change to what an index holds."""


class CompressedReader:
    """Keeps indexes in the disk cache, and the latest in memory too, in case that cache is full."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._indexes = cache, LruCache[SeekIndex](_MAX_BYTES_IN_MEMORY)

    def read(self, audio: AudioFile, request: AudioRequest, identity: Identity) -> Decoded:
        if request.offset <= _NEAR_SECONDS:
            return _read_from_start(audio, request)
        name = identity() or hashlib.sha256(audio.extent.read(0, audio.extent.size)).digest()
        key = (_INDEX_VERSION, av.__version__, name)
        index = self._index(key, audio)
        if index.damage and request.span(index.rate)[1] > index.total:
            raise BadData(index.damage)
        start, count = request.bounds(index.rate, index.channels, index.total)
        samples = np.empty((0, index.channels), np.float32)
        if count:
            found = read_by_index(audio, index, start, start + count)
            if found is not None:
                samples = found.T
            elif copy := self._decoded_copy(key, audio, index):
                samples = np.empty((count, index.channels), np.float32)
                with copy:
                    copy.read_into(4 * start * index.channels, samples.data.cast("B"))
            else:
                self._cache.warn_once(
                    "some audio cannot be entered midway, and the cache has no room for it "
                    "decoded, so each of its cuts is decoded from the start of its file"
                )
                samples = _read_from_start(audio, request).samples
        return Decoded(samples, index.rate, index.total / index.rate)

    def _index(self, key: object, audio: AudioFile) -> SeekIndex:
        if (index := self._indexes.get(key)) is None:
            index = self._cached_index(key, functools.cache(lambda: build_index(audio)))
            self._indexes.put(key, index, len(index.table))
        return index

    def _cached_index(self, key: object, build: Callable[[], SeekIndex]) -> SeekIndex:
        try:
            return self._cache.load_value("audio-index", key, SeekIndex, build)
        except CacheError as error:
            self._cache.warn_once(f"each worker makes its own audio indexes, because {error}")
        return build()

    def _decoded_copy(self, key: object, audio: AudioFile, index: SeekIndex) -> Extent | None:
        """The whole file as float32 in the cache; None if there is no room. It is for codecs in
        which no seek works, such as Yamaha's ADPCM, where a sample depends on all before it."""
        size = 4 * index.total * index.channels

        def write(file: BinaryIO) -> None:
            with audio.open() as stream, suppress(DamagedAudio):  # `read` reports it.
                for _, frames, _ in stream.decode(stream.packets()):
                    file.writelines(to_array(frame).T.tobytes() for frame in frames)

        def read(file: BinaryIO) -> Extent | None:
            is_whole = file.seek(0, 2) == size
            return LocalExtent(reopened(file), self._cache.folder) if is_whole else None

        if size <= self._cache.max_bytes // 4 and not self._cache.has("audio-samples", key):
            self._cache.offer("audio-samples", key, write)
        return self._cache.load_kept("audio-samples", key, read)


def _read_from_start(audio: AudioFile, request: AudioRequest) -> Decoded:
    buffer, begin, done, ended = FrameBuffer(), 0, 0, False
    with audio.open() as stream:
        for _, frames, length in stream.decode(stream.packets()):
            if not done:  # Only now are the rate and the channels certain.
                start, stop = request.span(stream.rate)
                too_far = start + request.max_bytes // (4 * stream.channels)
                # Decode far enough to see whether the file is longer than declared.
                beyond = round(2 * TOLERANCE_SECONDS * stream.rate) * request.reaches_declared_end
            if done + length <= start:
                begin += length
            elif done < stop:
                buffer.add(frames)
            done += length
            if done > too_far:
                check_size((min(done, stop) - start) * stream.channels, request.max_bytes)
            if done >= stop + beyond:
                break
        else:
            ended = True
    start, stop = request.span(stream.rate)
    samples = buffer.take(stream.channels)[:, start - begin : stop - begin]
    return Decoded(samples.T, stream.rate, done / stream.rate if ended else None)
