"""The three decoders, as far as a worker runs them, and the choice among them.

Each is given a row's frame numbers. The host decoder returns pixels. DALI's two decode later, in
the batch's graph, so here they return what that graph must be fed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import av
import numpy as np

from python_ops.media.video.clip import Clip, StreamInfo
from python_ops.media.video.decode import Misordered, decode_into
from python_ops.media.video.demux import check_size, is_seekable
from python_ops.media.video.recheck import recheck
from python_ops.media.video.selection import Extend, Row, Selection, Selector, sample_row
from python_ops.media.video.timing import Segment, TimeSpan
from python_ops.plan.randomness import KeyedRandom
from python_ops.samples.sample import Empty
from python_ops.storage.files import Storage
from python_ops.storage.tars import FileRef
from python_ops.video.decoders import frame_cache
from python_ops.video.decoders.chunks import decoder_cost
from python_ops.video.decoders.fragment import fragments_of
from python_ops.video.decoders.obstacles import DAMAGED, clip_obstacle
from python_ops.video.decoders.reader_plan import ReaderRefusal, can_open, plan_for_reader
from python_ops.video.decoders.route import SMALL, Route, Video
from python_ops.video.framing import Framing, draw_framing, framing_to_keep
from python_ops.video.sampling import Sampling
from python_ops.video.transform import FrameTransform

NVDEC_FROM_SIDE = 720
"""Under "auto". NVDEC has a fixed cost for each frame, which small frames do not earn back."""


@dataclass
class Decoding:
    """One sample's way from its file to its field "video"."""

    storage: Storage
    transform: FrameTransform
    sampling: Sampling | None
    max_bytes: int
    place: FileRef
    segment: Segment
    extend: Extend | None
    route: Route
    rng: KeyedRandom | None
    """None outside training."""
    empty: Empty
    use_cache: bool
    thorough: bool
    demuxed: Callable[[], object]
    """Called once the packets have been read."""

    def run(self) -> tuple[Any, Video]:
        key = self._cache_key() if self.use_cache and self.route.probe is None else None
        if key and (found := frame_cache.load(self.storage.cache, key)):
            pixels, video = self._from_kept(*found)
            video.cached, video.fallback_reason = True, self.route.reason or video.fallback_reason
            return pixels, video
        key = None if self.storage.cache.full else key
        try:
            return self._from_packets(key, reorder_by_decoding=False)
        except Misordered:
            return self._from_packets(key, reorder_by_decoding=True)

    def plan(self) -> Video | None:
        """What `run` will give for DALI's reader, if anything. No frame is decoded for it."""
        is_cached = self.use_cache and self.storage.cache.has(frame_cache.KIND, self._cache_key())
        if is_cached or not can_open(self.place):
            return None
        return self._from_packets(None, reorder_by_decoding=False)[1]

    @property
    def _picks_anew(self) -> bool:
        """Whether each epoch samples other frames, so that the cache must hold them all."""
        return bool(self.rng and self.sampling and self.sampling.num_frames)

    def _from_packets(self, key: Any, reorder_by_decoding: bool) -> tuple[np.ndarray, Video]:
        seekable = partial(is_seekable, self.storage, self.place)
        with self.place.open(self.storage) as extent:
            selector = Selector(
                extent,
                self.segment,
                self.max_bytes,
                seekable,
                reorder_by_decoding,
                self.route.probe,
                self.extend,
            )
            loaded = self._from_selector(selector, key)
            if self.thorough:
                recheck(selector)
            return loaded

    def _from_selector(self, selector: Selector, key: Any) -> tuple[np.ndarray, Video]:
        if self.sampling and (end := selector.long_end()):
            selection = selector.in_pieces(end, self.sampling, self.rng)
            return self._decode(selection, None if self._picks_anew else key)
        with selector.all_frames() as row:
            if key and self._picks_anew and self._fits_whole(row):
                return self._from_kept(*self._keep(row.select(None, None), key))
            selection = row.select(self.sampling, self.rng)
            return self._decode(selection, None if self._picks_anew else key)

    def _decode(self, selection: Selection, key: Any) -> tuple[Any, Video]:
        video = self._video(self._framing(selection.info), selection.count, selection.span)
        video.codec = selection.info.codec
        if self.thorough:
            video.nvdec_obstacle = _obstacle(selection, gpu=True)
        encoded = self._for_dali(selection, video)
        self.demuxed()
        if not video.has_pixels or self.route.plan_only:
            video.cache_key = key
            return encoded, video
        out = self._empty(video)
        # With the cache on, a random region is scaled twice, whether or not there is room.
        is_kept = key or (self.use_cache and self.rng and self.transform.area)
        if is_kept and (kept := self._kept_framing(video.framing)) != video.framing:
            frames = self._decode_to_keep(selection, video)
            frame_cache.finish(frames, None, kept, video.framing, out)
        else:
            frames = out
            decode_into(
                _noting(selection, video), selection.info, video.framing, out, self.storage.cache
            )
        if key:
            frame_cache.store(self.storage.cache, key, frames, video.facts())
        return out, video

    def _for_dali(self, selection: Selection, video: Video) -> np.ndarray | None:
        """Fill `video` in for DALI, or with the reason why the host decodes it.

        Returns what the decoder is to be fed. The reader is fed nothing, as it opens the file.
        """
        if self.route.decoder == "pyav":
            return None
        video.fallback_reason = self._kept_from_dali(selection.info)
        if video.fallback_reason:
            return None
        if self.route.decoder == "dali_decoder":
            return self._for_decoder(selection, video)
        try:
            plan_for_reader(selection, self.place, self.route, video)
        except ReaderRefusal as refusal:
            # Whether a clip is damaged, and so may be skipped, is for the host's decoder to say.
            if self.route.decoder == "dali_reader" and str(refusal) != DAMAGED:
                raise
            video.fallback_reason = str(refusal)
        return None

    def _kept_from_dali(self, info: StreamInfo) -> str | None:
        if self.route.decoder == "auto" and min(info.height, info.width) < NVDEC_FROM_SIDE:
            return SMALL
        if self.use_cache and (self._picks_anew or (self.rng and self.transform.area)):
            return "cache_decoded with num_frames or random_resized_crop in training"
        if self.route.only_bt601 and not info.bt601:
            return "colour matrix other than BT.601, with a DALI other than 2.4"
        return None

    def _for_decoder(self, selection: Selection, video: Video) -> np.ndarray | None:
        """The fragments of the parts, end to end. None if PyAV is to decode the frames."""
        cost = decoder_cost(video.framing)
        most = cost.frames_within(self.route.budget)
        usual = cost.frames_within(self.route.budget // self.route.engines)
        data, parts = bytearray(), []
        for clip in _noting(selection, video):
            if obstacle := clip_obstacle(clip, self.route.gpu):
                video.fallback_reason = obstacle
                return None
            try:
                for part, fragment in fragments_of(clip, usual, most):
                    part.fragment = len(data), len(data) + len(fragment)
                    parts.append(part)
                    data += fragment
            except av.FFmpegError:
                video.fallback_reason = "cannot be repacked"
                return None
        video.decoder, video.parts = "dali_decoder", parts
        video.matrix = selection.info.colorspace
        return np.frombuffer(data, np.uint8)

    def _kept_framing(self, drawn: Framing) -> Framing:
        return framing_to_keep(drawn, self.transform, self.rng is not None)

    def _fits_whole(self, row: Row) -> bool:
        drawn = self._framing(row.line.info)
        height, width = self._kept_framing(drawn).crop.size
        return len(row.times) * height * width * self.transform.channels <= self.max_bytes

    def _keep(self, every: Selection, key: Any) -> tuple[np.ndarray, frame_cache.Facts]:
        """Decode all of a row's frames, and offer them to the cache."""
        self.demuxed()
        framing = self._framing(every.info)
        video = Video("pyav", None, every.count, every.span, framing)
        if self.route.decoder != "pyav":
            video.fallback_reason = self._kept_from_dali(every.info)
        frames = self._decode_to_keep(every, video)
        frame_cache.store(self.storage.cache, key, frames, video.facts())
        return frames, video.facts()

    def _decode_to_keep(self, selection: Selection, video: Video) -> np.ndarray:
        kept = self._kept_framing(video.framing)
        frames = np.empty((selection.count, *kept.crop.size, self.transform.channels), np.uint8)
        decode_into(_noting(selection, video), selection.info, kept, frames, self.storage.cache)
        return frames

    def _from_kept(self, frames: np.ndarray, facts: frame_cache.Facts) -> tuple[np.ndarray, Video]:
        picked, span, times = None, facts.span, facts.times
        if self.sampling and self._picks_anew:
            picked, span = sample_row(times, span, self.segment, self.sampling, self.rng)
            times = [times[number] for number in picked]
        framing = draw_framing(facts.size, facts.pixel_aspect, self.transform, self.rng)
        video = self._video(framing, len(times), span)
        video.decoder, video.fallback_reason = facts.decoder, facts.fallback_reason
        video.times, out = times, self._empty(video)
        frame_cache.finish(frames, picked, self._kept_framing(video.framing), video.framing, out)
        return out, video

    def _cache_key(self) -> tuple:
        transform, train = self.transform, self.rng is not None
        decoder = self.route.decoder, self.route.gpu and self.route.decoder != "pyav"
        crop = None if train and not transform.area else transform.crop
        shrinking = transform.gray, transform.resize, transform.short_side, transform.area, crop
        frames = self.segment, bool(self.extend), None if self._picks_anew else self.sampling
        source, rules = self.place.identity(self.storage), (frame_cache.RULES, av.__version__)
        return "video", rules, source, frames, shrinking, bool(train and crop), decoder

    def _framing(self, info: StreamInfo) -> Framing:
        return draw_framing(info.upright_size, info.pixel_aspect, self.transform, self.rng)

    def _video(self, framing: Framing, frames: int, span: TimeSpan) -> Video:
        check_size(frames, *framing.crop.size, self.max_bytes, self.transform.pixel_bytes)
        return Video("pyav", self.route.reason, frames, span, framing)

    def _empty(self, video: Video) -> np.ndarray:
        shape = (video.frames, *video.framing.crop.size, self.transform.channels)
        return self.empty(shape, np.uint8)


def _obstacle(selection: Selection, gpu: bool) -> str | None:
    return next(filter(None, (clip_obstacle(clip, gpu) for clip in selection.clips())), None)


def _noting(selection: Selection, video: Video) -> Iterator[Clip]:
    """The selection's clips, whose frames are noted in `video` as they pass."""
    video.times, video.decoded = [], 0
    for clip in selection.clips():
        video.times += clip.times
        video.decoded += len(clip.packets)
        yield clip
