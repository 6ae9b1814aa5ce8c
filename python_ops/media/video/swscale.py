"""Progressive 8-bit 4:2:0 frames, which most video has, converted to RGB in memory of ours.

PyAV would make a new frame for each, which then has to be copied. So this calls the swscale library
that PyAV has loaded. It uses only public functions, and knows none of FFmpeg's structures.
"""

import ctypes
import struct
from collections.abc import Iterable, Iterator
from ctypes import c_char_p, c_int, c_void_p
from functools import cache
from typing import Any

import av
import numpy as np
from av.video.plane import VideoPlane

from python_ops.media.video.clip import UNTAGGED, StreamInfo

_ROW_PIXELS = 32  # swscale writes whole vectors, which must not run past the end of a row.
_BILINEAR, _ONE = 2, 1 << 16
_PLANES, _LINE_SIZES = struct.Struct("3P"), struct.Struct("3i")
_P = c_void_p
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "av_get_pix_fmt": (c_int, c_char_p),
    "sws_freeContext": (None, _P),
    "sws_getCoefficients": (_P, c_int),
    "sws_getContext": (_P, *[c_int] * 7, _P, _P, _P),
    "sws_setColorspaceDetails": (c_int, _P, _P, c_int, _P, *[c_int] * 4),
}


def takes(info: StreamInfo) -> bool:
    """For any other frame, the pixels depend on tags that only PyAV can hand to swscale."""
    is_even = not (info.height % 2 or info.width % 2)
    return info.pixel_format in ("yuv420p", "yuvj420p") and is_even and not info.interlaced


def padded_shape(info: StreamInfo) -> tuple[int, int, int]:
    return info.height, info.width + -info.width % _ROW_PIXELS, 3


def write_rgb(frames: Iterable[av.VideoFrame], info: StreamInfo, out: np.ndarray) -> Iterator[None]:
    """Write frames that are all like `info` to `out`, and yield after each.

    `out` is uint8: frames of the `padded_shape`. After its last, the first is written again.
    """
    if not (out.flags.carray and out.dtype == np.uint8 and out.shape[1:] == padded_shape(info)):
        raise ValueError(f"cannot write frames of {padded_shape(info)} to {out.shape}")
    library, context = _library(), _context(info)
    sources, source_rows = (c_void_p * 4)(), (c_int * 4)()
    targets, target_rows = (c_void_p * 4)(), (c_int * 4)(out[0, 0].nbytes)
    first, step, count = out.ctypes.data, out[0].nbytes, len(out)
    try:
        for number, frame in enumerate(frames):
            y, u, v = VideoPlane(frame, 0), VideoPlane(frame, 1), VideoPlane(frame, 2)
            _PLANES.pack_into(sources, 0, y.buffer_ptr, u.buffer_ptr, v.buffer_ptr)
            _LINE_SIZES.pack_into(source_rows, 0, y.line_size, u.line_size, v.line_size)
            targets[0], height = first + number % count * step, info.height
            rows = library.sws_scale(context, sources, source_rows, 0, height, targets, target_rows)
            if rows != height:
                raise RuntimeError(f"swscale converted {rows} of a frame's {height} rows")
            yield None
    finally:
        library.sws_freeContext(context)


def _context(info: StreamInfo) -> c_void_p:
    library, size = _library(), (info.width, info.height)
    yuv, rgb = library.av_get_pix_fmt(b"yuv420p"), library.av_get_pix_fmt(b"rgb24")
    context = c_void_p(library.sws_getContext(*size, yuv, *size, rgb, _BILINEAR, None, None, None))
    if not context:
        raise MemoryError("FFmpeg is out of memory")
    matrix = library.sws_getCoefficients(info.colorspace or UNTAGGED)  # 0, RGB, says nothing.
    library.sws_setColorspaceDetails(context, matrix, info.full_range, matrix, 1, 0, _ONE, _ONE)
    return context


@cache
def _library() -> Any:
    """Looked up through PyAV's module, as other packages load FFmpegs of their own.

    `sws_scale` is not declared, as checking its arguments would double the cost of a call.
    """
    library = ctypes.CDLL(av.video.reformatter.__file__)
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
