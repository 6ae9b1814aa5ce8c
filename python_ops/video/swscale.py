"""The commonest frames, converted to RGB right where they are wanted.

PyAV converts a frame into a buffer of its own, which then has to be copied. Calling its swscale
library directly gives the same bytes without that.
"""

import ctypes
from collections.abc import Iterable
from ctypes import c_char_p, c_int, c_void_p
from functools import cache, lru_cache
from typing import Any

import av
import numpy as np
from av.video.plane import VideoPlane

from python_ops.video.clip import Picture
from python_ops.video.colour import Scaler

_ROW_PIXELS = 32  # swscale writes whole vectors, which must not run past the end of a row.
_BILINEAR, _FULL_RANGE, _ONE = 2, 2, 1 << 16
_P = c_void_p
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "av_get_pix_fmt": (c_int, c_char_p),
    "sws_freeContext": (None, _P),
    "sws_getCoefficients": (_P, c_int),
    "sws_getContext": (_P, *[c_int] * 7, _P, _P, _P),
    "sws_scale": (c_int, _P, _P, _P, c_int, c_int, _P, _P),
    "sws_setColorspaceDetails": (c_int, _P, _P, c_int, _P, *[c_int] * 4),
}


def convert_into(frames: Iterable[av.VideoFrame], picture: Picture, out: np.ndarray) -> int | None:
    """Write whole frames of this picture to the start of `out`, (T, H, W, 3) uint8, and count
    them. None, with no frame taken, if PyAV has to do it."""
    kind = picture.pixel_format, picture.colorspace, picture.color_range
    takes = (
        picture.pixel_format in ("yuv420p", "yuvj420p")
        and not (picture.transposed or picture.flip_x or picture.flip_y or picture.interlaced)
        and not (picture.width % _ROW_PIXELS or picture.height % 2)
        and out.shape[1:] == (picture.height, picture.width, 3)
        and out.flags.c_contiguous
        and _converts_as_pyav(*kind)
    )
    return _convert(frames, *kind, out) if takes else None


def _convert(
    frames: Iterable[av.VideoFrame], pixels: str, matrix: int, scale: int, out: np.ndarray
) -> int:
    library, (_, height, width, _), count = _library(), out.shape, 0
    source, rgb = library.av_get_pix_fmt(pixels.encode()), library.av_get_pix_fmt(b"rgb24")
    context = library.sws_getContext(
        width, height, source, width, height, rgb, _BILINEAR, None, None, None
    )
    if not context:
        raise MemoryError("FFmpeg is out of memory")
    try:
        table = library.sws_getCoefficients(matrix)
        full = scale == _FULL_RANGE or pixels == "yuvj420p"
        library.sws_setColorspaceDetails(context, table, full, table, 1, 0, _ONE, _ONE)
        sources, source_rows = (c_void_p * 4)(), (c_int * 4)()
        targets, target_rows = (c_void_p * 4)(), (c_int * 4)(3 * width)
        places = range(out.ctypes.data, out.ctypes.data + out.nbytes, out[0].size)
        for frame, place in zip(frames, places, strict=False):
            targets[0] = place
            for number in range(3):
                plane: Any = VideoPlane(frame, number)
                sources[number], source_rows[number] = plane.buffer_ptr, plane.line_size
            library.sws_scale(context, sources, source_rows, 0, height, targets, target_rows)
            count += 1
    finally:
        library.sws_freeContext(context)
    return count


@lru_cache(64)
def _converts_as_pyav(pixels: str, matrix: int, scale: int) -> bool:
    """Tried on noise, since the way that PyAV sets up swscale changes with its releases."""
    if _library() is None:
        return False
    side = 2 * _ROW_PIXELS
    noise = np.random.default_rng(0).integers(256, size=(side * 3 // 2, side), dtype=np.uint8)
    frame = av.VideoFrame.from_ndarray(noise, pixels)
    frame.colorspace, frame.color_range = matrix, scale
    ours = np.zeros((2, side, side, 3), np.uint8)
    _convert([frame], pixels, matrix, scale, ours)
    return np.array_equal(ours[0], Scaler().to_rgb(frame).to_ndarray()) and not ours[1].any()


@cache
def _library() -> Any:
    """Looked up through PyAV's module, as other packages load FFmpegs of their own."""
    try:
        library = ctypes.CDLL(av.video.reformatter.__file__)
        for name, (result, *arguments) in _FUNCTIONS.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError):
        return None
    return library
