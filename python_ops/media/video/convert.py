"""Decoded frames as uint8 pixels: cropped and scaled first, and then upright, in RGB or gray."""

import itertools
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.video.plane import VideoPlane
from msgspec.structs import replace

from python_ops.media.video import swscale
from python_ops.media.video.clip import StreamInfo
from python_ops.media.video.colour import PLANAR, Scaler, cut_frame
from python_ops.media.video.hdr import tone_map
from python_ops.storage.cache import Cache
from python_ops.video.framing import Crop, Framing, Size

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
    frames: Frames, info: StreamInfo, framing: Framing, out: np.ndarray, cache: Cache
) -> int:
    """Write frames that are all like `info` to the start of `out`, and count them."""
    if _is_unchanged(info, framing, out):
        count = sum(1 for _ in swscale.write_rgb(frames, info, out))
        if count > len(out):
            raise IndexError(f"{count} frames were decoded into room for {len(out)}")
        return count
    gray, hdr = out.shape[-1] == 1, info.hdr
    luma = gray and not hdr and info.bt601 and info.pixel_format in ("gray", *_EIGHT_BITS)
    if framing.scaled:
        region = framing.region.moved(framing.source, info.upright_size)
        images = _scaled(frames, info, region, framing.scaled, framing.crop, luma)
    elif luma:
        images = _views(frames, info, framing.crop, 1)
    else:
        images = _cropped(frames, info, framing.crop)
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
        if luma and not info.full_range:
            _stretch(out[start:done])


def _is_unchanged(info: StreamInfo, framing: Framing, out: np.ndarray) -> bool:
    """Whether `out` takes whole frames just as swscale writes them, so that none need be copied."""
    whole = Crop(0, 0, info.height, info.width)
    is_turned = info.transposed or info.flip_x or info.flip_y
    return (
        swscale.takes(info)
        and out.shape[1:] == swscale.padded_shape(info)
        and not (is_turned or framing.scaled or info.hdr)
        and framing.crop == whole
    )


def _scaled(
    frames: Frames, info: StreamInfo, region: Crop, size: Size, crop: Crop, luma: bool
) -> Images:
    scaler = Scaler()
    if region.size == size and (luma or size == info.upright_size):
        images = _views(frames, info, region, 1) if luma else _cropped(frames, info, region)
        return map(crop.of, images)
    is_small = info.height * info.width <= _SMALL
    if luma or is_small or not PLANAR.fullmatch(info.pixel_format):
        images = _views(frames, info, region, 1) if luma else _cropped(frames, info, region)
        return (crop.of(scaler.resize(image, *size)) for image in images)
    # swscale would scale the two fields of an interlaced frame apart, but not those of a copy.
    box, is_whole = _as_stored(info, region), region.size == info.upright_size
    frames = (f if is_whole and not f.interlaced_frame else cut_frame(f, *box[:4]) for f in frames)
    height, width = size[::-1] if info.transposed else size
    frames = (scaler.scale_to_rgb(frame, height, width) for frame in frames)
    return _views(frames, replace(info, height=height, width=width), crop, 3)


def _cropped(frames: Frames, info: StreamInfo, crop: Crop) -> Images:
    """In RGB. Of a large frame, only the blocks that the crop touches are converted."""
    if info.hdr:  # The quick conversion is a level too dark, which tone-mapping would multiply.
        scaler, size = Scaler(), (info.height, info.width)
        return _views((scaler.scale_to_rgb(frame, *size) for frame in frames), info, crop, 3)
    top, left, height, width, _ = _as_stored(info, crop)
    bottom = min(info.height, top + height + -(top + height) % _BLOCK)
    right = min(info.width, left + width + -(left + width) % _BLOCK)
    box = Crop(top - top % _BLOCK, left - left % _BLOCK, 0, 0)
    box = box._replace(height=bottom - box.top, width=right - box.left)
    saved = info.height * info.width - 2 * box.height * box.width
    is_even = not (info.height % 2 or info.width % 2 or info.interlaced)
    if saved >= _LEAST_SAVED and is_even and info.pixel_format in _EIGHT_BITS:
        frames = (cut_frame(frame, *box[:4]) for frame in frames)
        info = replace(info, height=box.height, width=box.width)
        within = Crop(top - box.top, left - box.left, height, width, crop.flip)
        crop = _flipped(info, _transposed(info, within))
    if not swscale.takes(info):
        return _views(map(Scaler().to_rgb, frames), info, crop, 3)
    room = np.empty((1, *swscale.padded_shape(info)), np.uint8)
    offset, strides = _geometry(info, crop, room[0, 0].nbytes, 3)
    image = np.ndarray((*crop.size, 3), np.uint8, room, offset, strides)
    return (image for _ in swscale.write_rgb(frames, info, room))


def _as_stored(info: StreamInfo, crop: Crop) -> Crop:
    """Where a part of the upright frame lies in the frame as it is decoded."""
    return _transposed(info, _flipped(info, crop))


def _transposed(info: StreamInfo, crop: Crop) -> Crop:
    top, left, height, width, flip = crop
    return Crop(left, top, width, height, flip) if info.transposed else crop


def _flipped(info: StreamInfo, crop: Crop) -> Crop:
    (top, left, height, width, flip), (rows, columns) = crop, info.upright_size
    top = rows - top - height if info.flip_y else top
    return Crop(top, columns - left - width if info.flip_x else left, height, width, flip)


def _stretch(luma: np.ndarray) -> None:
    """In place, from video's 16 to 235 to the full scale. 255 / 219 is 1 + 12 / 73."""
    luma.clip(np.uint8(16), np.uint8(235), out=luma)
    luma -= np.uint8(16)
    extra = np.multiply(luma, 12, dtype=np.uint16)
    extra += 36  # so that the division rounds
    extra //= 73
    luma += extra.astype(np.uint8)


def _views(frames: Frames, info: StreamInfo, crop: Crop, depth: int) -> Images:
    """The crop of each frame's first plane, which is luma or packed RGB."""
    shape = (crop.height, crop.width, depth)
    line_size, offset, strides = 0, 0, (0, 0, 0)
    for frame in frames:
        plane: Any = VideoPlane(frame, 0)
        if plane.line_size != line_size:
            line_size = plane.line_size
            offset, strides = _geometry(info, crop, line_size, depth)
        yield np.ndarray(shape, np.uint8, plane, offset, strides)


def _geometry(
    info: StreamInfo, crop: Crop, line_size: int, depth: int
) -> tuple[int, tuple[int, int, int]]:
    """Rotation, crop and mirror as one offset and strides into a plane."""
    down, across = (depth, line_size) if info.transposed else (line_size, depth)
    (height, width), offset = info.upright_size, 0
    if info.flip_y:
        offset, down = offset + (height - 1) * down, -down
    if info.flip_x:
        offset, across = offset + (width - 1) * across, -across
    offset += crop.top * down + crop.left * across
    if crop.flip:
        offset, across = offset + (crop.width - 1) * across, -across
    return offset, (down, across, 1)
