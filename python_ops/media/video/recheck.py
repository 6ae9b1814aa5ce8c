"""For `check`: a row's frames, sampled and read late, against one straight decode.

Training may ask for any frame of a row, by seeks and skips that reading it whole never takes.
"""

import zlib

import numpy as np

from python_ops.errors import BadData
from python_ops.media.video.convert import to_rgb
from python_ops.media.video.core import core
from python_ops.media.video.decode import wanted_frames
from python_ops.media.video.frame_index import FrameIndex
from python_ops.media.video.gops import cut_clips
from python_ops.media.video.selection import LONG_SECONDS, Selector
from python_ops.media.video.straight import decode_straight
from python_ops.media.video.timing import REACH, Segment, frames_of
from python_ops.storage.cache import Cache

_SAMPLED = 8
_LEAD_SECONDS = 1.0
"""The straight decode begins this much earlier, so that it seldom shares the row's keyframe."""


def recheck(selector: Selector, cache: Cache) -> None:
    """Raises `BadData` if the reads disagree, or if any frame of the row is damaged."""
    row = selector.segment
    start, end = row.offset, selector.long_end() or 0.0
    while start + 2 * LONG_SECONDS < end:  # A long row is never held whole.
        _recheck_stretch(selector, Segment(start, LONG_SECONDS), cache)
        start += LONG_SECONDS
    rest = None if row.duration is None else row.end - start
    _recheck_stretch(selector, Segment(start, rest, row.include_end), cache)


def _recheck_stretch(selector: Selector, stretch: Segment, cache: Cache) -> None:
    early = max(0.0, stretch.offset - _LEAD_SECONDS)
    seconds = None if stretch.duration is None else stretch.end - early + 2 * REACH
    with selector.frame_index(Segment(early, seconds, True)) as index:
        frames = frames_of(index.times, stretch)
        times = [
            index.times[frames[n]] for n in np.linspace(0, len(frames) - 1, _SAMPLED, dtype=int)
        ]
        chosen = sorted({_on_screen(index, time) for time in times})
        decoded = decode_straight(index, range(frames.start, chosen[-1] + 1))
        straight = [_checksum(frame, index, cache) for number, frame in decoded if number in chosen]
        for number, wanted, got in zip(chosen, straight, _read(index, chosen, cache), strict=True):
            _compare(wanted, got, index.times[number], "sampled")
    for place in {len(chosen) // 2, len(chosen) - 1}:
        time = index.times[chosen[place]]
        with selector.frame_index(Segment(time, 0)) as late:
            (got,) = _read(late, [_on_screen(late, time)], cache)
        _compare(straight[place], got, time, "read from that offset")


def _on_screen(index: FrameIndex, time: float) -> int:
    return frames_of(index.times, Segment(time, 0)).start


def _read(index: FrameIndex, chosen: list[int], cache: Cache) -> list[int]:
    return [_checksum(frame, index, cache) for frame in wanted_frames(cut_clips(index, chosen))]


def _checksum(frame: core.Frame, index: FrameIndex, cache: Cache) -> int:
    return zlib.crc32(to_rgb(frame, index.info.at(frame), None, cache).data)


def _compare(wanted: int, got: int, time: float, how: str) -> None:
    if got != wanted:
        raise BadData(
            f"gives another frame at {time:g} s when {how} than when decoded straight through: "
            "encode it again, as `pack video --gop 16` does"
        )
