"""Frames of any format and size as upright 8-bit 4:2:0 frames of one size, with their colours."""

from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from python_ops.media.video.clip import StreamInfo
from python_ops.media.video.colour import ONE_THREAD, Scaler
from python_ops.media.video.decode import picture_of
from python_ops.media.video.hdr import tone_map
from python_ops.storage.cache import Cache
from python_ops.video.framing import Size, shown_size

_BT709, _BT601, _LIMITED, _FULL = 1, 6, 1, 2
_OWN_MATRICES = (1, 4, 7, 9)
"""BT.709, FCC, SMPTE 240M and BT.2020, which swscale and ITU-T H.273 number alike. The loader takes
every other tag that it supports for BT.601."""
_BICUBIC_ROUNDED = 0x4 | 0x40000  # swscale's flags. Its faster rounding darkens a picture a little.


def packed_size(size: Size, shown: Size, short_side: int | None) -> Size:
    """Even sides in the ratio that is shown, as far as none gets larger than it is stored:
    (720, 1280) at 256 is (256, 456)."""
    scale = short_side // 2 * 2 / min(shown) if short_side else 1.0
    height, width = (
        2 * max(1, min(round(wanted * scale / 2), stored // 2))
        for stored, wanted in zip(size, shown, strict=True)
    )
    return height, width


class Yuv420:
    """Converts a video's frames. They keep the colour matrix and range of the first, if it is YUV,
    because each conversion of those would round the pixels once more. HDR becomes BT.709."""

    def __init__(
        self, first: av.VideoFrame, info: StreamInfo, short_side: int | None, cache: Cache
    ) -> None:
        shown = shown_size(info.upright_size, info.pixel_aspect)
        self.height, self.width = packed_size(info.upright_size, shown, short_side)
        self.pixel_aspect = Fraction(1)
        if info.pixel_aspect != 1:
            aspect = Fraction(shown[1] * self.height, shown[0] * self.width)
            self.pixel_aspect = aspect.limit_denominator(1000)
        self.matrix, self.range = _colours(first) or (_BT601, _LIMITED)
        self.transfer, self.primaries = info.transfer, info.primaries
        if info.hdr:
            self.matrix = self.transfer = self.primaries = _BT709
            self.range = _LIMITED
        self._picture, self._cache, self._scaler = info, cache, Scaler()
        self._reformat: Any = VideoReformatter().reformat

    def convert(self, frame: av.VideoFrame) -> av.VideoFrame:
        """A new frame, which has none of the old one's timestamps, type or side data."""
        info, upright = self._picture, av.VideoFrame(self.width, self.height, "yuv420p")
        for pixels, out in zip(_planes(self._scaled(frame)), _planes(upright), strict=True):
            pixels = pixels.T if info.transposed else pixels
            out[:] = pixels[:: -1 if info.flip_y else 1, :: -1 if info.flip_x else 1]
        return upright

    def _scaled(self, frame: av.VideoFrame) -> av.VideoFrame:
        hdr = picture_of(frame, self._picture).hdr
        size = (self.height, self.width) if self._picture.transposed else (self.width, self.height)
        options = {"interpolation": _BICUBIC_ROUNDED, **ONE_THREAD}
        if not hdr and _colours(frame) == (self.matrix, self.range):
            # Only scale. swscale would change the range between a "yuvj" format and another.
            frame.colorspace, frame.color_range = _BT601, 0
            name = "yuvj420p" if frame.format.name.startswith("yuvj") else "yuv420p"
            return self._reformat(frame, *size, name, **options)
        if hdr:
            small = self._scaler.scale_to_rgb(frame, *size[::-1]).to_ndarray()
            pixels = tone_map(small, hdr, self._cache)
        else:
            pixels = self._scaler.to_rgb(frame).to_ndarray()
        rgb = av.VideoFrame.from_ndarray(pixels, "rgb24")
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
