"""Frames of any format and size as upright 8-bit 4:2:0 frames of one size, with their colours."""

from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from python_ops.media.ffmpeg import ONE_THREAD, copied_packet
from python_ops.media.video.clip import StreamInfo
from python_ops.media.video.convert import Size, to_rgb
from python_ops.media.video.core import core
from python_ops.storage.cache import Cache
from python_ops.video.framing import shown_size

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

    def __init__(self, info: StreamInfo, short_side: int | None, cache: Cache) -> None:
        shown = shown_size(info.upright_size, info.pixel_aspect)
        self.height, self.width = packed_size(info.upright_size, shown, short_side)
        self.pixel_aspect = Fraction(1)
        if info.pixel_aspect != 1:
            aspect = Fraction(shown[1] * self.height, shown[0] * self.width)
            self.pixel_aspect = aspect.limit_denominator(1000)
        self.matrix, self.range = _colours(info) or (_BT601, _LIMITED)
        self.transfer, self.primaries = info.transfer, info.primaries
        if info.hdr:
            self.matrix = self.transfer = self.primaries = _BT709
            self.range = _LIMITED
        self._first, self._cache = info, cache
        self._reformat: Any = VideoReformatter().reformat

    def convert(self, frame: core.Frame) -> av.VideoFrame:
        """A new frame, which has none of the old one's timestamps, type or side data."""
        info, options = self._first.at(frame), {"interpolation": _BICUBIC_ROUNDED, **ONE_THREAD}
        if info.hdr or _colours(info) != (self.matrix, self.range):
            size = (self.height, self.width) if info.hdr else None
            rgb = av.VideoFrame.from_ndarray(to_rgb(frame, info, size, self._cache), "rgb24")
            matrix = self.matrix if self.matrix in _OWN_MATRICES else "ITU601"
            options |= {"dst_colorspace": matrix, "dst_color_range": self.range}
            return self._reformat(rgb, self.width, self.height, "yuv420p", **options)
        # Only scale. swscale would change the range between a "yuvj" format and another.
        name = "yuvj420p" if info.pixel_format.startswith("yuvj") else "yuv420p"
        size = (self.height, self.width) if info.transposed else (self.width, self.height)
        scaled = self._reformat(_untagged(frame, info), *size, name, **options)
        upright = av.VideoFrame(self.width, self.height, "yuv420p")
        for pixels, out in zip(_planes(scaled), _planes(upright), strict=True):
            pixels = pixels.T if info.transposed else pixels
            out[:] = pixels[:: -1 if info.flip_y else 1, :: -1 if info.flip_x else 1]
        return upright


def _untagged(frame: core.Frame, info: StreamInfo) -> av.VideoFrame:
    """Its pixels as a frame of PyAV's. The raw decoder takes them in any format."""
    decoder: Any = av.CodecContext.create("rawvideo", "r")
    decoder.height, decoder.width, decoder.pix_fmt = info.height, info.width, info.pixel_format
    return decoder.decode(copied_packet(frame.tobytes()))[0]


def _colours(info: StreamInfo) -> tuple[int, int] | None:
    """The matrix and range that the loader applies to a YUV frame. None for gray and RGB."""
    if not info.pixel_format.startswith("yuv"):
        return None
    matrix = info.colorspace if info.colorspace in _OWN_MATRICES else _BT601
    return matrix, _FULL if info.full_range else _LIMITED


def _planes(frame: av.VideoFrame) -> list[np.ndarray]:
    planes: Any = frame.planes  # Their stubs do not say that they are buffers.
    return [np.ndarray((p.height, p.width), np.uint8, p, 0, (p.line_size, 1)) for p in planes]
