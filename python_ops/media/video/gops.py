"""The packets that some frames need: for each, those from its keyframe on."""

import itertools
from collections.abc import Sequence

import av

from python_ops.errors import BadData
from python_ops.media.video import headers
from python_ops.media.video.clip import Clip
from python_ops.media.video.frame_index import FrameIndex
from python_ops.media.video.keyframes import is_entry


def cut_clips(line: FrameIndex, chosen: Sequence[int]) -> list[Clip]:
    """One clip for each stretch of packets that has to be decoded. A GOP with none of the frames
    is in none. `chosen` are indices into `line.times`, which may repeat but never fall."""
    ranks = [0] * len(line.packets)
    for rank, index in enumerate(line.order):
        ranks[index] = rank
    indices = [line.shown[number] for number in chosen]
    if line.incomplete is not None and line.incomplete <= max(indices):
        raise BadData("is cut off or damaged: a frame is incomplete")
    starts = _starts(line, ranks, chosen)
    clips = []
    for (start, first), (_, after) in itertools.pairwise([*starts, (0, len(indices))]):
        wanted = indices[first:after]
        needed = {*wanted, *_witnesses(line, ranks, wanted)}
        stop = max(needed) + 1
        spare = stop - start > len(needed) and _may_skip(line, line.packets[start:stop])
        clips.append(
            Clip(
                info=line.info,
                packets=line.packets[start:stop],
                ranks=ranks[start:stop],
                wanted=[ranks[index] for index in wanted],
                times=[line.times[number] for number in chosen[first:after]],
                spare={ranks[i] for i in range(start, stop) if i not in needed} if spare else set(),
                regular=line.regular,
                false_keyframes=line.false_keyframes,
            )
        )
    return clips


def _starts(line: FrameIndex, ranks: list[int], chosen: Sequence[int]) -> list[tuple[int, int]]:
    """For each clip its first packet, and the place in `chosen` of its first frame."""
    starts, reached, previous = {0: 0}, -1, -2
    for place, number in enumerate(chosen):
        index = line.shown[number]
        for key in range(index, reached + 1, -1) if number > previous + 1 else ():
            # A frame that is shown before its keyframe leans on the GOP before that.
            if ranks[key] <= ranks[index] and is_entry(line.info, line.packets[key]):
                starts[place] = key
                break
        reached, previous = max(reached, index), number
    return [(key, place) for place, key in starts.items()]


def _witnesses(line: FrameIndex, ranks: list[int], wanted: list[int]) -> list[int]:
    """Further packets to decode, so that wrong timestamps show as frames out of order.

    Some tools stamp the B-frames between two other frames in decoding order. That is right unless
    one of them is a reference for the rest, so then they are all decoded.
    """
    found, asked = [], set(wanted)
    if line.info.codec not in ("h264", "hevc") or len(asked) == len(ranks):
        return []
    latest = list(itertools.accumulate(ranks, max))
    for _, places in itertools.groupby(range(len(ranks)), latest.__getitem__):
        _, *group = places
        if asked.isdisjoint(group) or asked.issuperset(group):
            continue
        in_turn = all(ranks[a] < ranks[b] for a, b in itertools.pairwise(group))
        if in_turn and headers.is_reference(line.info, line.packets[group[0]]):
            found += group
    return found


def _may_skip(line: FrameIndex, packets: list[av.Packet]) -> bool:
    """Whether FFmpeg can be trusted to leave out only frames that nothing refers to."""
    codec = line.info.codec
    if codec == "hevc":  # It says only that no frame of the same temporal layer does.
        return not any(headers.temporal_layer(line.info, packet) for packet in packets)
    # MPEG-4 with irregular timestamps may have two frames in a packet.
    return codec in ("h264", "mpeg1video", "mpeg2video") or (codec == "mpeg4" and line.regular)
