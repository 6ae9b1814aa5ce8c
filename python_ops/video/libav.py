"""The few C functions and fields of PyAV's own FFmpeg that `direct` needs."""

import ctypes
import struct
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

import av

_KNOWN = {"libavutil": 60, "libavcodec": 62, "libswscale": 9}
"""FFmpeg 8. Fields keep their places only within a major version, so others go through PyAV."""

FRAME = struct.Struct("=104x ii 4x i 16x q 132x ii 8x i 24x i")
"""Of an AVFrame: width, height, format, pts, flags, color_range, colorspace, decode_error_flags."""
LINE_SIZES_AT = 64
"""Of an AVFrame, which begins with its planes' addresses."""
PACKET = struct.Struct("=Q qq Q i")
"""Of an AVPacket: buf, pts, dts, data and size."""
EXTRADATA, EXTRADATA_AT = struct.Struct("=Q i"), 72
"""Of an AVCodecContext."""
FLAG_CORRUPT, FLAG_INTERLACED, SWS_BILINEAR = 1, 8, 2

_P = c_void_p
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "av_frame_alloc": (_P,),
    "av_frame_free": (None, _P),
    "av_get_pix_fmt": (c_int, c_char_p),
    "av_memdup": (_P, c_char_p, c_size_t),
    "av_opt_set": (c_int, _P, c_char_p, c_char_p, c_int),
    "av_packet_alloc": (_P,),
    "av_packet_free": (None, _P),
    "avcodec_alloc_context3": (_P, _P),
    "avcodec_find_decoder_by_name": (_P, c_char_p),
    "avcodec_free_context": (None, _P),
    "avcodec_open2": (c_int, _P, _P, _P),
    "avcodec_receive_frame": (c_int, _P, _P),
    "avcodec_send_packet": (c_int, _P, _P),
    "sws_freeContext": (None, _P),
    "sws_getCoefficients": (_P, c_int),
    "sws_getContext": (_P, *[c_int] * 7, _P, _P, _P),
    "sws_scale": (c_int, _P, _P, _P, c_int, c_int, _P, _P),
    "sws_setColorspaceDetails": (c_int, _P, _P, c_int, _P, *[c_int] * 4),
}


@cache
def library() -> Any:
    """None where it is not the FFmpeg that these fields were taken from."""
    majors = {name: av.library_versions[name][0] for name in _KNOWN}
    if majors != _KNOWN or ctypes.sizeof(c_void_p) != 8:
        return None
    try:
        # Symbols are looked up through PyAV's module, as other packages load FFmpegs of their own.
        found = ctypes.CDLL(av.video.reformatter.__file__)
        for name, (result, *arguments) in _FUNCTIONS.items():
            function = getattr(found, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError):
        return None
    return found


def memory(address: int | None, size: int) -> Any:
    """The start of a structure that FFmpeg has allocated."""
    if not address:
        raise MemoryError("FFmpeg is out of memory")
    return (ctypes.c_char * size).from_address(address)
