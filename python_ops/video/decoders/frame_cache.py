"""The decoded cache: a row's frames as far as they are alike in every epoch, and the random steps
that are left to take on them."""

import dataclasses
import math
import mmap
from typing import Any, BinaryIO

import av
import msgspec
import numpy as np
from av.video.reformatter import VideoReformatter

from python_ops.media.ffmpeg import ONE_THREAD
from python_ops.media.video.convert import FULL_COLOUR
from python_ops.media.video.selection import RowFrames, Selection, sample_row
from python_ops.media.video.timing import TimeSpan
from python_ops.storage.cache import Cache
from python_ops.video.decoders.protocol import Decoder, Request
from python_ops.video.decoders.route import Video
from python_ops.video.framing import Crop, Framing, framing_to_keep

_KIND = "decoded"
_RULES = 8
"""Raise it when the same file gives other frames, so that cached ones are not trusted."""


class _Facts(msgspec.Struct, array_like=True):
    """What is stored beside the frames."""

    decoder: str
    fallback_reason: str | None
    size: tuple[int, int]
    pixel_aspect: float
    times: list[float]
    span: TimeSpan
    rate: float


@dataclasses.dataclass
class Cached:
    """A decoder whose frames are offered to the cache."""

    decoder: Decoder

    @property
    def gives_pixels(self) -> bool:
        return self.decoder.gives_pixels

    def decode(self, request: Request, selection: Selection, video: Video) -> np.ndarray | None:
        cache, kept = request.storage.cache, _kept_framing(request, video)
        key = None if cache.full or request.route.probe is not None else _key(request)
        if not self.gives_pixels:
            data = self.decoder.decode(request, selection, video)
            video.cache_key = key  # The training process stores what DALI has decoded.
            return data
        if request.frames_vary:  # Then all of the row's frames are kept, or none.
            row, frame_bytes = selection.row, math.prod(kept.crop.size) * request.transform.channels
            if key and row and len(row.times) * frame_bytes <= request.max_bytes:
                frames, whole = self._decode_kept(request, row.select(None, None), video, key)
                picked = selection.choices[0].frames.tolist()
                video.times = [whole.times[number] for number in picked]
                return _finish(request, frames, picked, video)
            key = None
        # A random region is scaled twice even where there is no room, so that room changes nothing.
        if kept != video.framing and (key or request.scales_at_random):
            frames, whole = self._decode_kept(request, selection, video, key)
            video.times, video.decoded = whole.times, whole.decoded
            return _finish(request, frames, None, video)
        data = self.decoder.decode(request, selection, video)
        if key and data is not None:
            store(cache, key, data, video)
        return data

    def _decode_kept(
        self, request: Request, selection: Selection, video: Video, key: object
    ) -> tuple[Any, Video]:
        kept = _kept_framing(request, video)
        whole = Video("pyav", video.fallback_reason, selection.count, selection.span, kept)
        whole.rate = video.rate
        frames: Any = self.decoder.decode(
            dataclasses.replace(request, empty=np.empty), selection, whole
        )
        if key:
            store(request.storage.cache, key, frames, whole)
        return frames, whole


def has(request: Request) -> bool:
    return request.storage.cache.has(_KIND, _key(request))


def load(request: Request) -> tuple[np.ndarray, Video] | None:
    """The sample's frames, if they can be made without its file."""
    if request.route.probe is not None or not (
        found := _read(request.storage.cache, _key(request))
    ):
        return None
    frames, facts = found
    picked, span, times = None, facts.span, facts.times
    if request.sampling and request.frames_vary:
        row = RowFrames(times, span, facts.rate, facts.size)
        numbers, span = sample_row(row, request.segment, request.sampling, request.rng)
        picked = numbers.tolist()
        times = [times[number] for number in picked]
    video = request.video(facts.size, facts.pixel_aspect, len(times), span)
    video.decoder, video.times, video.rate, video.cached = facts.decoder, times, facts.rate, True
    video.fallback_reason = request.route.reason or facts.fallback_reason
    return _finish(request, frames, picked, video), video


def store(cache: Cache, key: object, frames: np.ndarray, video: Video) -> None:
    """Keep uint8 frames, if there is room. JSON follows them, and then its length."""
    shape = video.size, video.framing.pixel_aspect
    facts = _Facts(
        video.decoder, video.fallback_reason, *shape, video.times, video.span, video.rate
    )

    def write(file: BinaryIO) -> None:
        footer = msgspec.json.encode((frames.shape, facts))
        file.write(np.ascontiguousarray(frames).data)
        file.write(footer + len(footer).to_bytes(8, "little"))

    cache.offer(_KIND, key, write)


def _read(cache: Cache, key: object) -> tuple[np.ndarray, _Facts] | None:
    """The frames are mapped, read-only. They hold a file open until they are dropped."""

    def read(file: BinaryIO) -> tuple[np.ndarray, _Facts]:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        footer = content[-8 - int.from_bytes(content[-8:], "little") : -8]
        shape, facts = msgspec.json.decode(footer, type=tuple[list[int], _Facts])
        return np.frombuffer(content, np.uint8, math.prod(shape)).reshape(shape), facts

    return cache.load_kept(_KIND, key, read)


def _key(request: Request) -> tuple:
    """All that decides the frames that are kept."""
    transform, route, train = request.transform, request.route, request.rng is not None
    decoder = route.decoder, route.gpu and route.decoder != "pyav"
    crop = None if train and not transform.area else transform.crop
    scaling = transform.resize, transform.short_side, transform.cover
    shrinking = transform.gray, scaling, transform.area, crop, bool(train and (crop or scaling[2]))
    sampling = None if request.frames_vary else request.sampling
    frames = request.segment, bool(request.extend), sampling
    source, rules = request.file.identity(request.storage), (_RULES, av.__version__)
    return "video", rules, source, frames, shrinking, decoder


def _kept_framing(request: Request, video: Video) -> Framing:
    return framing_to_keep(video.framing, request.transform, request.rng is not None)


def _finish(
    request: Request, frames: np.ndarray, picked: list[int] | None, video: Video
) -> np.ndarray:
    """From the frames that are kept to the sample's. `picked` None takes them all."""
    kept, drawn, out = _kept_framing(request, video), video.framing, request.empty_frames(video)
    if (kept.region, kept.scaled) == (drawn.region, drawn.scaled):
        crop = Crop(0, 0, *drawn.crop.size) if kept == drawn else drawn.crop
        for place, number in [(..., ...)] if picked is None else enumerate(picked):
            out[place] = crop.of(frames[number])
        return out
    region, scaler = drawn.region.moved(drawn.source, kept.crop.size), VideoReformatter()
    for place, number in enumerate(range(len(frames)) if picked is None else picked):
        out[place] = drawn.crop.of(_resized(scaler, region.of(frames[number]), *drawn.crop.size))
    return out


def _resized(scaler: Any, image: np.ndarray, height: int, width: int) -> np.ndarray:
    """(H, W, 1 or 3) uint8, scaled as the core scales it."""
    gray = image.shape[-1] == 1
    pixels = np.ascontiguousarray(image[..., 0] if gray else image)
    frame = av.VideoFrame.from_numpy_buffer(pixels, "gray" if gray else "rgb24")
    scaled = scaler.reformat(frame, width, height, interpolation=FULL_COLOUR, **ONE_THREAD)
    return scaled.to_ndarray().reshape(height, width, -1)
