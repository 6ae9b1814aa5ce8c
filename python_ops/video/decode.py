"""Decoding a clip on the CPU, to uint8 frames that are already resized, cropped and gray."""

import itertools
from collections.abc import Iterator
from typing import Any

import av
import msgspec
import numpy as np
from av.video.plane import VideoPlane

from python_ops.errors import BadData
from python_ops.storage.media import ffmpeg_errors
from python_ops.video.augment import Crop
from python_ops.video.clip import Clip, Picture, open_decoder
from python_ops.video.colour import Scaler, check_matrix

_CHUNK_BYTES = 128 * 1024  # Frames are stretched a few at a time, while they are in cache.
_LUMA_FIRST = {"gray", *(f"yuv{j}{kind}p" for j in ("", "j") for kind in (420, 422, 444))}
_KIND = "height", "width", "pixel_format", "colorspace", "color_range"
_BT601 = np.array([0.299, 0.587, 0.114], np.float32)


class Misordered(BadData):
    """The decoder gave frames in another order than their timestamps do."""


def decode_into(clip: Clip, resize: tuple[int, int] | None, crop: Crop, out: np.ndarray) -> None:
    """Fill `out`, (T, H, W, 1 or 3). `crop` is of the upright frame after `resize`."""
    size, done = (clip.picture.height, clip.picture.width), 0
    with ffmpeg_errors("is damaged", clip.picture.codec):
        for kind, frames in itertools.groupby(_in_runs(clip), _kind):
            picture = msgspec.structs.replace(clip.picture, **dict(zip(_KIND, kind, strict=True)))
            check_matrix(picture.colorspace)
            if not resize and (picture.height, picture.width) != size:
                raise BadData(
                    "changes size from {}x{} to {}x{} within the segment: ".format(*size, *kind)
                    + "give a VideoTransform with resize"
                )
            done += _convert(frames, picture, resize, crop, out[done:])


def _kind(frame: av.VideoFrame) -> tuple:
    """What may change within a stream."""
    return frame.height, frame.width, frame.format.name, frame.colorspace, frame.color_range


def _convert(
    frames: Iterator[av.VideoFrame],
    picture: Picture,
    resize: tuple[int, int] | None,
    crop: Crop,
    out: np.ndarray,
) -> int:
    """Write frames of one kind to the start of `out`, and count them."""
    gray = out.shape[-1] == 1
    luma = gray and picture.bt601 and picture.pixel_format in _LUMA_FIRST
    images = _images(frames, picture, Crop(0, 0, *picture.upright_size) if resize else crop, luma)
    if resize:
        scaler = Scaler()
        images = (crop.of(scaler.resize(image, *resize)) for image in images)
    if gray and not luma:
        images = (np.rint(image @ _BT601)[..., None] for image in images)
    step, done = max(1, _CHUNK_BYTES // out[0].size), 0
    while True:
        start = done
        for image in itertools.islice(images, step):
            out[done] = image
            done += 1
        if done == start:
            return done
        if luma and not picture.full_range:
            _stretch(out[start:done])


def _stretch(luma: np.ndarray) -> None:
    """In place, from video's 16 to 235 to the full scale. 255 / 219 is 1 + 12 / 73."""
    luma.clip(np.uint8(16), np.uint8(235), out=luma)
    luma -= np.uint8(16)
    extra = np.multiply(luma, 12, dtype=np.uint16)
    extra += 36  # so that the division rounds
    extra //= 73
    luma += extra.astype(np.uint8)


def _frames(clip: Clip) -> Iterator[av.VideoFrame]:
    """Exactly the wanted frames, each whole."""
    wanted, keyframe = clip.wanted, clip.ranks[0]
    decoder, done, previous = open_decoder(clip.picture), 0, -1
    for packet, rank in zip(clip.packets, clip.ranks, strict=True):
        packet.pts, packet.dts = rank, None
    for frame in itertools.chain.from_iterable(map(decoder.decode, [*clip.packets, None])):
        if (place := frame.pts) is None:
            continue
        if frame.is_corrupt and place >= keyframe and done < len(wanted):
            raise BadData(f"is damaged near frame {done} of the segment")
        if place < previous:
            raise Misordered(f"is damaged: its frames are out of order near frame {done}")
        previous = place
        if done < len(wanted) and place == wanted[done]:
            done += 1
            yield frame
    if done < len(wanted):
        raise BadData(f"is damaged: frame {done} of the segment's {len(wanted)} does not decode")


def _in_runs(clip: Clip) -> Iterator[av.VideoFrame]:
    frames = _frames(clip)
    while run := list(itertools.islice(frames, clip.picture.run)):
        yield from run
        del run


def _images(
    frames: Iterator[av.VideoFrame], picture: Picture, crop: Crop, luma: bool
) -> Iterator[np.ndarray]:
    """The crop of each frame, as a view of its luma plane or of its RGB conversion."""
    shape = (crop.height, crop.width, 1 if luma else 3)
    line_size, offset, strides = 0, 0, (0, 0, 0)
    for frame in frames if luma else map(Scaler().to_rgb, frames):
        plane: Any = VideoPlane(frame, 0)
        if plane.line_size != line_size:
            line_size = plane.line_size
            offset, strides = _geometry(picture, crop, line_size, shape[2])
        yield np.ndarray(shape, np.uint8, plane, offset, strides)


def _geometry(
    picture: Picture, crop: Crop, line_size: int, depth: int
) -> tuple[int, tuple[int, int, int]]:
    """Rotation, crop and mirror as one offset and strides into a plane."""
    down, across = (depth, line_size) if picture.transposed else (line_size, depth)
    (height, width), offset = picture.upright_size, 0
    if picture.flip_y:
        offset, down = offset + (height - 1) * down, -down
    if picture.flip_x:
        offset, across = offset + (width - 1) * across, -across
    offset += crop.top * down + crop.left * across
    if crop.flip:
        offset, across = offset + (crop.width - 1) * across, -across
    return offset, (down, across, 1)
