"""The three decoders, as far as a worker runs them, and the choice among them.

Each is given a row's frame numbers. The host decoder returns pixels. DALI's two decode later, in
the batch's graph, so here they return what that graph must be fed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import av
import msgspec
import numpy as np

from python_ops.errors import BadData
from python_ops.plan.randomness import KeyedRandom
from python_ops.samples.sample import Empty
from python_ops.storage import decoded
from python_ops.storage.files import Storage
from python_ops.storage.paths import is_remote
from python_ops.storage.tars import Place
from python_ops.video.augment import Crop, draw_crop
from python_ops.video.clip import Clip
from python_ops.video.decode import Misordered, decode_into
from python_ops.video.demux import check_size, cut_clip, is_seekable, open_timeline
from python_ops.video.fragment import Survey, clip_obstacle, fragment_of, survey
from python_ops.video.timing import Segment, Span, select_frames
from python_ops.video.transform import FrameTransform

DecoderName = Literal["auto", "dali_reader", "dali_decoder", "pyav"]
NVDEC_FROM_SIDE = 720
"""Under "auto". NVDEC has a fixed cost for each frame, which small frames do not earn back."""
_RULES = 2
"""Raise it when the same file gives other frames, so that cached ones are not trusted."""


class Route(NamedTuple):
    """What the training process allows for a sample."""

    decoder: DecoderName = "pyav"
    gpu: bool = False
    reason: str | None = None
    """Why it is "pyav" though the user asked for another."""


class ReaderRefusal(BadData):
    """A sound file that DALI's reader cannot take."""


class Video(msgspec.Struct, array_like=True):
    """What is known of a sample's video, beside its pixels."""

    decoder: str
    fallback_reason: str | None
    frames: int
    size: tuple[int, int]
    """(height, width) as decoded and stood upright."""
    seconds: float
    crop: Crop
    codec: str = ""
    first_frame: int = 0
    """For DALI's decoders: the number of the row's first frame, in the fragment or the file."""
    cached: bool = False
    cache_key: Any = None
    """Where to keep the frames once DALI has decoded them."""
    masks: dict[str, np.ndarray] = {}
    nvdec_obstacle: str | None = None
    """Only for `check`."""
    span: Span | None = None


def choose_decoder(route: Route, clip: Clip) -> tuple[str, str | None]:
    """The decoder for a clip, and why, if it is PyAV where DALI's was wanted."""
    small = min(clip.picture.height, clip.picture.width) < NVDEC_FROM_SIDE
    if route.decoder == "pyav" or (route.decoder == "auto" and small):
        return "pyav", route.reason
    obstacle = clip_obstacle(clip, route.gpu)
    return "pyav" if obstacle else "dali_decoder", obstacle


def store_frames(storage: Storage, video: Video, frames: np.ndarray) -> None:
    """Offer the frames of a sample, before any random step, to the decoded cache."""
    facts = video.decoder, video.fallback_reason, video.frames, video.size, video.seconds
    decoded.store(storage.cache, video.cache_key, frames, facts=facts)


