"""Frames of any format and size as upright 8-bit 4:2:0 frames of one size, with their colours."""

from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from python_ops.video.clip import Picture
from python_ops.video.colour import ONE_THREAD, Scaler, check_matrix

_BT601, _LIMITED, _FULL = 6, 1, 2
_OWN_MATRICES = (1, 4, 7, 9)
"""BT.709, FCC, SMPTE 240M and BT.2020, which swscale and ITU-T H.273 number alike. The loader takes
every other tag that it supports for BT.601."""
_BICUBIC_ROUNDED = 0x4 | 0x40000  # swscale's flags. Its faster rounding darkens a picture a little.


def packed_size(size: tuple[int, int], short_side: int | None) -> tuple[int, int]:
    """Even sides in the same ratio, and none larger: (720, 1280) at 256 is (256, 456)."""
    scale = min(1.0, short_side // 2 * 2 / min(size)) if short_side else 1.0
    height, width = (2 * max(1, min(round(side * scale / 2), side // 2)) for side in size)
    return height, width


class Yuv420:
    """Converts a video's frames. They keep the colour matrix and range of the first, if it is YUV,
    because each conversion of those would round the pixels once more."""

    def __init__(self, first: av.VideoFrame, picture: Picture, short_side: int | None) -> None:
        self.height, self.width = packed_size(picture.upright_size, short_side)
        self.matrix, self.range = _colours(first) or (_BT601, _LIMITED)
        self._picture, self._scaler = picture, Scaler()
        self._reformat: Any = VideoReformatter().reformat

    def convert(self, frame: av.VideoFrame) -> av.VideoFrame:
        """A new frame, which has none of the old one's timestamps, type or side data."""
        picture, upright = self._picture, av.VideoFrame(self.width, self.height, "yuv420p")
        for pixels, out in zip(_planes(self._scaled(frame)), _planes(upright), strict=True):
            pixels = pixels.T if picture.transposed else pixels
            out[:] = pixels[:: -1 if picture.flip_y else 1, :: -1 if picture.flip_x else 1]
        return upright

    def _scaled(self, frame: av.VideoFrame) -> av.VideoFrame:
        check_matrix(frame.colorspace)
        size = (self.height, self.width) if self._picture.transposed else (self.width, self.height)
        options = {"interpolation": _BICUBIC_ROUNDED, **ONE_THREAD}
        if _colours(frame) == (self.matrix, self.range):
            # Only scale. swscale would change the range between a "yuvj" format and another.
            frame.colorspace, frame.color_range = _BT601, 0
            name = "yuvj420p" if frame.format.name.startswith("yuvj") else "yuv420p"
            return self._reformat(frame, *size, name, **options)
        rgb = av.VideoFrame.from_ndarray(self._scaler.to_rgb(frame).to_ndarray(), "rgb24")
        matrix = self.matrix if self.matrix in _OWN_MATRICES else "ITU601"
        return self._reformat(
            rgb, *size, "yuv420p", dst_colorspace=matrix, dst_color_range=self.range, **options
        )


def _colours(frame: av.VideoFrame) -> tuple[int, int] | None:
    """The matrix and range that the loader applies to a YUV frame. None for gray and RGB."""
    name = frame.format.name
    if not name.startswith("yuv"):
        return None
    full = frame.color_range == _FULL or name.startswith("yuvj")
    matrix = frame.colorspace if frame.colorspace in _OWN_MATRICES else _BT601
    return matrix, _FULL if full else _LIMITED


def _planes(frame: av.VideoFrame) -> list[np.ndarray]:
    planes: Any = frame.planes  # Their stubs do not say that they are buffers.
    return [np.ndarray((p.height, p.width), np.uint8, p, 0, (p.line_size, 1)) for p in planes]
