"""HDR frames, HLG and PQ, tone-mapped to the BT.709 picture that a player shows.

FFmpeg's `scale` filter does it, but takes seconds to set up. So it maps every 8-bit colour once per
machine, and frames are looked up in that table after they have been cropped and scaled.
"""

import gc
import math
import mmap
import struct
from fractions import Fraction
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from av.packet import PacketSideData, packet_sidedata_type_from_literal

from python_ops.media.ffmpeg import PYAV_MAJOR
from python_ops.storage.cache import Cache

PQ, HLG = 16, 18
"""Transfer functions, by their numbers in ITU-T H.273. Primaries are numbered by it too."""
_BT2020, _OTHER_PRIMARIES = 9, (1, 11, 12)  # BT.709 and the two kinds of P3
_PEAKS = 500, 1000, 2000, 4000, 10_000
"""In nits. A video's own is rounded to one of these, so that few tables serve all videos."""
_MASTERING = struct.Struct("=16i4i2i")
"""FFmpeg's mastering display: x and y of red, green, blue and white, then the least and the most
nits, all as fractions; and whether the colours and the nits are given."""
_P3 = 0.68, 0.32, 0.265, 0.69, 0.15, 0.06, 0.3127, 0.329
_SIDE = 4096  # A square of this side holds every colour.
_RULES = 1


class Mastering(NamedTuple):
    """The display that a video was graded on. By default, it has all that PQ and BT.2020 hold."""

    peak_nits: int = _PEAKS[-1]
    is_p3: bool = False


class Hdr(NamedTuple):
    """All that decides how a video is tone-mapped."""

    transfer: int
    primaries: int
    mastering: Mastering | None
    """None for HLG, which is made for any display."""


def hdr_of(transfer: int, primaries: int, mastering: Mastering) -> Hdr | None:
    """None for SDR."""
    if transfer not in (PQ, HLG):
        return None
    primaries = primaries if primaries in _OTHER_PRIMARIES else _BT2020
    return Hdr(transfer, primaries, mastering if transfer == PQ else None)


def mastering_of(data: bytes | None) -> Mastering:
    """From a frame's side data."""
    if not data:
        return Mastering()
    *parts, has_colours, has_nits = _MASTERING.unpack_from(data)
    *colours, _, nits = (n / (d or 1) for n, d in zip(parts[::2], parts[1::2], strict=True))
    nits = nits if has_nits and nits > 0 else _PEAKS[-1]
    peak = min(_PEAKS, key=lambda peak: abs(math.log(nits / peak)))
    return Mastering(peak, bool(has_colours) and math.dist(colours, _P3) < 0.05)


def tone_map(hdr: Hdr, cache: Cache) -> memoryview:
    """For each colour of the HDR signal, read as the number 0xRRGGBB, its three bytes in BT.709."""
    return _table(hdr, cache).data


@lru_cache(16)
def _table(hdr: Hdr, cache: Cache) -> np.ndarray:
    """(2**24, 3) uint8. It is mapped, so that all workers share one copy."""

    def write(file: BinaryIO) -> None:
        file.write(_mapped(hdr).data)
        gc.collect()  # PyAV 16's graph has threads, which a forked child must not find as garbage.

    def read(file: BinaryIO) -> np.ndarray:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(content, np.uint8).reshape(_SIDE**2, 3)

    return cache.load("tone-map", (_RULES, hdr, av.library_versions["libswscale"]), read, write)


def _mapped(hdr: Hdr) -> np.ndarray:
    graph: Any = av.filter.Graph()
    if PYAV_MAJOR >= 17:
        graph.threads = 1
    tags = f"in_transfer={hdr.transfer}:in_primaries={hdr.primaries}"
    graph.link_nodes(
        graph.add_buffer(width=_SIDE, height=256, format="rgb24", time_base=Fraction(1)),
        graph.add("scale", f"{tags}:out_transfer=bt709:out_primaries=bt709:intent=perceptual"),
        graph.add("format", "rgb48le"),
        graph.add("buffersink"),
    ).configure()
    table = np.empty((_SIDE, _SIDE, 3), np.uint8)
    for top in range(0, _SIDE, 256):
        numbers = np.arange(top * _SIDE, (top + 256) * _SIDE, dtype=">u4")
        graph.push(_mastered(numbers.view(np.uint8).reshape(256, _SIDE, 4)[..., 1:], hdr))
        table[top : top + 256] = np.rint(graph.pull().to_ndarray() / np.float32(257))
    return table


def _mastered(image: np.ndarray, hdr: Hdr) -> av.VideoFrame:
    """A frame that tells its mastering. PyAV can attach that only to a packet."""
    decoder: Any = av.CodecContext.create("rawvideo", "r")
    decoder.height, decoder.width, decoder.pix_fmt = *image.shape[:2], "rgb24"
    packet: Any = av.Packet(image.tobytes())
    if hdr.mastering:
        peak, is_p3 = hdr.mastering
        colours = [part for value in _P3 for part in (round(value * 10_000), 10_000)]
        kind = packet_sidedata_type_from_literal("mastering_display_metadata")
        data = PacketSideData(kind, _MASTERING.size)  # type: ignore[call-arg]
        data.update(_MASTERING.pack(*colours, 0, 1, peak, 1, is_p3, True))
        packet.set_sidedata(data)
    return decoder.decode(packet)[0]