@dataclass
class Decoding:
    """One sample's way from its file to its field "video"."""

    storage: Storage
    transform: FrameTransform
    max_bytes: int
    place: Place
    segment: Segment
    route: Route
    rng: KeyedRandom | None
    empty: Empty
    thorough: bool
    demuxed: Callable[[], object]
    """Called once the packets have been read."""

    def run(self, use_cache: bool) -> tuple[Any, Video]:
        if self.route.decoder == "dali_reader":
            return None, self._for_reader()
        key = self._cache_key() if use_cache else None
        if key and (found := decoded.load(self.storage.cache, key)):
            return self._from_cache(found[0], *found[1]["facts"])
        key = None if self.storage.cache.full else key
        try:
            return self._from_packets(key, doubtful=False)
        except Misordered:
            return self._from_packets(key, doubtful=True)

    def _from_packets(self, cache_key: Any, doubtful: bool) -> tuple[np.ndarray, Video]:
        seekable = partial(is_seekable, self.storage, self.place)
        with (
            self.place.open(self.storage) as extent,
            open_timeline(extent, self.segment, self.max_bytes, seekable, doubtful) as line,
        ):
            clip = cut_clip(line, self.segment, self.max_bytes)
            decoder, reason = choose_decoder(self.route, clip)
            fragment = fragment_of(clip, line) if decoder == "dali_decoder" else None
            obstacle = clip_obstacle(clip, gpu=True) if self.thorough else None
        self.demuxed()
        if decoder == "dali_decoder" and fragment is None:
            decoder, reason = "pyav", "cannot be repacked"
        size = clip.picture.upright_size
        video = self._video(decoder, reason, len(clip.wanted), size, clip.seconds)
        video.codec, video.cache_key, video.nvdec_obstacle = clip.picture.codec, cache_key, obstacle
        video.span = Span(clip.start, clip.seconds, clip.origin)
        if fragment is None:
            return self._on_host(clip, video), video
        video.first_frame = fragment.start_frame
        return np.frombuffer(fragment.data, np.uint8), video

    def _on_host(self, clip: Clip, video: Video) -> np.ndarray:
        resize, crop, channels = self.transform.resize, video.crop, self.transform.channels
        out = self.empty((video.frames, crop.height, crop.width, channels), np.uint8)
        if video.cache_key is None:
            decode_into(clip, resize, crop, out)
            return out
        size = resize or video.size
        whole = np.empty((video.frames, *size, channels), np.uint8)
        decode_into(clip, resize, Crop(0, 0, *size), whole)
        store_frames(self.storage, video, whole)
        out[:] = crop.of(whole)
        return out

    def _for_reader(self) -> Video:
        if is_remote(self.place.path):
            raise ReaderRefusal("not a local file")
        version = self.storage.version(self.place.path)
        file, times = _surveyed(self.storage, self.place, version, self.route.gpu)
        if file.obstacle:
            raise ReaderRefusal(file.obstacle)
        frames = select_frames(times.tolist(), file.end, self.segment)
        stop = times[frames.stop] if frames.stop < len(times) else file.end
        size, seconds = file.picture.upright_size, float(stop - times[frames.start])
        video = self._video("dali_reader", None, len(frames), size, seconds)
        video.codec, video.first_frame = file.picture.codec, frames.start
        self.demuxed()
        return video

    def _cache_key(self) -> tuple:
        decoder = self.route.decoder, self.route.gpu and self.route.decoder != "pyav"
        shrinking = self.transform.gray, self.transform.resize
        source = self.place.identity(self.storage)
        return "video", _RULES, source, self.segment, shrinking, decoder, av.__version__

    def _from_cache(self, frames: np.ndarray, *facts: Any) -> tuple[np.ndarray, Video]:
        """DALI's frames were stored as it decoded them, so that its graph can do the same again."""
        decoder, reason, count, size, seconds = facts
        video = self._video(decoder, self.route.reason or reason, count, tuple(size), seconds)
        video.cached = True
        return video.crop.of(frames) if decoder == "pyav" else frames, video

    def _video(
        self, decoder: str, reason: str | None, frames: int, size: tuple[int, int], seconds: float
    ) -> Video:
        transform = self.transform
        crop = draw_crop(transform.resize or size, transform.crop, transform.flip, self.rng)
        depth = transform.channels * np.dtype(transform.dtype).itemsize
        check_size(frames, *size, self.max_bytes)
        check_size(frames, crop.height, crop.width, self.max_bytes, depth)
        return Video(decoder, reason, frames, size, seconds, crop)


@lru_cache(2000)
def _surveyed(
    storage: Storage, place: Place, _version: str, gpu: bool
) -> tuple[Survey, np.ndarray]:
    with place.open(storage) as extent:
        found = survey(extent, gpu)
    return msgspec.structs.replace(found, times=[]), np.array(found.times)
