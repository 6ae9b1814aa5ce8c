"""The commonest clips, decoded to RGB by FFmpeg's C functions, into memory of ours.

PyAV makes a dozen objects for each frame and converts it into a buffer of its own, which then has
to be copied. This gives the same bytes without either. It gives up at anything unusual, and leaves
it to PyAV to decode the clip or say what is wrong with it.
"""

import errno
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from ctypes import byref, c_char_p, c_int, c_void_p, cast
from functools import lru_cache

import av
import numpy as np

from python_ops.video import libav
from python_ops.video.augment import Crop
from python_ops.video.clip import PADDING, Clip, Picture

_ROW_PIXELS = 32
_NO_TIME = -(2**63)


class _Unusual(Exception):
    """What was written so far must not be used."""


def decode_into(clip: Clip, crop: Crop, out: np.ndarray) -> bool:
    """Fill `out`, contiguous (T, H, W, 3) uint8. False if PyAV has to do it."""
    if not _takes(clip.picture):
        return False
    shape = _padded_shape(clip.picture)
    try:
        with _Decoder(clip) as decoder:
            if crop == Crop(0, 0, *shape[:2]):
                decoder.read(out)
                return True
            run = np.empty((clip.picture.run, *shape), np.uint8)
            for start in range(0, len(out), len(run)):
                decoder.read(frames := run[: len(out) - start])
                out[start : start + len(run)] = crop.of(frames)
    except _Unusual:
        return False
    return True


def _takes(picture: Picture) -> bool:
    return (
        picture.decoder in ("h264", "hevc")
        and picture.pixel_format in ("yuv420p", "yuvj420p")
        and not (picture.transposed or picture.flip_x or picture.flip_y or picture.interlaced)
        and not (picture.width % 2 or picture.height % 2)
        and libav.library() is not None
        and _converts_as_pyav(picture.pixel_format, picture.colorspace, picture.color_range)
    )


def _padded_shape(picture: Picture) -> tuple[int, int, int]:
    """Of a frame with room for swscale to write whole vectors."""
    return picture.height, picture.width + -picture.width % _ROW_PIXELS, 3


