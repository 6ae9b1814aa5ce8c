"""A stretch of a compressed file: straight from the start where that is near, else by its index."""

import functools
import hashlib
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

import av
import msgspec
import numpy as np

from python_ops.errors import BadData, CacheError
from python_ops.media.audio.index import Index, build_index
from python_ops.media.audio.mono import TOLERANCE_SECONDS, Gatherer, planar
from python_ops.media.audio.seek import best_way, read_by_index
from python_ops.media.audio.stream import AudioFile, Damage
from python_ops.media.audio.stretch import Decoded, Stretch, check_size
from python_ops.storage.cache import Cache
from python_ops.storage.extents import Extent, LocalExtent
from python_ops.workers.lock import Lock

Identity = Callable[[], object]
"""Gives a cache key that changes with the file's content, or None if it has no name."""

_NEAR_SECONDS = 10  # A cut that starts within them is decoded from the start.
_MOST_HELD_BYTES = 64 * 2**20
_RULES = 1
"""Raise it when the same file gives another index, so that cached ones are not trusted."""


class CompressedReader:
    """It also holds the latest indexes in memory, where they serve when the cache keeps none."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._lock = cache, Lock()
        self._held: OrderedDict[object, Index] = OrderedDict()
        self._held_bytes = 0

    def __reduce__(self) -> tuple:
        return CompressedReader, (self._cache,)  # A copy starts empty.

    def read(self, audio: AudioFile, stretch: Stretch, identity: Identity) -> Decoded:
        if stretch.offset <= _NEAR_SECONDS:
            return _straight(audio, stretch)
        name = identity() or hashlib.sha256(audio.extent.read(0, audio.extent.size)).digest()
        key = (_RULES, av.__version__, name)
        index = self._index(key, audio)
        if index.damage and stretch.span(index.rate)[1] > index.total:
            raise BadData(index.damage)
        start, count = stretch.bounds(index.rate, index.channels, index.total)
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
                samples = _straight(audio, stretch).samples
        return Decoded(samples, index.rate, index.total / index.rate)

    def _index(self, key: object, audio: AudioFile) -> Index:
        with self._lock:
            if key in self._held:
                self._held.move_to_end(key)
                return self._held[key]
        index = self._cached_index(key, functools.cache(lambda: _tried_index(audio)))
        with self._lock:
            self._held_bytes += len(index.table) * (key not in self._held)
            self._held[key] = index
            while self._held_bytes > _MOST_HELD_BYTES and len(self._held) > 1:
                self._held_bytes -= len(self._held.popitem(last=False)[1].table)
        return index

    def _cached_index(self, key: object, build: Callable[[], Index]) -> Index:
        def write(file: BinaryIO) -> None:
            file.write(msgspec.msgpack.encode(build()))

        for _ in range(2):
            try:
                with self._cache.open("audio-index", key, write) as file:
                    return msgspec.msgpack.decode(file.read(), type=Index)
            except msgspec.DecodeError:  # torn by a power cut
                self._cache.discard("audio-index", key)
            except CacheError as error:
                self._cache.warn_once(f"each worker makes its own audio indexes, because {error}")
                break
        return build()

    def _decoded_copy(self, key: object, audio: AudioFile, index: Index) -> Extent | None:
        """For codecs such as Yamaha's ADPCM, where a sample depends on all those before it."""
        size = 4 * index.total * index.channels

        def write(file: BinaryIO) -> None:
            with audio.open() as stream, suppress(Damage):  # The index has noted any.
                for _, frames, _ in stream.pieces(stream.packets()):
                    file.writelines(planar(frame).T.tobytes() for frame in frames)

        if size <= self._cache.max_bytes // 4 and not self._cache.has("audio-samples", key):
            self._cache.offer("audio-samples", key, write)
        if not (file := self._cache.get("audio-samples", key)):
            return None
        if (copy := LocalExtent(file, self._cache.folder)).size != size:  # torn by a power cut
            copy.close()
            self._cache.discard("audio-samples", key)
            return None
        return copy


def _tried_index(audio: AudioFile) -> Index:
    index = build_index(audio)
    index.by_time, index.preroll = best_way(audio, index)
    return index


def _straight(audio: AudioFile, stretch: Stretch) -> Decoded:
    gathered, begin, done, ended = Gatherer(), 0, 0, False
    with audio.open() as stream:
        for _, frames, length in stream.pieces(stream.packets()):
            if not done:  # Only now are the rate and the channels certain.
                start, stop = stretch.span(stream.rate)
                too_far = start + stretch.max_bytes // (4 * stream.channels)
                # Far enough to see whether the file is longer than its recording says.
                beyond = round(2 * TOLERANCE_SECONDS * stream.rate) * stretch.reaches_declared_end
            if done + length <= start:
                begin += length
            elif done < stop:
                gathered.add(frames)
            done += length
            if done > too_far:
                check_size((min(done, stop) - start) * stream.channels, stretch.max_bytes)
            if done >= stop + beyond:
                break
        else:
            ended = True
    start, stop = stretch.span(stream.rate)
    samples = gathered.take(stream.channels)[:, start - begin : stop - begin]
    return Decoded(samples.T, stream.rate, done / stream.rate if ended else None)
