"""Decoding clips on the CPU, to uint8 frames that are already scaled, cropped and gray."""

import itertools
from collections.abc import Iterable, Iterator
from operator import attrgetter

import av
import msgspec
import numpy as np
from av.video.codeccontext import VideoCodecContext

from python_ops.errors import BadData
from python_ops.media.ffmpeg import PYAV_MAJOR, ffmpeg_errors
from python_ops.media.video.clip import UNTAGGED, Clip, StreamInfo, open_decoder
from python_ops.media.video.colour import check_matrix
from python_ops.media.video.convert import convert
from python_ops.storage.cache import Cache
from python_ops.video.errors import Misfit
from python_ops.video.framing import Framing

_TAGS = {
    "height": "height",
    "width": "width",
    "pixel_format": "format.name",
    "colorspace": "colorspace",
    "color_range": "color_range",
    "interlaced": "interlaced_frame",
} | ({"transfer": "color_trc", "primaries": "color_primaries"} if PYAV_MAJOR >= 17 else {})
"""What may change within a stream, by its names in a `StreamInfo` and in a frame."""
_tags_of = attrgetter(*_TAGS.values())


class Misordered(BadData):
    """The decoder gave frames in another order than their timestamps do."""


def decode_into(
    clips: Iterable[Clip], first: StreamInfo, framing: Framing, out: np.ndarray, cache: Cache
) -> None:
    """Fill `out`, (T, H, W, 1 or 3), with the wanted frames. `first` is the row's first picture."""
    size, done = (first.height, first.width), 0
    with ffmpeg_errors("is damaged", first.codec):
        decoded = _in_runs(clips, first.run, len(out))
        if first.hdr:
            decoded = (_with_matrix(frame, first) for frame in decoded)
        for tags, frames in itertools.groupby(decoded, _tags_of):
            info = _retagged(first, tags)
            if not framing.scaled and (info.height, info.width) != size:
                raise Misfit(
                    "changes size from {}x{} to {}x{} within the segment: ".format(*size, *tags)
                    + "give a VideoTransform with resize"
                )
            done += convert(frames, info, framing, out[done:], cache)


def picture_of(frame: av.VideoFrame, earlier: StreamInfo) -> StreamInfo:
    """The picture of a frame, given that of an earlier one in its stream."""
    return _retagged(earlier, _tags_of(_with_matrix(frame, earlier)))


def _with_matrix(frame: av.VideoFrame, info: StreamInfo) -> av.VideoFrame:
    """HDR may be tagged in the container alone, as mkvmerge does it."""
    if info.hdr and info.tags_hold and frame.colorspace == UNTAGGED:
        frame.colorspace = info.colorspace
    return frame


def _retagged(info: StreamInfo, tags: tuple) -> StreamInfo:
    named = dict(zip(_TAGS, tags, strict=True))
    if info.tags_hold and named.get("transfer") == UNTAGGED:
        del named["transfer"], named["primaries"]
    info = msgspec.structs.replace(info, **named)
    check_matrix(info.colorspace)
    return info


def _in_runs(clips: Iterable[Clip], length: int, total: int) -> Iterator[av.VideoFrame]:
    frames = wanted_frames(clips, total)
    if length == 1:
        return frames
    return itertools.chain.from_iterable(iter(lambda: list(itertools.islice(frames, length)), []))


def wanted_frames(clips: Iterable[Clip], total: int) -> Iterator[av.VideoFrame]:
    """Exactly the wanted frames, each whole."""
    info, before = None, 0
    for clip in clips:
        if clip.info != info:
            info, decoder = clip.info, open_decoder(clip.info)
        wanted, keyframe, done, previous = clip.wanted, clip.ranks[0], 0, -1
        for frame in itertools.chain.from_iterable(_decoded(decoder, clip)):
            if (place := frame.pts) is None:
                continue
            if frame.is_corrupt and place >= keyframe and done < len(wanted):
                raise BadData(f"is damaged near frame {before + done} of the segment")
            if place < previous:
                near = f"near frame {before + done}"
                raise Misordered(f"is damaged: its frames are out of order {near}")
            previous = place
            while done < len(wanted) and place == wanted[done]:
                done += 1
                yield frame
        before += done
        if done < len(wanted):
            raise BadData(f"is damaged: frame {before} of the segment's {total} does not decode")
        decoder.flush_buffers()


def _decoded(decoder: VideoCodecContext, clip: Clip) -> Iterator[list[av.VideoFrame]]:
    """What each packet gives, stamped with its rank."""
    spare = clip.spare
    decoder.skip_frame = "DEFAULT"
    for packet, rank in zip(clip.packets, clip.ranks, strict=True):
        packet.pts, packet.dts = rank, None
        if spare:
            decoder.skip_frame = "NONREF" if rank in spare else "DEFAULT"
        yield decoder.decode(packet)
    yield decoder.decode(None)
