"""Decoding clips on the CPU. The loop itself is csrc/decoder.c; this sets it up and reports."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from python_ops.errors import BadData, Misfit
from python_ops.media.ffmpeg import ffmpeg_errors
from python_ops.media.video.clip import Clip, StreamInfo
from python_ops.media.video.convert import Crop, Framing, converter_for
from python_ops.media.video.core import core
from python_ops.storage.cache import Cache

_OPTIONS = {
    "hevc": {"err_detect": "explode"},  # The others mark a frame that they had to patch up.
    # Where a stream does not say how far it reorders frames, FFmpeg would guess, and drop one
    # whenever it has guessed too little.
    "h264": {"strict": "strict"},
}


class Misordered(BadData):
    """The decoder gave frames in another order than their timestamps do."""


def decode_into(
    clips: Iterable[Clip], first: StreamInfo, framing: Framing, out: np.ndarray, cache: Cache
) -> None:
    """Fill `out`, (T, H, W, 1 or 3), with the wanted frames. `first` describes the row's start."""
    converter, before = None, 0
    with ffmpeg_errors("is damaged", first.codec):
        for clip, decoder in _started(clips):
            part = out[before : before + len(clip.wanted)]
            # The core comes back only with the first frame, and with any that is unlike the last.
            while frame := decoder.advance(converter, part) if converter else decoder.advance():
                info = first.at(frame)
                _check_size(first, info, framing)
                converter = converter_for(frame, info, framing, out.shape[-1], cache)
                converter.write(frame, part[decoder.done - 1])
            _check_whole(clip, decoder, before, len(out))
            before += len(part)


class View(NamedTuple):
    """Some of the wanted frames, by their `places` among all, and where their pixels go."""

    framing: Framing
    places: Sequence[int]
    out: np.ndarray


def decode_views(
    clips: Iterable[Clip], first: StreamInfo, views: Sequence[View], cache: Cache
) -> None:
    """As `decode_into`, for views that take the frames in any order. Each frame is decoded once,
    and scaled once for all the views that scale alike."""
    alike = defaultdict(list)
    for number, view in enumerate(views):
        framing = view.framing
        alike[number if framing.crop.flip else (framing.region, framing.scaled)].append(view)
    groups, last = [_AlikeViews(each) for each in alike.values()], None
    total = 1 + max(max(view.places) for view in views)
    for place, frame in enumerate(_frames(clips, total, first.codec)):
        if (info := first.at(frame)) != last:
            last = info
            for group in groups:
                _check_size(first, info, group.framing)
                group.set_up(frame, info, cache)
        for group in groups:
            group.write(place, frame)


class _AlikeViews:
    """Views that differ only in their frames and crops. A box that holds all those is converted."""

    def __init__(self, views: Sequence[View]) -> None:
        crops = [view.framing.crop for view in views]
        top, left = min(crop.top for crop in crops), min(crop.left for crop in crops)
        height = max(crop.top + crop.height for crop in crops) - top
        width = max(crop.left + crop.width for crop in crops) - left
        self.framing = views[0].framing._replace(crop=Crop(top, left, height, width, crops[0].flip))
        self._box = np.empty((height, width, views[0].out.shape[-1]), np.uint8)
        self._copies = defaultdict(list)
        for view, crop in zip(views, crops, strict=True):
            pixels = Crop(crop.top - top, crop.left - left, *crop.size).of(self._box)
            for place, out in zip(view.places, view.out, strict=True):
                self._copies[place].append((out, pixels))

    def set_up(self, frame: core.Frame, info: StreamInfo, cache: Cache) -> None:
        self._converter = converter_for(frame, info, self.framing, self._box.shape[-1], cache)

    def write(self, place: int, frame: core.Frame) -> None:
        if copies := self._copies.get(place):
            self._converter.write(frame, self._box)
            for out, pixels in copies:
                out[...] = pixels


def wanted_frames(clips: Sequence[Clip], sound_from: int | None = None) -> Iterator[core.Frame]:
    """The wanted frames as they are decoded. Damage counts from a clip's keyframe on, or from the
    rank `sound_from`."""
    return _frames(clips, sum(len(clip.wanted) for clip in clips), clips[0].info.codec, sound_from)


def _frames(
    clips: Iterable[Clip], total: int, codec: str, sound_from: int | None = None
) -> Iterator[core.Frame]:
    before = 0
    with ffmpeg_errors("is damaged", codec):
        for clip, decoder in _started(clips, sound_from):
            yield from iter(decoder.advance, None)
            _check_whole(clip, decoder, before, total)
            before += len(clip.wanted)


def decoded_order(packets: Sequence[core.Packet]) -> list[int]:
    """The indices of the packets that make a frame, in the order in which the decoder gives those.
    That includes frames that an edit list hides."""
    decoder = _open_decoder(packets[0])
    shown = [packet.with_flags(core.KEYFRAME * packet.is_keyframe) for packet in packets]
    decoder.start(shown, list(range(len(packets))), [], [], 0)
    ranks = dict.fromkeys(frame.rank for frame in iter(decoder.advance, None))
    return [rank for rank in ranks if rank is not None]


def _open_decoder(packet: core.Packet) -> core.Decoder:
    stream = packet.stream
    return core.Decoder(stream, stream.decoder_options | _OPTIONS.get(stream.header.codec, {}))


def _started(
    clips: Iterable[Clip], sound_from: int | None = None
) -> Iterator[tuple[Clip, core.Decoder]]:
    info = None
    for clip in clips:
        if clip.info != info:
            info, decoder = clip.info, _open_decoder(clip.packets[0])
        checked = clip.ranks[0] if sound_from is None else sound_from
        decoder.start(clip.packets, clip.ranks, clip.spare, clip.wanted, checked)
        yield clip, decoder


def _check_whole(clip: Clip, decoder: core.Decoder, before: int, total: int) -> None:
    """`before` counts the frames of the sample's earlier clips."""
    number = before + decoder.done
    if decoder.fault == "misordered":
        raise Misordered(f"is damaged: its frames are out of order near frame {number}")
    if decoder.fault:
        raise BadData(f"is damaged near frame {number} of the segment")
    if decoder.done < len(clip.wanted):
        raise BadData(f"is damaged: frame {number} of the segment's {total} does not decode")


def _check_size(first: StreamInfo, later: StreamInfo, framing: Framing) -> None:
    sizes = first.height, first.width, later.height, later.width
    if not framing.scaled and sizes[:2] != sizes[2:]:
        raise Misfit(
            "changes size from {}x{} to {}x{} within the segment: ".format(*sizes)
            + "give a VideoTransform with resize"
        )
