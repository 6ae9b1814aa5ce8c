"""The packets of a video's audio track, each with its place on the clock of the frames."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import av

from python_ops.errors import BadData
from python_ops.video.packets import REORDER, Packets, frame_ticks

_APART_SECONDS = 1.0
"""Sound is stored at most this far from the frames that it goes with."""
_JUMP_SECONDS = 0.005


@dataclass(eq=False)
class Part:
    """A stretch of a file with one clock. Files that were joined have one part each."""

    shift: float
    """Added to a timestamp in seconds, it gives the time from the video's first frame."""
    begin: float = -math.inf
    end: float = math.inf
    """From `begin` to `end` its frames are shown, and its sound is heard."""
    position: int = 0
    """Of its first frame in the file."""


class Timed(NamedTuple):
    packet: av.Packet
    start: float
    """In seconds from the video's first frame."""
    part: Part


def demux(container: Any, *streams: Any) -> Iterator[av.Packet]:
    """From where the container stands, without the empty packets that end each stream."""
    try:
        yield from (packet for packet in container.demux(*streams) if packet.size)
    except IndexError:  # PyAV, after our last packet, on a stream that has appeared midway
        return


def first_frame_seconds(container: Any, video: Any) -> float:
    """The presentation timestamp of the first frame shown, found by decoding up to it."""
    packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, demux(container, video))
    decoder = video.codec_context
    frames = (f for packet in itertools.chain(packets, [None]) for f in decoder.decode(packet))
    for number, frame in enumerate(itertools.islice(frames, 4 * REORDER)):
        if frame.pts is not None:
            return (frame.pts - number * frame_ticks(video)) * float(video.time_base)
    raise BadData("has no timestamps on its first frames, so its sound cannot be placed")


def on_one_clock(container: Any, audio: Any, part: Part) -> Iterator[Timed]:
    """For a file that is known to be one part."""
    tick, time = float(audio.time_base), 0.0
    for packet in demux(container, audio):
        time = time if packet.pts is None else packet.pts * tick
        yield Timed(packet, time + part.shift, part)
        time += (packet.duration or 0) * tick


def across_joins(container: Any, video: Any, audio: Any, origin: float) -> Iterator[Timed]:
    """From the start of a file whose clock may start afresh. Each part's sound is shifted just as
    `Packets` shifts its frames. `origin` is the timestamp of the first frame, in seconds."""
    part, coming = Part(-origin), deque[Part]()
    tick, expected, position = float(audio.time_base), None, 0
    for item in _parts_then_sound(container, video, audio, part):
        if isinstance(item, Part):
            coming.append(item)
            continue
        time = (expected or 0.0) if item.pts is None else item.pts * tick
        position = item.pos or position
        while coming and _belongs_to(coming[0], part, time, expected, position):
            part, expected = coming.popleft(), None
        yield Timed(item, time + part.shift, part)
        expected = time + (item.duration or 0) * tick


def _belongs_to(new: Part, old: Part, time: float, expected: float | None, position: int) -> bool:
    """Whether a packet is the first of the next part. `expected` is the end of the one before.

    Its position alone does not tell, as sound is stored a little before or after its frames.
    """
    is_past = position >= new.position
    if expected is None:
        return is_past
    jump = time - expected
    if abs(jump) > _JUMP_SECONDS:
        return is_past or abs(jump + new.shift - old.shift) < abs(jump)
    # The sound's own clock runs on. It changes over once it has covered the old part's frames.
    return is_past and time + old.shift >= old.end and time + new.shift < new.begin + _APART_SECONDS


def _parts_then_sound(
    container: Any, video: Any, audio: Any, part: Part
) -> Iterator[Part | av.Packet]:
    """The parts after `part`, and the audio packets, held back so that each follows its part."""
    tap, tick, step = _Tap(container, audio), float(video.time_base), frame_ticks(video)
    held: deque[tuple[float, av.Packet]] = deque()
    first_shift, shift, reached = part.shift, 0, -math.inf
    for packet in Packets(tap, video, indexed=False):
        stamp, stored = _stamp(packet), tap.stamps.popleft()
        if stamp is None or stored is None:
            continue
        if stamp - stored != shift:
            shift, part.end = stamp - stored, reached
            part = Part(first_shift + shift * tick, reached, position=packet.pos or 0)
            yield part
        shown = stamp if packet.pts is None else packet.pts
        reached = max(reached, (shown + (packet.duration or step)) * tick + first_shift)
        held.extend((reached, sound) for sound in tap.sound)
        tap.sound.clear()
        while held and held[0][0] < reached - _APART_SECONDS:
            yield held.popleft()[1]
    yield from (sound for _, sound in held)
    yield from tap.sound


def _stamp(packet: av.Packet) -> int | None:
    return packet.dts if packet.pts is None else packet.pts


class _Tap:
    """Stands in for a container. While `Packets` reads the video from it, it keeps the audio
    packets that pass, and the video's timestamps as they were before any shift."""

    def __init__(self, container: Any, audio: Any) -> None:
        self._container, self._audio, self.format = container, audio, container.format
        self.sound: list[av.Packet] = []
        self.stamps: deque[int | None] = deque()

    def demux(self, video: Any) -> Iterator[av.Packet]:
        for packet in demux(self._container, video, self._audio):
            if packet.stream_index == video.index:
                self.stamps.append(_stamp(packet))
                yield packet
            else:
                self.sound.append(packet)
