"""A stream's packets, timed by one clock, however its container stamps them."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import av
import msgspec
import numpy as np

from python_ops.media.video.core import core

REORDER = 17
"""No codec decodes this many frames before one that is shown earlier than all of them."""
NO_STAMP = -(2**63)
# These formats are made to be cut and joined anywhere. As in FFmpeg's own program, a leap of more
# than 10 s in them is a new clock, and not a frame that stays on screen.
_BROADCAST, _LEAP_SECONDS = ("mpegts", "mpeg", "ogg"), 10

AnyPacket = TypeVar("AnyPacket", core.Packet, av.Packet)
"""A video's sound is read with PyAV, and timed by the same rules."""


class Timebase(msgspec.Struct):
    """What a video stream declares about its timestamps."""

    format: str
    """FFmpeg's name for its container."""
    tick: Fraction
    """The unit of its timestamps, in seconds."""
    guessed_rate: Fraction | None
    average_rate: Fraction | None
    codec_rate: Fraction | None
    has_b_frames: bool

    @property
    def lacks_rate(self) -> bool:
        """Where a file gives no rate, as in browsers' recordings, FFmpeg may take each tick for a
        frame. A packet's duration of one tick then means nothing."""
        rate = self.guessed_rate or 0
        return rate >= 1000 and rate * self.tick == 1

    @property
    def frame_rate(self) -> Fraction:
        guessed = self.codec_rate if self.lacks_rate else self.guessed_rate
        return guessed or self.average_rate or Fraction(25)

    @property
    def frame_ticks(self) -> float:
        """How long a frame usually lasts."""
        rate = self.frame_rate
        # FFmpeg guesses from the timestamps, and in a program stream many small frames share one.
        if self.format == "mpeg" and self.codec_rate and self.codec_rate >= 2 * rate:
            rate = self.codec_rate
        return 1 / (float(rate) * float(self.tick))


class Table(NamedTuple):
    """Packets as arrays, with an item for each."""

    pts: np.ndarray
    dts: np.ndarray
    """Either may be `NO_STAMP`."""
    pos: np.ndarray
    """The offset in the file, or -1."""
    size: np.ndarray
    bits: np.ndarray
    """The flags and traits that `core` names."""

    @staticmethod
    def of(packets: list[core.Packet]) -> "Table":
        return Table(*np.frombuffer(core.packet_table(packets), np.int64).reshape(5, -1))

    def having(self, bits: int) -> np.ndarray:
        return (self.bits & bits).astype(bool)


class Packets:
    """Reads a `VideoStream` on from where it stands. After a seek, make a new one."""

    def __init__(self, stream: Any, indexed: bool, is_counted: bool = False) -> None:
        """An `indexed` stream is known to have one clock, so its packets need no look."""
        self._stream = stream
        self._retimed: Iterator[core.Packet] | None = None
        if is_counted or not indexed:
            packets: Iterator[core.Packet]
            packets = itertools.chain.from_iterable(iter(lambda: stream.read(1), []))
            if not indexed:
                packets = on_one_clock(stream.timebase, packets, self._note_change)
            self._retimed = counted(stream.timebase, packets) if is_counted else packets

    def read(self, count: int, stop: float = -math.inf) -> list[core.Packet]:
        """As `VideoStream.read`."""
        if self._retimed is None:
            return self._stream.read(count, stop)
        return list(itertools.islice(self._retimed, count))

    def _note_change(self) -> None:
        self._stream.changed = True


def counted(timebase: Timebase, packets: Iterator[AnyPacket]) -> Iterator[AnyPacket]:
    """Number the packets. A block's timestamp may land a frame off, so only a gap counts."""
    step, clock = timebase.frame_ticks, None
    gap = step * (3.5 if timebase.has_b_frames else 1.5)
    for packet in packets:
        if clock is None or (packet.pos and packet.dts and packet.dts - clock > gap):
            clock = float(packet.dts or 0)
        packet.dts = round(clock)
        held = packet.duration or 0  # longer than a step where fields are repeated
        clock += held if held > 1.25 * step else step
        yield packet


def on_one_clock(
    timebase: Timebase, packets: Iterator[AnyPacket], on_jump: Callable[[], object] = tuple
) -> Iterator[AnyPacket]:
    """Where timestamps start afresh, the new part goes on from the end of the old one."""
    step, shift, latest, end = timebase.frame_ticks, 0, None, 0.0
    least_for_keyframes, least, most = _usual_advance(timebase)
    # In a program stream FFmpeg guesses when a frame is shown from the frames that follow it.
    stamp_of = attrgetter("dts" if timebase.format == "mpeg" else "pts")
    ahead: deque[AnyPacket] = deque()
    while (packet := ahead.popleft() if ahead else next(packets, None)) is not None:
        stamp = stamp_of(packet)
        if stamp is not None and not packet.is_discard:
            floor = least_for_keyframes if packet.is_keyframe else least
            if latest is not None and not floor <= stamp + shift - latest <= most:
                # The part's first frame shown may be decoded a little later.
                ahead.extend(itertools.islice(packets, REORDER - len(ahead)))
                following = itertools.takewhile(lambda other: not other.is_keyframe, ahead)
                stamps: list[int] = [
                    other for other in map(stamp_of, following) if other is not None
                ]
                shift, latest = round(end) - min([stamp, *stamps]), None
                on_jump()
            if latest is None or stamp + shift > latest:
                latest = stamp + shift
                end = latest + (packet.duration or step)
        if shift:
            packet.pts = None if packet.pts is None else packet.pts + shift
            packet.dts = None if packet.dts is None else packet.dts + shift
        yield packet


def _usual_advance(timebase: Timebase) -> tuple[float, float, float]:
    """How far a timestamp lies beyond all earlier ones, under one clock: at the least for a
    keyframe, which is shown after them all; at the least for other frames; and at the most."""
    name, step, second = timebase.format, timebase.frame_ticks, 1 / float(timebase.tick)
    if name == "avi":  # It has frame numbers, and the timestamps are FFmpeg's guesses.
        return -math.inf, -math.inf, math.inf
    if name not in _BROADCAST:
        return 0, -math.inf, math.inf
    # A program stream stamps blocks, so a frame's own stamp may be a few frames off.
    least_for_keyframes = -4 * step if name == "mpeg" else 1
    least = -max(second, REORDER * step)
    return least_for_keyframes, least, max(_LEAP_SECONDS * second, 2 * REORDER * step)
