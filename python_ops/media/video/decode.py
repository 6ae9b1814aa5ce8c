"""Decoding clips on the CPU. The loop itself is csrc/decoder.c; this sets it up and reports."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from python_ops.errors import BadData, Misfit
from python_ops.media.ffmpeg import ffmpeg_errors
from python_ops.media.video.clip import Clip, StreamInfo
from python_ops.media.video.convert import Framing, converter_for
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


def wanted_frames(clips: Sequence[Clip], sound_from: int | None = None) -> Iterator[core.Frame]:
    """The wanted frames as they are decoded. Damage counts from a clip's keyframe on, or from the
    rank `sound_from`."""
    before, total = 0, sum(len(clip.wanted) for clip in clips)
    with ffmpeg_errors("is damaged", clips[0].info.codec):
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
