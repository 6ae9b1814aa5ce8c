"""The three decoders, as far as a worker runs them, and the choice among them.

Each is given a row's frame numbers. The host decoder returns pixels. DALI's two decode later, in
the batch's graph, so here they return what that graph must be fed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import av
import msgspec
import numpy as np

from python_ops.errors import BadData
from python_ops.plan.randomness import KeyedRandom
from python_ops.samples.sample import Empty
from python_ops.storage.files import Storage
from python_ops.storage.paths import is_remote
from python_ops.storage.tars import Place
from python_ops.video import frame_cache
from python_ops.video.clip import Clip, Picture
from python_ops.video.decode import Misordered, decode_into
from python_ops.video.demux import check_size, is_seekable
from python_ops.video.fragment import Survey, clip_obstacle, fragment_of, survey
from python_ops.video.framing import Framing, Size, draw_framing, framing_to_keep
from python_ops.video.sampling import Sampling
from python_ops.video.selection import Row, Selection, Selector, sample_row
from python_ops.video.timing import Segment, Span, select_frames
from python_ops.video.transform import FrameTransform

DecoderName = Literal["auto", "dali_reader", "dali_decoder", "pyav"]
NVDEC_FROM_SIDE = 720
"""Under "auto". NVDEC has a fixed cost for each frame, which small frames do not earn back."""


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
    span: Span
    framing: Framing
    times: list[float] = []
    """When each frame starts."""
    declared: float | None = None
    """The seconds that the file says it lasts."""
    decoded: int = 0
    """The packets that the decoder was given."""
    codec: str = ""
    first_frame: int = 0
    """For DALI's decoders: the number of the row's first frame, in the fragment or the file."""
    cached: bool = False
    cache_key: Any = None
    """Where to keep the frames once DALI has decoded them."""
    masks: dict[str, np.ndarray] = {}
    nvdec_obstacle: str | None = None
    """Only for `check`."""
    warning: str | None = None

    @property
    def size(self) -> Size:
        """As decoded and stood upright."""
        return self.framing.source

    @property
    def seconds(self) -> float:
        return self.span.seconds

    @property
    def has_pixels(self) -> bool:
        """False while it is encoded, and waits for DALI."""
        return self.decoder == "pyav" or self.cached

    def facts(self) -> frame_cache.Facts:
        return frame_cache.Facts(
            self.decoder, self.fallback_reason, self.size, self.times, self.span, self.declared
        )


@dataclass
class Decoding:
    """One sample's way from its file to its field "video"."""

    storage: Storage
    transform: FrameTransform
    sampling: Sampling | None
    max_bytes: int
    place: Place
    segment: Segment
    route: Route
    rng: KeyedRandom | None
    """None outside training."""
    empty: Empty
    use_cache: bool
    thorough: bool
    demuxed: Callable[[], object]
    """Called once the packets have been read."""

    def run(self) -> tuple[Any, Video]:
        if self.route.decoder == "dali_reader":
            return None, self._for_reader()
        key = self._cache_key() if self.use_cache else None
        if key and (found := frame_cache.load(self.storage.cache, key)):
            pixels, video = self._from_kept(*found)
            video.cached, video.fallback_reason = True, self.route.reason or video.fallback_reason
            return pixels, video
        key = None if self.storage.cache.full else key
        try:
            return self._from_packets(key, doubtful=False)
        except Misordered:
            return self._from_packets(key, doubtful=True)

    @property
    def _picks_anew(self) -> bool:
        """Whether each epoch samples other frames, so that the cache must hold them all."""
        return bool(self.rng and self.sampling and self.sampling.num_frames)

    def _from_packets(self, key: Any, doubtful: bool) -> tuple[np.ndarray, Video]:
        seekable = partial(is_seekable, self.storage, self.place)
        with self.place.open(self.storage) as extent:
            selector = Selector(extent, self.segment, self.max_bytes, seekable, doubtful)
            if self.sampling and (end := selector.long_end()):
                selection = selector.in_pieces(end, self.sampling, self.rng)
                return self._decode(selection, None if self._picks_anew else key)
            with selector.all_frames() as row:
                if key and self._picks_anew and self._fits_whole(row):
                    return self._from_kept(*self._keep(row.select(None, None), key))
                selection = row.select(self.sampling, self.rng)
                return self._decode(selection, None if self._picks_anew else key)

    def _decode(self, selection: Selection, key: Any) -> tuple[np.ndarray, Video]:
        video = self._video(selection.picture.upright_size, selection.count, selection.span)
        video.codec, video.declared = selection.picture.codec, selection.declared
        if self.thorough:
            video.nvdec_obstacle = self._obstacle(selection, gpu=True)
        if self._wants_dali(selection.picture):
            video.fallback_reason = self._obstacle(selection, self.route.gpu)
            if not video.fallback_reason:
                (clip,) = _noting(selection, video)
                if fragment := fragment_of(clip):
                    self.demuxed()
                    video.decoder, video.first_frame = "dali_decoder", fragment.start_frame
                    video.cache_key = key
                    return np.frombuffer(fragment.data, np.uint8), video
                video.fallback_reason = "cannot be repacked"
        self.demuxed()
        out = self._empty(video)
        # With the cache on, a random region is scaled twice, whether or not there is room.
        if not (key or (self.use_cache and self.rng and self.transform.area)):
            decode_into(_noting(selection, video), selection.picture, video.framing, out)
            return out, video
        kept, frames = self._kept_framing(video.framing), self._decode_to_keep(selection, video)
        if key:
            frame_cache.store(self.storage.cache, key, frames, video.facts())
        frame_cache.finish(frames, None, kept, video.framing, out)
        return out, video

    def _wants_dali(self, picture: Picture) -> bool:
        small = min(picture.height, picture.width) < NVDEC_FROM_SIDE
        return not (self.route.decoder == "pyav" or (self.route.decoder == "auto" and small))

    def _obstacle(self, selection: Selection, gpu: bool) -> str | None:
        picture = selection.picture
        if self.sampling:
            return "sampled frames"
        if self.use_cache and self.rng and self.transform.area:
            return "random_resized_crop with cache_decoded"
        if selection.count * picture.height * picture.width * 3 > self.max_bytes:
            return "frames that take more than max_sample_bytes at their full size"
        return next(filter(None, (clip_obstacle(clip, gpu) for clip in selection.clips())), None)

    def _kept_framing(self, drawn: Framing) -> Framing:
        return framing_to_keep(drawn, self.transform, self.rng is not None)

    def _fits_whole(self, row: Row) -> bool:
        drawn = draw_framing(row.line.picture.upright_size, self.transform, self.rng)
        height, width = self._kept_framing(drawn).crop.size
        return len(row.times) * height * width * self.transform.channels <= self.max_bytes

    def _keep(self, every: Selection, key: Any) -> tuple[np.ndarray, frame_cache.Facts]:
        """Decode all of a row's frames, and offer them to the cache."""
        self.demuxed()
        framing = draw_framing(every.picture.upright_size, self.transform, self.rng)
        video = Video("pyav", None, every.count, every.span, framing, declared=every.declared)
        frames = self._decode_to_keep(every, video)
        frame_cache.store(self.storage.cache, key, frames, video.facts())
        return frames, video.facts()

    def _decode_to_keep(self, selection: Selection, video: Video) -> np.ndarray:
        kept = self._kept_framing(video.framing)
        frames = np.empty((selection.count, *kept.crop.size, self.transform.channels), np.uint8)
        decode_into(_noting(selection, video), selection.picture, kept, frames)
        return frames

    def _from_kept(self, frames: np.ndarray, facts: frame_cache.Facts) -> tuple[np.ndarray, Video]:
        picked, span, times = None, facts.span, facts.times
        if self.sampling and self._picks_anew:
            picked, span = sample_row(times, span, self.segment, self.sampling, self.rng)
            times = [times[number] for number in picked]
        video = self._video(facts.size, len(times), span)
        video.decoder, video.fallback_reason = facts.decoder, facts.fallback_reason
        video.times, video.declared, out = times, facts.declared, self._empty(video)
        frame_cache.finish(frames, picked, self._kept_framing(video.framing), video.framing, out)
        return out, video

    def _for_reader(self) -> Video:
        if is_remote(self.place.path):
            raise ReaderRefusal("not a local file")
        version = self.storage.version(self.place.path)
        file, times = _surveyed(self.storage, self.place, version, self.route.gpu)
        if file.obstacle:
            raise ReaderRefusal(file.obstacle)
        frames = select_frames(times.tolist(), file.end, self.segment)
        start = float(times[frames.start])
        stop = float(times[frames.stop]) if frames.stop < len(times) else file.end
        check_size(len(frames), *file.picture.upright_size, self.max_bytes)
        span = Span(start, stop - start, file.origin)
        video = self._video(file.picture.upright_size, len(frames), span)
        video.decoder, video.times = "dali_reader", times[frames.start : frames.stop].tolist()
        video.codec, video.first_frame = file.picture.codec, frames.start
        self.demuxed()
        return video

    def _cache_key(self) -> tuple:
        transform, train = self.transform, self.rng is not None
        decoder = self.route.decoder, self.route.gpu and self.route.decoder != "pyav"
        crop = None if train and not transform.area else transform.crop
        shrinking = transform.gray, transform.resize, transform.short_side, transform.area, crop
        frames = self.segment, None if self._picks_anew else self.sampling
        source, rules = self.place.identity(self.storage), (frame_cache.RULES, av.__version__)
        return "video", rules, source, frames, shrinking, bool(train and crop), decoder

    def _video(self, size: Size, frames: int, span: Span) -> Video:
        framing = draw_framing(size, self.transform, self.rng)
        check_size(frames, *framing.crop.size, self.max_bytes, self.transform.pixel_bytes)
        return Video("pyav", self.route.reason, frames, span, framing)

    def _empty(self, video: Video) -> np.ndarray:
        shape = (video.frames, *video.framing.crop.size, self.transform.channels)
        return self.empty(shape, np.uint8)


def _noting(selection: Selection, video: Video) -> Iterator[Clip]:
    """The selection's clips, whose frames are noted in `video` as they pass."""
    video.times, video.decoded = [], 0
    for clip in selection.clips():
        video.times += clip.times
        video.decoded += len(clip.packets)
        yield clip


@lru_cache(2000)
def _surveyed(
    storage: Storage, place: Place, _version: str, gpu: bool
) -> tuple[Survey, np.ndarray]:
    with place.open(storage) as extent:
        found = survey(extent, gpu)
    return msgspec.structs.replace(found, times=[]), np.array(found.times)