class _Decoder(ExitStack):
    """For a clip whose picture `_takes` accepts. Leaving its `with` frees it."""

    def __init__(self, clip: Clip) -> None:
        super().__init__()
        self._lib, self._clip, picture = libav.library(), clip, clip.picture
        kind = picture.pixel_format, picture.colorspace, picture.color_range
        self._scaler = _scaler(self, picture.width, picture.height, *kind)
        self._frames = self.enter_context(closing(self._decode()))

    def read(self, out: np.ndarray) -> None:
        """The next frames, into contiguous (T, H, padded W, 3) uint8."""
        picture, scale = self._clip.picture, self._lib.sws_scale
        _, height, width, depth = out.shape
        assert out.flags.c_contiguous and out.flags.writeable and out.dtype == np.uint8
        assert (height, width, depth) == _padded_shape(picture)
        planes, rows, start = (c_void_p * 4)(), (c_int * 4)(3 * width), out.ctypes.data
        places = range(start, start + out.nbytes, out[0].size)
        for place, frame in zip(places, self._frames, strict=False):
            planes[0], sizes = place, frame + libav.LINE_SIZES_AT
            if scale(self._scaler, frame, sizes, 0, height, planes, rows) != height:
                raise _Unusual

    def _decode(self) -> Generator[int, None, None]:
        """Each wanted frame's address, which holds until the next is asked for."""
        lib, clip, picture = self._lib, self._clip, self._clip.picture
        context, keyframe, wanted, done = self._open(), clip.ranks[0], clip.wanted, 0
        frames = [self._own(lib.av_frame_alloc(), lib.av_frame_free) for _ in range(picture.run)]
        fields = [libav.memory(frame, libav.FRAME.size) for frame in frames]
        pixels = lib.av_get_pix_fmt(picture.pixel_format.encode())
        usual = picture.width, picture.height, pixels, picture.color_range, picture.colorspace
        receive, unpack, held = lib.avcodec_receive_frame, libav.FRAME.unpack_from, 0
        for packet in self._packets():
            if lib.avcodec_send_packet(context, packet):
                raise _Unusual
            while not (status := receive(context, frames[held])):
                width, height, kind, rank, flags, scale, space, faults = unpack(fields[held])
                if (faults or flags & libav.FLAG_CORRUPT) and rank >= keyframe:
                    raise _Unusual
                if rank != wanted[done]:
                    continue
                if (width, height, kind, scale, space) != usual or flags & libav.FLAG_INTERLACED:
                    raise _Unusual
                held, done = held + 1, done + 1
                if held == len(frames) or done == len(wanted):
                    yield from frames[:held]
                    held = 0
            if status != -errno.EAGAIN:
                break
        raise _Unusual

    def _packets(self) -> Iterator[int | None]:
        lib, clip = self._lib, self._clip
        packet = self._own(lib.av_packet_alloc(), lib.av_packet_free)
        fields, start = libav.memory(packet, libav.PACKET.size), cast(c_char_p(clip.data), c_void_p)
        place, fill = start.value or 0, libav.PACKET.pack_into
        for size, rank in zip(clip.sizes, clip.ranks, strict=True):
            fill(fields, 0, 0, rank, _NO_TIME, place, size)
            yield packet
            place += size + len(PADDING)
        yield None

    def _open(self) -> int:
        """As `open_decoder` does."""
        lib, picture = self._lib, self._clip.picture
        codec = lib.avcodec_find_decoder_by_name(picture.decoder.encode())
        context = self._own(lib.avcodec_alloc_context3(codec), lib.avcodec_free_context)
        if extradata := picture.extradata:
            copy = lib.av_memdup(extradata + PADDING, len(extradata) + len(PADDING))
            libav.memory(copy, 1)
            fields = libav.memory(context + libav.EXTRADATA_AT, libav.EXTRADATA.size)
            libav.EXTRADATA.pack_into(fields, 0, copy, len(extradata))
        options = {
            "threads": 1,
            "video_size": f"{picture.width}x{picture.height}",
            "pixel_format": picture.pixel_format,
            "colorspace": picture.colorspace,
            "color_range": picture.color_range,
        } | ({"err_detect": "explode"} if picture.codec == "hevc" else {})
        refused = (
            lib.av_opt_set(context, k.encode(), str(v).encode(), 0) for k, v in options.items()
        )
        if any(refused) or lib.avcodec_open2(context, codec, None):
            raise _Unusual
        return context

    def _own(self, address: int, free: Callable[[object], None]) -> int:
        libav.memory(address, 1)
        self.callback(free, byref(c_void_p(address)))
        return address


def _scaler(owner: ExitStack, width: int, height: int, pixels: str, space: int, scale: int) -> int:
    lib = libav.library()
    source, rgb = lib.av_get_pix_fmt(pixels.encode()), lib.av_get_pix_fmt(b"rgb24")
    size = width, height
    scaler = lib.sws_getContext(*size, source, *size, rgb, libav.SWS_BILINEAR, None, None, None)
    if not scaler:
        raise _Unusual
    owner.callback(lib.sws_freeContext, scaler)
    matrix, full = lib.sws_getCoefficients(space), scale == 2 or pixels == "yuvj420p"
    lib.sws_setColorspaceDetails(scaler, matrix, full, matrix, 1, 0, 1 << 16, 1 << 16)
    return scaler


@lru_cache(64)
def _converts_as_pyav(pixels: str, space: int, scale: int) -> bool:
    """Tried on noise, since the way that PyAV sets up swscale changes with its releases."""
    side = 2 * _ROW_PIXELS
    noise = np.random.default_rng(0).integers(256, size=(side * 3 // 2, side), dtype=np.uint8)
    frame = av.VideoFrame.from_ndarray(noise, pixels)
    frame.colorspace, frame.color_range = space, scale
    ours = np.zeros((side + 1, side, 3), np.uint8)
    sources = (c_void_p * 4)(*(plane.buffer_ptr for plane in frame.planes))
    sizes = (c_int * 4)(*(plane.line_size for plane in frame.planes))
    planes, rows = (c_void_p * 4)(ours.ctypes.data), (c_int * 4)(3 * side)
    try:
        theirs = frame.reformat(format="rgb24", src_color_range=scale, threads=1).to_ndarray()
        with ExitStack() as owner:
            scaler = _scaler(owner, side, side, pixels, space, scale)
            libav.library().sws_scale(scaler, sources, sizes, 0, side, planes, rows)
    except (av.FFmpegError, _Unusual):
        return False
    return np.array_equal(ours[:side], theirs) and not ours[side].any()
