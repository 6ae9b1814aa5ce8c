"""One sample's way from its file to its field "video"."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from python_ops.media.video.decode import Misordered
from python_ops.media.video.demux import is_seekable
from python_ops.media.video.recheck import recheck
from python_ops.media.video.selection import Selection, Selector
from python_ops.media.video.timing import TimeSpan
from python_ops.video.decoders import frame_cache
from python_ops.video.decoders.choice import choose
from python_ops.video.decoders.fragment import DaliDecoder
from python_ops.video.decoders.host import HostDecoder, decode_on_host
from python_ops.video.decoders.obstacles import DAMAGED, clip_obstacle
from python_ops.video.decoders.protocol import Decoder, Refusal, Request
from python_ops.video.decoders.reader_plan import DaliReader, can_open
from python_ops.video.decoders.route import Video

Loaded = tuple[np.ndarray | None, Video]

_DECODERS: dict[str, Decoder] = {
    "pyav": HostDecoder(),
    "dali_decoder": DaliDecoder(),
    "dali_reader": DaliReader(),
}


def load_video(
    views: Sequence[Request], thorough: bool, on_read: Callable[[], object]
) -> list[Loaded]:
    """The views differ only in their frames and framing. `thorough` is for `check`. `on_read` is
    called once the packets have been read."""
    if views[0].use_cache and (cached := frame_cache.load(views[0])):
        return [cached]
    try:
        return _from_file(views, thorough, on_read, reorder_by_decoding=False)
    except Misordered:
        return _from_file(views, thorough, on_read, reorder_by_decoding=True)


def plan_video(request: Request) -> Video | None:
    """What `load_video` will give for DALI's reader, if anything. No frame is decoded for it."""
    if (request.use_cache and frame_cache.has(request)) or not can_open(request.file):
        return None
    return _from_file([request], False, tuple, reorder_by_decoding=False)[0][1]


def _from_file(
    views: Sequence[Request],
    thorough: bool,
    on_read: Callable[[], object],
    reorder_by_decoding: bool,
) -> list[Loaded]:
    request = views[0]
    with request.file.open(request.storage) as extent:
        selector = Selector(
            extent,
            request.segment,
            request.max_bytes,
            partial(is_seekable, request.storage, request.file),
            reorder_by_decoding,
            request.route.probe,
            request.extend,
        )
        with selector.select(*((view.sampling, view.rng) for view in views)) as selection:
            on_read()
            loaded = _decode_views(views, selection) if views[1:] else [_decode(request, selection)]
            if thorough:
                obstacles = (clip_obstacle(clip, gpu=True) for clip in selection.clips())
                loaded[0][1].nvdec_obstacle = next(filter(None, obstacles), None)
        if thorough:
            recheck(selector, request.storage.cache)
        return loaded


def _notes(request: Request, selection: Selection, frames: int, span: TimeSpan) -> Video:
    info = selection.info
    video = request.video(info.upright_size, info.pixel_aspect, frames, span)
    video.codec, video.rate = info.codec, selection.rate
    return video


def _decode_views(views: Sequence[Request], selection: Selection) -> list[Loaded]:
    videos = [
        _notes(view, selection, len(choice.frames), choice.span)
        for view, choice in zip(views, selection.choices, strict=True)
    ]
    views[0].check_size(sum(video.frames for video in videos), videos[0].framing)
    return list(zip(decode_on_host(views[0], selection, videos), videos, strict=True))


def _decode(request: Request, selection: Selection) -> Loaded:
    info, route = selection.info, request.route
    video = _notes(request, selection, selection.count, selection.span)
    is_random = request.frames_vary or request.scales_at_random
    name, video.fallback_reason = choose(route, info, request.use_cache and is_random)
    if name != "pyav":
        try:
            if selection.places:
                raise Refusal("picked frames that are out of order")
            return _decoder(name, request).decode(request, selection, video), video
        except Refusal as refusal:
            # Whether a clip is damaged, and so may be skipped, is for the host's decoder to say.
            if route.decoder == "dali_reader" and str(refusal) != DAMAGED:
                raise
            video.fallback_reason = str(refusal)
    if route.plan_only:
        return None, video
    return _decoder("pyav", request).decode(request, selection, video), video


def _decoder(name: str, request: Request) -> Decoder:
    return frame_cache.Cached(_DECODERS[name]) if request.use_cache else _DECODERS[name]
