"""Decoding clips on the CPU, to uint8 frames that are already scaled, cropped and gray."""

import itertools
from collections.abc import Iterable, Iterator
from operator import attrgetter

import av
import msgspec
import numpy as np
from av.video.codeccontext import VideoCodecContext

from python_ops.errors import BadData
from python_ops.storage.media import ffmpeg_errors
from python_ops.video.clip import Clip, Picture, open_decoder
from python_ops.video.colour import check_matrix
from python_ops.video.convert import convert
from python_ops.video.framing import Framing

_KIND = "height", "width", "pixel_format", "colorspace", "color_range", "interlaced"
"""What may change within a stream, by its names in a `Picture`. `_kind` gives it of a frame."""
_kind = attrgetter(
    "height", "width", "format.name", "colorspace", "color_range", "interlaced_frame"
)


class Misordered(BadData):
    """The decoder gave frames in another order than their timestamps do."""


def decode_into(clips: Iterable[Clip], first: Picture, framing: Framing, out: np.ndarray) -> None:
    """Fill `out`, (T, H, W, 1 or 3), with the wanted frames. `first` is the row's first picture."""
    size, done = (first.height, first.width), 0
    with ffmpeg_errors("is damaged", first.codec):
        for kind, frames in itertools.groupby(_in_runs(clips, first.run, len(out)), _kind):
            picture = msgspec.structs.replace(first, **dict(zip(_KIND, kind, strict=True)))
            check_matrix(picture.colorspace)
            if not framing.scaled and (picture.height, picture.width) != size:
                raise BadData(
                    "changes size from {}x{} to {}x{} within the segment: ".format(*size, *kind)
                    + "give a VideoTransform with resize"
                )
            done += convert(frames, picture, framing, out[done:])


def _in_runs(clips: Iterable[Clip], length: int, total: int) -> Iterator[av.VideoFrame]:
    frames = _frames(clips, total)
    if length == 1:
        return frames
    return itertools.chain.from_iterable(iter(lambda: list(itertools.islice(frames, length)), []))


def _frames(clips: Iterable[Clip], total: int) -> Iterator[av.VideoFrame]:
    """Exactly the wanted frames, each whole."""
    picture, before = None, 0
    for clip in clips:
        if clip.picture != picture:
            picture, decoder = clip.picture, open_decoder(clip.picture)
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
