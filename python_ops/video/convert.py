"""Decoded frames as uint8 pixels: cropped and scaled first, and then upright, in RGB or gray."""

import itertools
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.video.plane import VideoPlane
from msgspec.structs import replace

from python_ops.storage.cache import Cache
from python_ops.video import swscale
from python_ops.video.clip import Picture
from python_ops.video.colour import PLANAR, Scaler, cut_frame
from python_ops.video.framing import Crop, Framing, Size
from python_ops.video.hdr import tone_map

Frames = Iterator[av.VideoFrame]
Images = Iterator[np.ndarray]
"""Each may be overwritten when the next is taken."""

_CHUNK_BYTES = 128 * 1024  # Frames are stretched a few at a time, while they are in cache.
_EIGHT_BITS = {f"yuv{j}{kind}p" for j in ("", "j") for kind in (420, 422, 444)}
_BT601 = np.array([0.299, 0.587, 0.114], np.float32)
_BLOCK = 16  # A part that is cut at multiples of this is converted just as within its frame.
_LEAST_SAVED = 256 * 256  # pixels, for cutting to pay
# Frames of up to this many pixels become RGB before they are scaled. That costs them little, and
# their colour is so coarse that scaling it first would show at every edge.
_SMALL = 224 * 224


def convert(
    frames: Frames, picture: Picture, framing: Framing, out: np.ndarray, cache: Cache
) -> int:
    """Write frames that are all like `picture` to the start of `out`, and count them."""
    if _is_unchanged(picture, framing, out):
        count = sum(1 for _ in swscale.write_rgb(frames, picture, out))
        if count > len(out):
            raise IndexError(f"{count} frames were decoded into room for {len(out)}")
        return count
    gray, hdr = out.shape[-1] == 1, picture.hdr
    luma = gray and not hdr and picture.bt601 and picture.pixel_format in ("gray", *_EIGHT_BITS)
    if framing.scaled:
        region = framing.region.moved(framing.source, picture.upright_size)
        images = _scaled(frames, picture, region, framing.scaled, framing.crop, luma)
    elif luma:
        images = _views(frames, picture, framing.crop, 1)
    else:
        images = _cropped(frames, picture, framing.crop)
    if hdr:
        images = (tone_map(image, hdr, cache) for image in images)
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


def _is_unchanged(picture: Picture, framing: Framing, out: np.ndarray) -> bool:
    """Whether `out` takes whole frames just as swscale writes them, so that none need be copied."""
    whole = Crop(0, 0, picture.height, picture.width)
    is_turned = picture.transposed or picture.flip_x or picture.flip_y
    return (
        swscale.takes(picture)
        and out.shape[1:] == swscale.padded_shape(picture)
        and not (is_turned or framing.scaled or picture.hdr)
        and framing.crop == whole
    )


def _scaled(
    frames: Frames, picture: Picture, region: Crop, size: Size, crop: Crop, luma: bool
) -> Images:
    scaler = Scaler()
    if region.size == size and (luma or size == picture.upright_size):
        images = _views(frames, picture, region, 1) if luma else _cropped(frames, picture, region)
        return map(crop.of, images)
    is_small = picture.height * picture.width <= _SMALL
    if luma or is_small or not PLANAR.fullmatch(picture.pixel_format):
        images = _views(frames, picture, region, 1) if luma else _cropped(frames, picture, region)
        return (crop.of(scaler.resize(image, *size)) for image in images)
    # swscale would scale the two fields of an interlaced frame apart, but not those of a copy.
    box, is_whole = _as_stored(picture, region), region.size == picture.upright_size
    frames = (f if is_whole and not f.interlaced_frame else cut_frame(f, *box[:4]) for f in frames)
    height, width = size[::-1] if picture.transposed else size
    frames = (scaler.scale_to_rgb(frame, height, width) for frame in frames)
    return _views(frames, replace(picture, height=height, width=width), crop, 3)


def _cropped(frames: Frames, picture: Picture, crop: Crop) -> Images:
    """In RGB. Of a large frame, only the blocks that the crop touches are converted."""
    if picture.hdr:  # The quick conversion is a level too dark, which tone-mapping would multiply.
        scaler, size = Scaler(), (picture.height, picture.width)
        return _views((scaler.scale_to_rgb(frame, *size) for frame in frames), picture, crop, 3)
    top, left, height, width, _ = _as_stored(picture, crop)
    bottom = min(picture.height, top + height + -(top + height) % _BLOCK)
    right = min(picture.width, left + width + -(left + width) % _BLOCK)
    box = Crop(top - top % _BLOCK, left - left % _BLOCK, 0, 0)
    box = box._replace(height=bottom - box.top, width=right - box.left)
    saved = picture.height * picture.width - 2 * box.height * box.width
    is_even = not (picture.height % 2 or picture.width % 2 or picture.interlaced)
    if saved >= _LEAST_SAVED and is_even and picture.pixel_format in _EIGHT_BITS:
        frames = (cut_frame(frame, *box[:4]) for frame in frames)
        picture = replace(picture, height=box.height, width=box.width)
        within = Crop(top - box.top, left - box.left, height, width, crop.flip)
        crop = _flipped(picture, _transposed(picture, within))
    if not swscale.takes(picture):
        return _views(map(Scaler().to_rgb, frames), picture, crop, 3)
    room = np.empty((1, *swscale.padded_shape(picture)), np.uint8)
    offset, strides = _geometry(picture, crop, room[0, 0].nbytes, 3)
    image = np.ndarray((*crop.size, 3), np.uint8, room, offset, strides)
    return (image for _ in swscale.write_rgb(frames, picture, room))


def _as_stored(picture: Picture, crop: Crop) -> Crop:
    """Where a part of the upright frame lies in the frame as it is decoded."""
    return _transposed(picture, _flipped(picture, crop))


def _transposed(picture: Picture, crop: Crop) -> Crop:
    top, left, height, width, flip = crop
    return Crop(left, top, width, height, flip) if picture.transposed else crop


def _flipped(picture: Picture, crop: Crop) -> Crop:
    (top, left, height, width, flip), (rows, columns) = crop, picture.upright_size
    top = rows - top - height if picture.flip_y else top
    return Crop(top, columns - left - width if picture.flip_x else left, height, width, flip)


def _stretch(luma: np.ndarray) -> None:
    """In place, from video's 16 to 235 to the full scale. 255 / 219 is 1 + 12 / 73."""
    luma.clip(np.uint8(16), np.uint8(235), out=luma)
    luma -= np.uint8(16)
    extra = np.multiply(luma, 12, dtype=np.uint16)
    extra += 36  # so that the division rounds
    extra //= 73
    luma += extra.astype(np.uint8)


def _views(frames: Frames, picture: Picture, crop: Crop, depth: int) -> Images:
    """The crop of each frame's first plane, which is luma or packed RGB."""
    shape = (crop.height, crop.width, depth)
    line_size, offset, strides = 0, 0, (0, 0, 0)
    for frame in frames:
        plane: Any = VideoPlane(frame, 0)
        if plane.line_size != line_size:
            line_size = plane.line_size
            offset, strides = _geometry(picture, crop, line_size, depth)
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
