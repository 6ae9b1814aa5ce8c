"""The three decoders, as far as a worker runs them, and the choice among them.

Each is given a row's frame numbers. The host decoder returns pixels. DALI's two decode later, in
the batch's graph, so here they return what that graph must be fed.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import av
import numpy as np

from python_ops.plan.randomness import KeyedRandom
from python_ops.samples.sample import Empty
from python_ops.storage.files import Storage
from python_ops.storage.tars import Place
from python_ops.video import frame_cache
from python_ops.video.clip import Clip, Picture
from python_ops.video.decode import Misordered, decode_into
from python_ops.video.demux import check_size, is_seekable
from python_ops.video.fragment import fragments_of
from python_ops.video.framing import Framing, Size, draw_framing, framing_to_keep
from python_ops.video.obstacles import clip_obstacle, needs_new_decoder, nvdec_size
from python_ops.video.parts import decoder_cost, in_parts, reader_cost
from python_ops.video.route import Route, Video
from python_ops.video.sampling import Sampling
from python_ops.video.selection import Row, Selection, Selector, sample_row
from python_ops.video.survey import ReaderRefusal, survey
from python_ops.video.timing import Segment, Span, select_frames
from python_ops.video.transform import FrameTransform

NVDEC_FROM_SIDE = 720
"""Under "auto". NVDEC has a fixed cost for each frame, which small frames do not earn back."""
NEW_DECODER_FROM_FRAMES = 100
"""A new NVDEC decoder is said to cost 50 to 70 ms, which fewer do not earn back."""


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
        key = self._cache_key() if self.use_cache and self.route.probe is None else None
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
            selector = Selector(
                extent, self.segment, self.max_bytes, seekable, doubtful, self.route.probe
            )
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
            video.nvdec_obstacle = _obstacle(selection, gpu=True)
        if self._wants_dali(selection.picture):
            video.fallback_reason = self._kept_from_dali(selection.picture)
            if not video.fallback_reason and (fragments := self._for_decoder(selection, video)):
                self.demuxed()
                video.cache_key = key
                return np.frombuffer(fragments, np.uint8), video
        self.demuxed()
        out = self._empty(video)
        # With the cache on, a random region is scaled twice, whether or not there is room.
        is_kept = key or (self.use_cache and self.rng and self.transform.area)
        if is_kept and (kept := self._kept_framing(video.framing)) != video.framing:
            frames = self._decode_to_keep(selection, video)
            frame_cache.finish(frames, None, kept, video.framing, out)
        else:
            frames = out
            decode_into(_noting(selection, video), selection.picture, video.framing, out)
        if key:
            frame_cache.store(self.storage.cache, key, frames, video.facts())
        return out, video

    def _wants_dali(self, picture: Picture) -> bool:
        small = min(picture.height, picture.width) < NVDEC_FROM_SIDE
        return not (self.route.decoder == "pyav" or (self.route.decoder == "auto" and small))

    def _kept_from_dali(self, picture: Picture) -> str | None:
        if self.use_cache and (self._picks_anew or (self.rng and self.transform.area)):
            return "cache_decoded with num_frames or random_resized_crop in training"
        if self.route.only_bt601 and not picture.bt601:
            return "colour matrix other than BT.601, with a DALI other than 2.4"
        return None

    def _for_decoder(self, selection: Selection, video: Video) -> bytearray | None:
        """The fragments of the parts, end to end. None if PyAV is to decode the frames."""
        cost = decoder_cost(video.framing)
        most = cost.frames_within(self.route.budget)
        least = NEW_DECODER_FROM_FRAMES if needs_new_decoder(selection.picture) else 0
        usual = min(most, max(least, cost.frames_within(self.route.budget // self.route.engines)))
        data, parts, stretches = bytearray(), [], 0
        for clip in _noting(selection, video):
            stretches += 1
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
        if self.route.decoder == "auto" and video.decoded < least * stretches:
            return None
        video.decoder, video.parts = "dali_decoder", parts
        video.matrix = selection.picture.colorspace
        return data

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
        if self._wants_dali(every.picture):
            video.fallback_reason = self._kept_from_dali(every.picture)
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
        file = survey(self.storage, self.place, self.route.gpu)
        times: list[float] = file.times.tolist()
        row = select_frames(times, file.end, self.segment)
        stop = times[row.stop] if row.stop < len(times) else file.end
        frames, span = list(row), Span(times[row.start], stop - times[row.start], file.origin)
        if self.sampling:
            own = times[row.start : row.stop]
            picked, span = sample_row(own, span, self.segment, self.sampling, self.rng)
            frames = [row[index] for index in picked]
        strides = sorted(set(np.diff(frames).tolist()) - {0})
        if len(strides) > 1:
            raise ReaderRefusal(
                f"the sampled frames are {strides[0]} to {strides[-1]} apart, and it has only one "
                "stride, as with an fps that divides the video's"
            )
        video = self._video(file.picture.upright_size, len(frames), span)
        video.decoder, video.stride = "dali_reader", strides[0] if strides else None
        video.codec, video.matrix = file.picture.codec, file.picture.colorspace
        # A reader is set up again for a file of another coded size or with more reference frames,
        # and may then write frames of the size coded into room for the size shown.
        video.coded_size = nvdec_size(file.picture)
        if needs_new_decoder(file.picture):
            video.header = f"{zlib.crc32(file.picture.extradata or b''):08x}"
        most = reader_cost(video.framing, self.route.engines).frames_within(self.route.budget)
        video.parts = in_parts(frames, file.keys.tolist(), most, most)
        video.times = [times[frame] for frame in frames]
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


def _obstacle(selection: Selection, gpu: bool) -> str | None:
    return next(filter(None, (clip_obstacle(clip, gpu) for clip in selection.clips())), None)


def _noting(selection: Selection, video: Video) -> Iterator[Clip]:
    """The selection's clips, whose frames are noted in `video` as they pass."""
    video.times, video.decoded = [], 0
    for clip in selection.clips():
        video.times += clip.times
        video.decoded += len(clip.packets)
        yield clip
