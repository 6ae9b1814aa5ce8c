"""Clips in the form that `fn.decoders.video` needs.

It never seeks and reports no damage, so it gets small files of checked packets. Each starts at a
keyframe, with timestamps from 0 and no edit list.
"""

import bisect
import io
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np

from python_ops.media.ffmpeg import copied_packet
from python_ops.media.video import headers
from python_ops.media.video.clip import Clip
from python_ops.media.video.container import is_entry, open_with_pyav
from python_ops.media.video.core import core
from python_ops.media.video.selection import Selection
from python_ops.video.decoders.chunks import Chunk, decoder_cost, in_chunks
from python_ops.video.decoders.obstacles import clip_obstacle
from python_ops.video.decoders.protocol import Refusal, Request
from python_ops.video.decoders.route import Video

_TICK = Fraction(1, 25)


class DaliDecoder:
    gives_pixels = False

    def decode(self, request: Request, selection: Selection, video: Video) -> np.ndarray:
        """The fragments, end to end."""
        route, cost = request.route, decoder_cost(video.framing)
        most = cost.frames_within(route.budget)
        usual = cost.frames_within(route.budget // route.engines)
        data, parts, times, decoded = bytearray(), [], [], 0
        for clip in selection.clips():
            if obstacle := clip_obstacle(clip, route.gpu):
                raise Refusal(obstacle)
            for part, fragment in fragments_of(clip, usual, most):
                part.fragment = len(data), len(data) + len(fragment)
                parts.append(part)
                data += fragment
            times += clip.times
            decoded += len(clip.packets)
        video.decoder, video.matrix = "dali_decoder", selection.info.colorspace
        video.parts, video.times, video.decoded = parts, times, decoded
        return np.frombuffer(data, np.uint8)


def fragments_of(clip: Clip, usual: int, most: int) -> Iterator[tuple[Chunk, bytes]]:
    """The `in_chunks` of a clip with no `clip_obstacle`. Its file must still be open."""
    with open_with_pyav(clip.packets[0].stream.extent) as (_, template):
        try:
            yield from _fragments(clip, template, usual, most)
        except av.FFmpegError:
            raise Refusal("cannot be repacked") from None


def _fragments(clip: Clip, template: Any, usual: int, most: int) -> Iterator[tuple[Chunk, bytes]]:
    index_of = {rank: index for index, rank in enumerate(clip.ranks)}
    entries = set(_entries(clip))
    keys = sorted(clip.ranks[index] for index in entries)
    for part in in_chunks(clip.wanted, keys, usual, most):
        key = keys[bisect.bisect_right(keys, part.frames[0]) - 1]
        stop = max(index_of[rank] for rank in part.frames) + 1
        kept = [index for index in range(index_of[key], stop) if clip.ranks[index] >= key]
        # A fragment's frames are numbered without the gaps that ranks leave for other packets.
        numbers = {rank: n for n, rank in enumerate(sorted(clip.ranks[index] for index in kept))}
        numbered = [(clip.packets[i], numbers[clip.ranks[i]], i in entries) for i in kept]
        data = _matroska(template, numbered)
        yield Chunk([numbers[rank] for rank in part.frames], part.repeats), data


def _entries(clip: Clip) -> Iterator[int]:
    """The packets at which a fragment can begin."""
    yield 0
    info = clip.info
    for index, packet in enumerate(clip.packets):
        if not (index and packet.is_keyframe):
            continue
        if info.codec == "h264":
            is_closed = headers.is_idr(packet)
        else:
            is_closed = info.codec == "hevc" or min(clip.ranks[index:]) == clip.ranks[index]
        if is_closed and is_entry(info, packet):
            yield index


def _matroska(template: Any, numbered: list[tuple[core.Packet, int, bool]]) -> bytes:
    """Of packets, each with its frame's number and whether decoding can begin at it."""
    delay = max(place - number for place, (_, number, _) in enumerate(numbered))
    file, options = io.BytesIO(), {"avoid_negative_ts": "disabled", "fflags": "+bitexact"}
    with av.open(file, "w", "matroska", container_options=options) as container:
        stream = container.add_stream_from_template(template, opaque=True)
        for place, (original, number, is_key) in enumerate(numbered):
            packet = copied_packet(original)
            packet.stream, packet.time_base, packet.is_keyframe = stream, _TICK, is_key
            packet.pts, packet.dts, packet.duration = number, place - delay, 1
            container.mux_one(packet)
    return file.getvalue()
