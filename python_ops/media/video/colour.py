"""Converting and scaling frames with swscale, alike in every PyAV that we run on."""

import re
from typing import Any

import av
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter

from python_ops.errors import BadData
from python_ops.media.ffmpeg import PYAV_MAJOR
from python_ops.media.video.clip import UNTAGGED

_MATRICES = {0, 1, 2, 3, 4, 5, 6, 7, 9}
"""Those that swscale applies, by their numbers in ITU-T H.273."""
_OTHER_MATRICES = {
    8: "YCgCo",
    10: "BT.2020 constant luminance",
    11: "SMPTE ST 2085",
    12: "chromaticity-derived non-constant luminance",
    13: "chromaticity-derived constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}
_RGB, _RESERVED, _FULL_RANGE = 0, 3, 2
_BILINEAR_FULL_COLOUR = 0x2 | 0x2000 | 0x4000  # swscale's flags; by default it halves the chroma
_BILINEAR_EVERY_PIXEL = 0x2 | 0x2000
PLANAR = re.compile(r"yuv[ja]?4(20|22|44)p(\d\dle)?")
"""The pixel formats that `cut_frame` takes."""
# PyAV 17 and later would start a thread for each core.
ONE_THREAD: dict[str, Any] = {"threads": 1} if PYAV_MAJOR >= 17 else {}


def check_matrix(matrix: int) -> None:
    if matrix not in _MATRICES:
        name = _OTHER_MATRICES.get(matrix, f"number {matrix}")
        raise BadData(f"has the colour matrix {name}, which is unsupported: convert it to BT.709")


def cut_frame(frame: av.VideoFrame, top: int, left: int, height: int, width: int) -> av.VideoFrame:
    """A copy of a part of a frame, in the frame's own format."""
    part = av.VideoFrame(width, height, frame.format.name)
    part.colorspace, part.color_range = frame.colorspace, frame.color_range
    dtype = np.dtype("u2" if frame.format.name.endswith("le") else "u1")

    def pixels(plane: Any) -> np.ndarray:
        strides = plane.line_size, dtype.itemsize
        return np.ndarray((plane.height, plane.width), dtype, plane, 0, strides)

    for number in range(len(frame.format.components)):
        source, target = pixels(VideoPlane(frame, number)), pixels(VideoPlane(part, number))
        # A colour plane may have half the rows, or half the columns.
        down, across = top >> (len(source) < frame.height), left >> (source.shape[1] < frame.width)
        target[:] = source[down : down + len(target), across : across + target.shape[1]]
    return part


class Scaler:
    """For frames that are all alike."""

    def __init__(self) -> None:
        self._reformat: Any = VideoReformatter().reformat
        self._pack: Any = VideoReformatter().reformat
        self._rgb: dict[str, Any] = {"format": av.VideoFormat("rgb24"), **ONE_THREAD}

    def to_rgb(self, frame: av.VideoFrame) -> av.VideoFrame:
        return self._converted(frame, self._rgb)

    def scale_to_rgb(self, frame: av.VideoFrame, height: int, width: int) -> av.VideoFrame:
        """Bilinear, and antialiased where it shrinks. It scales first, and then converts."""
        # With a colour for every pixel, swscale has vector code only for separate planes.
        options = {"format": "gbrp", "interpolation": _BILINEAR_EVERY_PIXEL, **ONE_THREAD}
        planes = self._converted(frame, options | {"height": height, "width": width})
        return self._pack(planes, **self._rgb)

    def _converted(self, frame: av.VideoFrame, options: dict[str, Any]) -> av.VideoFrame:
        matrix, scale = frame.colorspace, frame.color_range
        if matrix in (_RGB, _RESERVED) and not frame.format.is_rgb:  # a tag that says nothing
            frame.colorspace = UNTAGGED
        if PYAV_MAJOR >= 17:
            return self._reformat(frame, src_color_range=scale, **options)
        # PyAV 16 applies the matrix and the range only if it is asked for different ones.
        scale = _FULL_RANGE if frame.format.name.startswith(("yuvj", "gray", "ya")) else scale
        return self._reformat(frame, src_color_range=scale, dst_colorspace=-1, **options)

    def resize(self, image: np.ndarray, height: int, width: int) -> np.ndarray:
        """(H, W, 1 or 3) uint8. Bilinear, and antialiased where it shrinks."""
        gray = image.shape[-1] == 1
        pixels = np.ascontiguousarray(image[..., 0] if gray else image)
        frame = av.VideoFrame.from_numpy_buffer(pixels, "gray" if gray else "rgb24")
        options = {"interpolation": _BILINEAR_FULL_COLOUR, **ONE_THREAD}
        scaled = self._reformat(frame, width, height, **options)
        return scaled.to_ndarray().reshape(height, width, -1)
