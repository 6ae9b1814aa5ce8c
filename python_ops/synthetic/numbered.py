"""Videos whose frames show their own numbers, so that no frame can pass for another."""

from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from python_ops.media.ffmpeg import ONE_THREAD
from python_ops.synthetic.video import FPS

_GOP = 20
_B_FRAMES = f"keyint={_GOP}:scenecut=0:bframes=3:b-adapt=0"
_X265 = f"log-level=none:pools=none:{_B_FRAMES}"
_VP9 = {"deadline": "realtime", "b": "2M", "g": str(_GOP)}
_CODINGS = {
    "h264": ("libx264", {"preset": "veryfast", "x264-params": _B_FRAMES}),
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": f"{_X265}:open-gop=0"}),
    "hevc with open GOPs": ("libx265", {"preset": "ultrafast", "x265-params": _X265}),
    "vp9": ("libvpx-vp9", {**_VP9, "cpu-used": "8", "auto-alt-ref": "0"}),
    "vp9 with hidden frames": (
        "libvpx-vp9",
        {**_VP9, "cpu-used": "5", "auto-alt-ref": "1", "lag-in-frames": "25"},
    ),
}
# For a bit of 0 and of 1. They differ only in luma, as right decoders disagree at an edge between
# hues. They are strong enough to show the wrong colour matrix, and too weak for it to clip them.
_SHADES = np.array([(130, 40, 50), (210, 120, 130)], np.uint8)
_BT709 = 1  # in ITU-T H.273


class Film(NamedTuple):
    coding: str
    """A key of `_CODINGS`. H.264 and HEVC have B-frames."""
    size: tuple[int, int]
    """(height, width)"""
    frames: int
    bt709: bool = False
    """Else it has no colour tags."""


def paint(number: int, size: tuple[int, int]) -> np.ndarray:
    """(H, W, 3) uint8. Each of the number's 8 bits fills an eighth of any large crop."""
    cells = _SHADES[number >> (np.add.outer(3 * np.arange(8), np.arange(8)) % 8) & 1]
    rows, columns = (np.arange(side) * 8 // side for side in size)
    return cells.take(columns, 1).take(rows, 0)


def write_film(path: Path, film: Film, first: int = 0) -> None:
    """Its frames are numbered from `first`."""
    encoder, options = _CODINGS[film.coding]
    colours = {"dst_colorspace": "ITU709"} if film.bt709 else {}
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream(encoder, FPS, options)
        stream.height, stream.width = film.size
        stream.pix_fmt, stream.thread_count = "yuv420p", 1
        if film.bt709:
            stream.colorspace = _BT709
        for number in range(first, first + film.frames):
            frame: Any = av.VideoFrame.from_ndarray(paint(number, film.size), format="rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", **colours, **ONE_THREAD)))
        container.mux(stream.encode())
