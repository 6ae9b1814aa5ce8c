"""Decoding a clip on the CPU, straight into its place in a batch."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import av
import msgspec
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter

from python_ops.errors import BadData
from python_ops.storage.media import ffmpeg_errors
from python_ops.video import direct
from python_ops.video.clip import Clip, Picture, open_decoder
from python_ops.video.normalization import Curve, Normalization, curve_for

_CHUNK_BYTES = 64 * 1024  # Frames wait to be normalised in a buffer that stays in cache.
_LUMA_FIRST = {"gray", *(f"yuv{j}{kind}p" for j in ("", "j") for kind in (420, 422, 444))}
_BT601 = np.array([0.299, 0.587, 0.114], np.float32)


class Crop(msgspec.Struct, frozen=True):
    """A crop of the upright frame, perhaps mirrored."""

    top: int
    left: int
    height: int
    width: int
    flip: bool = False

    def of(self, frames: np.ndarray) -> np.ndarray:
        """A view of (..., H, W, C) frames."""
        view = frames[..., self.top : self.top + self.height, self.left : self.left + self.width, :]
        return view[..., ::-1, :] if self.flip else view


def decode_into(
    clip: Clip, window: Crop, normalization: Normalization | None, out: np.ndarray
) -> None:
    """Fill `out`, (T, H, W, 1 or 3), with the clip's frames and then zeros."""
    picture, count = clip.picture, len(clip.wanted)
    gray = out.shape[-1] == 1
    luma = gray and picture.bt601 and picture.pixel_format in _LUMA_FIRST
    curve = curve_for(normalization, luma and not picture.full_range, out.dtype.str)
    out[count:] = 0
    if not gray and direct.takes(picture):
        with suppress(direct.Unusual):
            _directly(clip, window, curve, out[:count])
            return
    with ffmpeg_errors("is damaged"):
        _through_pyav(clip, window, curve, luma, out[:count])


def copy_into(
    frames: np.ndarray, window: Crop, normalization: Normalization | None, out: np.ndarray
) -> None:
    """As `decode_into`, from uint8 frames that it gave earlier for the whole picture."""
    _convert(window.of(frames), curve_for(normalization, False, out.dtype.str), out[: len(frames)])
    out[len(frames) :] = 0


def _convert(frames: np.ndarray, curve: Curve | None, out: np.ndarray) -> None:
    if curve is None:
        out[:] = frames
        return
    for start in range(0, len(frames), step := _chunk_frames(out)):
        curve.apply(frames[start : start + step], out[start : start + step])


def _directly(clip: Clip, window: Crop, curve: Curve | None, out: np.ndarray) -> None:
    shape = direct.padded_shape(clip.picture)
    with direct.Decoder(clip) as decoder:
        if curve is None and window == Crop(0, 0, *shape[:2]) and out.flags.c_contiguous:
            decoder.read(out)
            return
        run = np.empty((clip.picture.run, *shape), np.uint8)
        for start in range(0, len(out), len(run)):
            decoder.read(frames := run[: len(out) - start])
            _convert(window.of(frames), curve, out[start : start + len(run)])


def _through_pyav(
    clip: Clip, window: Crop, curve: Curve | None, luma: bool, out: np.ndarray
) -> None:
    images = _images(clip, window, luma)
    if out.shape[-1] == 1 and not luma:
        images = (np.rint(image @ _BT601)[..., None] for image in images)
    step = _chunk_frames(out)
    chunk = np.empty((step, *out.shape[1:]), np.uint8)
    for start in range(0, len(out), step):
        target = out[start : start + step]
        frames = chunk[: len(target)] if curve else target
        for frame, image in zip(frames, images, strict=False):
            frame[:] = image
        if curve:
            curve.apply(frames, target)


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


def _images(clip: Clip, window: Crop, luma: bool) -> Iterator[np.ndarray]:
    """The window of each frame, as a view of its luma plane or of its RGB conversion."""
    scaler = VideoReformatter()
    rgb: Any = av.VideoFormat("rgb24")
    shape = (window.height, window.width, 1 if luma else 3)
    line_size, offset, strides = 0, 0, (0, 0, 0)
    for frame in _in_runs(clip):
        if not luma:
            frame = scaler.reformat(frame, format=rgb, src_color_range=frame.color_range, threads=1)
        elif frame.format.name != clip.picture.pixel_format:
            raise BadData("changes its pixel format within the segment")
        plane: Any = VideoPlane(frame, 0)
        if plane.line_size != line_size:
            line_size = plane.line_size
            offset, strides = _geometry(clip.picture, window, line_size, shape[2])
        yield np.ndarray(shape, np.uint8, plane, offset, strides)


def _geometry(
    picture: Picture, window: Crop, line_size: int, depth: int
) -> tuple[int, tuple[int, int, int]]:
    """Rotation, crop and mirror as one offset and strides into a plane."""
    down, across = (depth, line_size) if picture.transposed else (line_size, depth)
    (height, width), offset = picture.upright_size, 0
    if picture.flip_y:
        offset, down = offset + (height - 1) * down, -down
    if picture.flip_x:
        offset, across = offset + (width - 1) * across, -across
    offset += window.top * down + window.left * across
    if window.flip:
        offset, across = offset + (window.width - 1) * across, -across
    return offset, (down, across, 1)


def _chunk_frames(out: np.ndarray) -> int:
    return max(1, _CHUNK_BYTES // out[0].size)
