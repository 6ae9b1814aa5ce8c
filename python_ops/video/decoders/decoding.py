"""One sample's way from its file to its field "video"."""

from collections.abc import Callable
from functools import partial

import numpy as np

from python_ops.media.video.decode import Misordered
from python_ops.media.video.demux import is_seekable
from python_ops.media.video.recheck import recheck
from python_ops.media.video.selection import Selection, Selector
from python_ops.video.decoders import frame_cache
from python_ops.video.decoders.choice import choose
from python_ops.video.decoders.fragment import DaliDecoder
from python_ops.video.decoders.host import HostDecoder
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


def load_video(request: Request, thorough: bool, on_read: Callable[[], object]) -> Loaded:
    """`thorough` is for `check`. `on_read` is called once the packets have been read."""
    if request.use_cache and (cached := frame_cache.load(request)):
        return cached
    try:
        return _from_file(request, thorough, on_read, reorder_by_decoding=False)
    except Misordered:
        return _from_file(request, thorough, on_read, reorder_by_decoding=True)


def plan_video(request: Request) -> Video | None:
    """What `load_video` will give for DALI's reader, if anything. No frame is decoded for it."""
    if (request.use_cache and frame_cache.has(request)) or not can_open(request.file):
        return None
    return _from_file(request, False, tuple, reorder_by_decoding=False)[1]


def _from_file(
    request: Request, thorough: bool, on_read: Callable[[], object], reorder_by_decoding: bool
) -> Loaded:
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
        with selector.select(request.sampling, request.rng) as selection:
            on_read()
            data, video = _decode(request, selection)
            if thorough:
                obstacles = (clip_obstacle(clip, gpu=True) for clip in selection.clips())
                video.nvdec_obstacle = next(filter(None, obstacles), None)
        if thorough:
            recheck(selector, request.storage.cache)
        return data, video


def _decode(request: Request, selection: Selection) -> Loaded:
    info, route = selection.info, request.route
    video = request.video(info.upright_size, info.pixel_aspect, selection.count, selection.span)
    video.codec = info.codec
    is_random = request.samples_at_random or request.scales_at_random
    name, video.fallback_reason = choose(route, info, request.use_cache and is_random)
    if name != "pyav":
        try:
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
