"""Decoding a clip on the CPU, to uint8 frames that are already resized, cropped and gray."""

import itertools
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter

from python_ops.errors import BadData
from python_ops.storage.media import ffmpeg_errors
from python_ops.video import direct
from python_ops.video.augment import Crop
from python_ops.video.clip import Clip, Picture, open_decoder

_CHUNK_BYTES = 128 * 1024  # Frames are stretched a few at a time, while they are in cache.
_LUMA_FIRST = {"gray", *(f"yuv{j}{kind}p" for j in ("", "j") for kind in (420, 422, 444))}
_BT601 = np.array([0.299, 0.587, 0.114], np.float32)
_BILINEAR_FULL_COLOUR = 0x2 | 0x2000 | 0x4000  # swscale's flags; by default it halves the chroma


def decode_into(clip: Clip, resize: tuple[int, int] | None, crop: Crop, out: np.ndarray) -> None:
    """Fill `out`, (T, H, W, 1 or 3). `crop` is of the upright frame after `resize`."""
    picture, gray = clip.picture, out.shape[-1] == 1
    if not (gray or resize) and direct.decode_into(clip, crop, out):
        return
    luma = gray and picture.bt601 and picture.pixel_format in _LUMA_FIRST
    images = _images(clip, Crop(0, 0, *picture.upright_size) if resize else crop, luma)
    if resize:
        images = map(crop.of, _resized(images, *resize))
    if gray and not luma:
        images = (np.rint(image @ _BT601)[..., None] for image in images)
    step = max(1, _CHUNK_BYTES // out[0].size)
    with ffmpeg_errors("is damaged"):
        for start in range(0, len(out), step):
            frames = out[start : start + step]
            for frame, image in zip(frames, images, strict=False):
                frame[:] = image
            if luma and not picture.full_range:
                _stretch(frames)


def _stretch(luma: np.ndarray) -> None:
    """In place, from video's 16 to 235 to the full scale. 255 / 219 is 1 + 12 / 73."""
    luma.clip(np.uint8(16), np.uint8(235), out=luma)
    luma -= np.uint8(16)
    extra = np.multiply(luma, 12, dtype=np.uint16)
    extra += 36  # so that the division rounds
    extra //= 73
    luma += extra.astype(np.uint8)


def _resized(images: Iterator[np.ndarray], height: int, width: int) -> Iterator[np.ndarray]:
    """Bilinear, and antialiased where it shrinks."""
    scaler: Any = VideoReformatter()
    for image in images:
        gray = image.shape[-1] == 1
        pixels = np.ascontiguousarray(image[..., 0] if gray else image)
        frame = av.VideoFrame.from_numpy_buffer(pixels, "gray" if gray else "rgb24")
        frame = scaler.reformat(
            frame, width, height, interpolation=_BILINEAR_FULL_COLOUR, threads=1
        )
        yield frame.to_ndarray().reshape(height, width, -1)


def _frames(clip: Clip) -> Iterator[av.VideoFrame]:
    """Exactly the wanted frames, each whole and of the same size."""
    picture, wanted, keyframe = clip.picture, clip.wanted, clip.ranks[0]
    decoder, done = open_decoder(picture), 0
    for packet in [*clip.packets(), None]:
        for frame in decoder.decode(packet):
            rank = frame.pts
            if frame.is_corrupt and rank is not None and rank >= keyframe:
                raise BadData(f"is damaged near frame {done} of the segment")
            if rank != wanted[done]:
                continue
            if frame.width != picture.width or frame.height != picture.height:
                raise BadData(
                    f"changes size from {picture.height}x{picture.width} "
                    f"to {frame.height}x{frame.width} within the segment"
                )
            yield frame
            done += 1
            if done == len(wanted):
                return
    raise BadData(f"is damaged: frame {done} of the segment's {len(wanted)} does not decode")


def _in_runs(clip: Clip) -> Iterator[av.VideoFrame]:
    frames = _frames(clip)
    while run := list(itertools.islice(frames, clip.picture.run)):
        yield from run
        del run


def _images(clip: Clip, crop: Crop, luma: bool) -> Iterator[np.ndarray]:
    """The crop of each frame, as a view of its luma plane or of its RGB conversion."""
    scaler = VideoReformatter()
    rgb: Any = av.VideoFormat("rgb24")
    shape = (crop.height, crop.width, 1 if luma else 3)
    line_size, offset, strides = 0, 0, (0, 0, 0)
    for frame in _in_runs(clip):
        if not luma:
            frame = scaler.reformat(frame, format=rgb, src_color_range=frame.color_range, threads=1)
        elif frame.format.name != clip.picture.pixel_format:
            raise BadData("changes its pixel format within the segment")
        plane: Any = VideoPlane(frame, 0)
        if plane.line_size != line_size:
            line_size = plane.line_size
            offset, strides = _geometry(clip.picture, crop, line_size, shape[2])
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
