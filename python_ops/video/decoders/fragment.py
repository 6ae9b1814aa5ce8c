"""Clips in the form that `fn.decoders.video` needs.

It never seeks and reports no damage, so it gets small files of checked packets. Each starts at a
keyframe, with timestamps from 0 and no edit list.
"""

import bisect
import io
from collections.abc import Iterator
from fractions import Fraction

import av

from python_ops.media.video import headers
from python_ops.media.video.clip import Clip, numbered_copy
from python_ops.media.video.keyframes import is_entry
from python_ops.video.decoders.chunks import Chunk, in_chunks

_TICK = Fraction(1, 25)


def fragments_of(clip: Clip, usual: int, most: int) -> Iterator[tuple[Chunk, bytes]]:
    """The `in_chunks` of a clip with no `clip_obstacle`. Its file must still be open.

    Raises:
        av.FFmpegError: The packets cannot be repacked.
    """
    index_of = {rank: index for index, rank in enumerate(clip.ranks)}
    entries = set(_entries(clip))
    keys = sorted(clip.ranks[index] for index in entries)
    for part in in_chunks(clip.wanted, keys, usual, most):
        key = keys[bisect.bisect_right(keys, part.frames[0]) - 1]
        stop = max(index_of[rank] for rank in part.frames) + 1
        kept = [index for index in range(index_of[key], stop) if clip.ranks[index] >= key]
        # A fragment's frames are numbered without the gaps that ranks leave for other packets.
        numbers = {rank: n for n, rank in enumerate(sorted(clip.ranks[index] for index in kept))}
        data = _matroska([(clip.packets[i], numbers[clip.ranks[i]], i in entries) for i in kept])
        yield Chunk([numbers[rank] for rank in part.frames], part.repeats), data


def _entries(clip: Clip) -> Iterator[int]:
    """The packets at which a fragment can begin."""
    yield 0
    info = clip.info
    for index, packet in enumerate(clip.packets):
        if not (index and packet.is_keyframe):
            continue
        if info.codec == "h264":
            is_closed = headers.is_idr(info, packet)
        else:
            is_closed = info.codec == "hevc" or min(clip.ranks[index:]) == clip.ranks[index]
        if is_closed and is_entry(info, packet):
            yield index


def _matroska(numbered: list[tuple[av.Packet, int, bool]]) -> bytes:
    """Of packets, each with its frame's number and whether decoding can begin at it."""
    delay = max(place - number for place, (_, number, _) in enumerate(numbered))
    file, options = io.BytesIO(), {"avoid_negative_ts": "disabled", "fflags": "+bitexact"}
    with av.open(file, "w", "matroska", container_options=options) as container:
        stream = container.add_stream_from_template(numbered[0][0].stream, opaque=True)
        for place, (original, number, is_key) in enumerate(numbered):
            packet = numbered_copy(original, number)
            packet.stream, packet.time_base, packet.is_keyframe = stream, _TICK, is_key
            packet.dts, packet.duration = place - delay, 1
            container.mux_one(packet)
    return file.getvalue()
