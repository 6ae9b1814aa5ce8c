"""A stream's packets, made fit to be decoded from any keyframe and timed by one clock."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from operator import attrgetter
from typing import Any

import av

from python_ops.errors import BadData
from python_ops.media.video import headers

REORDER = 17
"""No codec decodes this many frames before one that is shown earlier than all of them."""

_LASTING: Any = ("palette", "new_extradata")
"""Side data that comes with one packet and holds for all that follow."""
# These formats are made to be cut and joined anywhere. As in FFmpeg's own program, a leap of more
# than 10 s in them is a new clock, and not a frame that stays on screen.
_BROADCAST, _LEAP_SECONDS = ("mpegts", "mpeg", "ogg"), 10


def _lacks_rate(stream: Any) -> bool:
    """Where a file gives no rate, as in browsers' recordings, FFmpeg may take each tick of its
    clock for a frame."""
    rate = stream.guessed_rate or 0
    return rate >= 1000 and rate * stream.time_base == 1


def frame_rate(stream: Any) -> Fraction:
    guessed = stream.codec_context.framerate if _lacks_rate(stream) else stream.guessed_rate
    return guessed or stream.average_rate or Fraction(25)


def frame_ticks(stream: Any) -> float:
    """How long a frame usually lasts, in the stream's timestamps."""
    rate = frame_rate(stream)
    if stream.container.format.name == "mpeg":
        # FFmpeg guesses from the timestamps, and small frames share one with many others.
        declared = stream.codec_context.framerate or Fraction(0)
        rate = declared if declared >= 2 * rate else rate
    return 1 / (float(rate) * float(stream.time_base or 1))


def counted(stream: Any, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
    """Number the packets. A block's timestamp may land a frame off, so only a gap counts."""
    step, clock = frame_ticks(stream), None
    doubt = step * (3.5 if stream.codec_context.has_b_frames else 1.5)
    for packet in packets:
        if clock is None or (packet.pos and packet.dts and packet.dts - clock > doubt):
            clock = float(packet.dts or 0)
        packet.dts = round(clock)
        held = packet.duration or 0  # longer than a step where fields are repeated
        clock += held if held > 1.25 * step else step
        yield packet


class Packets:
    """Each iteration reads on from where the container stands."""

    def __init__(self, container: Any, stream: Any, indexed: bool) -> None:
        """An `indexed` stream is known to have one clock."""
        self._container, self._stream, self._indexed = container, stream, indexed
        self._side_data: dict[str, Any] = {}
        self.changed = False
        """Whether the packets so far held a change that a seek past it would miss."""
        self.false_keyframes = False
        """Whether any of them was marked as a keyframe against its own header."""

    def __iter__(self) -> Iterator[av.Packet]:
        packets = self._with_side_data()
        return packets if self._indexed else self._on_one_clock(packets)

    def _with_side_data(self) -> Iterator[av.Packet]:
        """Each keyframe gets the palette and the codec header that hold for it. A frame whose
        header says that it is none loses the flag."""
        decoder = self._stream.codec_context
        codec = headers.Codec(decoder.codec.canonical_name, decoder.extradata)
        lasting, lacks_rate = self._side_data, _lacks_rate(self._stream)
        for number, packet in enumerate(self._container.demux(self._stream)):
            if not packet.size:
                continue
            if lacks_rate and packet.duration == 1:
                packet.duration = 0
            if any(packet.iter_sidedata()):
                if packet.has_sidedata("encryption_info"):
                    raise BadData("is encrypted, which is unsupported")
                for kind in filter(packet.has_sidedata, _LASTING):
                    lasting[kind] = packet.get_sidedata(kind)
                    self.changed = self.changed or number > 0
            if packet.is_keyframe and headers.is_keyframe(codec, packet) is False:
                packet.is_keyframe, self.false_keyframes = False, True
            if lasting and packet.is_keyframe:
                for data in lasting.values():
                    packet.set_sidedata(data)
            yield packet

    def _on_one_clock(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Where timestamps start afresh, the new part goes on from the end of the old one."""
        step, shift, latest, end = frame_ticks(self._stream), 0, None, 0.0
        least_for_keyframes, least, most = self._usual_advance(step)
        # In a program stream FFmpeg guesses when a frame is shown from the frames that follow it.
        stamp_of = attrgetter("dts" if self._container.format.name == "mpeg" else "pts")
        ahead: deque[av.Packet] = deque()
        while (packet := ahead.popleft() if ahead else next(packets, None)) is not None:
            stamp = stamp_of(packet)
            if stamp is not None and not packet.is_discard:
                floor = least_for_keyframes if packet.is_keyframe else least
                if latest is not None and not floor <= stamp + shift - latest <= most:
                    # The part's first frame shown may be decoded a little later.
                    ahead.extend(itertools.islice(packets, REORDER - len(ahead)))
                    following = itertools.takewhile(lambda other: not other.is_keyframe, ahead)
                    stamps = [other for other in map(stamp_of, following) if other is not None]
                    shift, latest, self.changed = round(end) - min([stamp, *stamps]), None, True
                if latest is None or stamp + shift > latest:
                    latest = stamp + shift
                    end = latest + (packet.duration or step)
            if shift:
                packet.pts = None if packet.pts is None else packet.pts + shift
                packet.dts = None if packet.dts is None else packet.dts + shift
            yield packet

    def _usual_advance(self, step: float) -> tuple[float, float, float]:
        """How far a timestamp lies beyond all earlier ones, under one clock: at the least for a
        keyframe, which is shown after them all; at the least for other frames; and at the most."""
        name, second = self._container.format.name, 1 / float(self._stream.time_base or 1)
        if name == "avi":  # It has frame numbers, and the timestamps are FFmpeg's guesses.
            return -math.inf, -math.inf, math.inf
        if name not in _BROADCAST:
            return 0, -math.inf, math.inf
        # A program stream stamps blocks, so a frame's own stamp may be a few frames off.
        least_for_keyframes = -4 * step if name == "mpeg" else 1
        least = -max(second, REORDER * step)
        return least_for_keyframes, least, max(_LEAP_SECONDS * second, 2 * REORDER * step)
