"""The packets of a video's audio track, each with its place on the clock of the frames."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import av

from python_ops.errors import BadData
from python_ops.media.ffmpeg import PYAV_MAJOR
from python_ops.media.video.packets import REORDER, Packets, counted, frame_ticks

_APART_SECONDS = 1.0
"""Sound is stored at most this far from the frames that it goes with."""
JUMP_SECONDS = 0.005
"""Timestamps that miss each other by more than this are not merely rounded."""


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


def timed_packets(
    container: Any, video: Any, audio: Any, origin: float, indexed: bool
) -> Iterator[Timed]:
    """From the start of a file. An `indexed` one is known to have one clock."""
    if not indexed:
        return _across_joins(container, video, audio, origin)
    if PYAV_MAJOR >= 17:
        video.discard = av.stream.Discard.all
    return on_one_clock(container, audio, Part(-origin))


def on_one_clock(container: Any, audio: Any, part: Part) -> Iterator[Timed]:
    """For a file that is known to be one part."""
    tick, time = float(audio.time_base), 0.0
    for packet in demux(container, audio):
        time = time if packet.pts is None else packet.pts * tick
        yield Timed(packet, time + part.shift, part)
        time += (packet.duration or 0) * tick


def _across_joins(container: Any, video: Any, audio: Any, origin: float) -> Iterator[Timed]:
    """From the start of a file whose clock may start afresh. Each part's sound moves with its
    frames. `origin` is the timestamp of the first frame, in seconds."""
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
    if abs(jump) > JUMP_SECONDS:
        return is_past or abs(jump + new.shift - old.shift) < abs(jump)
    # The sound's own clock runs on. It changes over once it has covered the old part's frames.
    return is_past and time + old.shift >= old.end and time + new.shift < new.begin + _APART_SECONDS


def _parts_then_sound(
    container: Any, video: Any, audio: Any, part: Part
) -> Iterator[Part | av.Packet]:
    """The parts after `part`, and the audio packets, held back so that each follows its part."""
    tap, held = _Tap(container, audio), deque[tuple[float, av.Packet]]()
    moved, reached, first = 0, -math.inf, part
    frames = itertools.chain(_frames(tap, video, origin=-part.shift), [None])
    for frame, following in itertools.pairwise(frames):
        assert frame is not None
        if frame.stored is not None:
            # Where a part's keyframe has no decoding timestamp, only the next frame is moved.
            witness = following if frame.is_key and following and not following.is_key else frame
            if witness.moved != moved:
                moved, part.end = witness.moved, reached
                part = Part(-math.inf, reached, position=frame.position)
                yield part
            # The frame with the lowest timestamp is shown when the part begins.
            if part is not first and reached < part.begin + _APART_SECONDS / 2:
                part.shift = max(part.shift, part.begin - frame.stored)
        reached = max(reached, frame.end)
        held.extend((reached, packet) for packet in tap.sound)
        tap.sound.clear()
        while held and held[0][0] < reached - _APART_SECONDS:
            yield held.popleft()[1]
    yield from (packet for _, packet in held)
    yield from tap.sound


class _Frame(NamedTuple):
    stored: float | None
    """Its presentation timestamp in the file, in seconds."""
    moved: int
    """The ticks that `Packets` has added to that."""
    end: float
    """In seconds from the video's first frame."""
    position: int
    is_key: bool


def _frames(tap: "_Tap", video: Any, origin: float) -> Iterator[_Frame]:
    """The video's packets in decoding order, timed as its timeline times them."""
    tick, step, moved = float(video.time_base), frame_ticks(video), 0
    zero: float | None = None
    packets: Iterator[Any] = iter(Packets(tap, video, indexed=False))
    if is_counted := tap.format.name == "mpeg":
        packets = counted(video, packets)
    for packet in packets:
        pts = tap.stamps.popleft()
        moved = moved if pts is None else packet.pts - pts
        stamp = packet.dts if is_counted or pts is None else packet.pts
        if zero is None:
            zero = stamp * tick if is_counted else origin
        if is_counted and not moved and pts is not None and pts * tick < origin - tick:
            zero += step * tick  # It leans on a frame before the file's start, and is never shown.
        end = -math.inf if stamp is None else (stamp + (packet.duration or step)) * tick - zero
        stored = None if pts is None else pts * tick
        yield _Frame(stored, moved, end, packet.pos or 0, packet.is_keyframe)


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
                self.stamps.append(packet.pts)
                yield packet
            else:
                self.sound.append(packet)
