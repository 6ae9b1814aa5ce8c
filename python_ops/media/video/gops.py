"""The packets that some frames need: for each, those from its keyframe on."""

import itertools
from collections.abc import Sequence

import numpy as np

from python_ops.errors import BadData
from python_ops.media.video.clip import Clip
from python_ops.media.video.container import is_entry
from python_ops.media.video.core import core
from python_ops.media.video.frame_index import FrameIndex


def cut_clips(index: FrameIndex, chosen: Sequence[int]) -> list[Clip]:
    """One clip for each stretch of packets that has to be decoded. A GOP with none of the frames
    is in none. `chosen` are indices into `index.times`, which may repeat but never fall."""
    numbers = _array(chosen)
    starts = [*_starts(index, numbers).items(), (len(numbers), 0)]
    return [
        _clip(index, key, numbers[first:after], in_full=False)
        for (first, key), (after, _) in itertools.pairwise(starts)
    ]


def straight_clip(index: FrameIndex, chosen: range) -> Clip:
    """A clip that takes no shortcut: it decodes every packet from the first on."""
    return _clip(index, 0, _array(chosen), in_full=True)


def _array(numbers: Sequence[int]) -> np.ndarray:
    is_range = isinstance(numbers, range)
    return np.arange(numbers[0], numbers[-1] + 1) if is_range else np.array(numbers)


def _clip(index: FrameIndex, start: int, numbers: np.ndarray, in_full: bool) -> Clip:
    wanted = index.shown[numbers]
    if index.incomplete is not None and index.incomplete <= wanted.max():
        raise BadData("is cut off or damaged: a frame is incomplete")
    needed = np.zeros(len(index.packets), bool)
    needed[wanted] = True
    if index.info.codec in ("h264", "hevc") and not needed.all():
        needed |= _witnesses(index, needed)
    part = slice(start, needed.nonzero()[0][-1] + 1)
    skips = not (in_full or needed[part].all()) and _may_skip(index, part)
    return Clip(
        info=index.info,
        packets=index.packets[part],
        ranks=index.ranks[part].tolist(),
        wanted=index.ranks[wanted].tolist(),
        times=list(map(index.times.__getitem__, numbers.tolist())),
        spare=(~needed[part]).tolist() if skips else [],
        regular=index.regular,
        false_keyframes=index.false_keyframes,
    )


def _starts(index: FrameIndex, numbers: np.ndarray) -> dict[int, int]:
    """For each clip, from the place of its first frame in `numbers` to its first packet."""
    starts, wanted = {0: 0}, index.shown[numbers]
    keys = index.table.having(core.KEYFRAME).nonzero()[0]
    # Only after a gap can a frame have a keyframe of its own, beyond all that is decoded anyway.
    for place in [0, *((numbers[1:] - numbers[:-1] > 1).nonzero()[0] + 1).tolist()]:
        reached = wanted[:place].max() if place else -1
        for key in keys[(keys > reached + 1) & (keys <= wanted[place])][::-1].tolist():
            # A frame that is shown before its keyframe leans on the GOP before that.
            is_before = index.ranks[key] <= index.ranks[wanted[place]]
            if is_before and is_entry(index.info, index.packets[key]):
                starts[place] = key
                break
    return starts


def _witnesses(index: FrameIndex, needed: np.ndarray) -> np.ndarray:
    """Further packets to decode, so that wrong timestamps show as frames out of order.

    Some tools stamp a run of B-frames in decoding order. That is right unless its first is a
    reference for the rest, so then the whole run is decoded if any of it is.
    """
    ranks = index.ranks
    is_b = ranks < np.maximum.accumulate(ranks)
    follows_b = np.concatenate([[False], is_b[:-1]])
    run = np.cumsum(~is_b)  # A run of B-frames has the number of the packet before it.
    is_doubtful = np.zeros(run[-1] + 1, bool)
    is_doubtful[run[is_b & ~follows_b & index.table.having(core.REFERENCE)]] = True
    is_doubtful[run[is_b & follows_b & (ranks < np.roll(ranks, 1))]] = False
    is_needed = np.zeros_like(is_doubtful)
    is_needed[run[is_b & needed]] = True
    return is_b & (is_doubtful & is_needed)[run]


def _may_skip(index: FrameIndex, part: slice) -> bool:
    """Whether FFmpeg can be trusted to leave out only frames that nothing refers to."""
    codec = index.info.codec
    if codec == "hevc":  # It says only that no frame of the same temporal layer does.
        return not index.table.having(core.UPPER_LAYER)[part].any()
    # MPEG-4 with irregular timestamps may have two frames in a packet.
    return codec in ("h264", "mpeg1video", "mpeg2video") or (codec == "mpeg4" and index.regular)
