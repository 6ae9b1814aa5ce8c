"""Finding a video's audio track, and timing its packets by the video's frames.

Times are in seconds from the first frame shown. An `origin` is that frame's timestamp in seconds.
This is the only module of `media.audio` that uses `media.video`.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import av

from python_ops.errors import BadData
from python_ops.media.audio.packet_decoder import PacketDecoder, demux
from python_ops.media.audio.unsupported import codec_name
from python_ops.media.ffmpeg import PYAV_MAJOR
from python_ops.media.video.container import VideoStream, open_with_pyav
from python_ops.media.video.frame_index import FrameIndex
from python_ops.media.video.headers import Codec, is_keyframe
from python_ops.media.video.layout import has_one_index
from python_ops.media.video.packets import REORDER, Timebase, counted, on_one_clock
from python_ops.media.video.timing import OVERRUN_SECONDS
from python_ops.storage.extents import Extent

JUMP_SECONDS = 0.005
"""A gap between timestamps that is longer than this is real, and not due to rounding."""
_INTERLEAVE_SECONDS = 1.0
"""Audio is stored at most this far from the frames that it goes with."""
_TRIED_PACKETS = 50


@dataclass(eq=False)
class Clock:
    """What timestamps count from. A video made by concatenating files has one for each file."""

    shift: float
    """Added to a timestamp in seconds, it gives the time from the video's first frame."""
    begin: float = -math.inf
    end: float = math.inf
    """Its frames are shown from `begin` to `end`. Its audio is cut to the same times."""
    position: int = 0
    """The byte offset of its first frame."""


class TimedPacket(NamedTuple):
    packet: av.Packet
    start: float
    clock: Clock


class SeekFailed(Exception):
    """No seek lands early enough, so the file must be read from its start."""


class TrackDemuxer:
    """The packets of a video's audio track. `open_track` makes one."""

    def __init__(self, extent: Extent, container: Any, video: Any, origin: float) -> None:
        self._extent, self._container, self._video, self._origin = extent, container, video, origin
        self.stream = audio_stream(extent, container, video)
        self.tick = float(self.stream.time_base)
        self.format: str = container.format.name
        self._indexed = has_one_index(extent, self.format, video.codec_context.pix_fmt)

    def packets(self) -> Iterator[TimedPacket]:
        """From the start of the file."""
        if not self._indexed:  # It may be concatenated files, which only its frames can tell.
            return _on_many_clocks(self._container, self._video, self.stream, self._origin)
        if PYAV_MAJOR >= 17:
            self._video.discard = av.stream.Discard.all
        return self._on_one_clock(Clock(-self._origin))

    def can_seek(self, seekable: Callable[[Extent], bool]) -> bool:
        """`seekable` is asked only about a file without a trusted index."""
        return self.format != "mpeg" and (self._indexed or seekable(self._extent))

    def seek(self, time: float, clock: Clock) -> Iterator[TimedPacket]:
        """Packets from `time` or before. Seeks are approximate, so step back until one is early."""
        # MP4 has an index of every track. Other formats list only the video's keyframes.
        stream = self.stream if self.format.startswith("mov,") else self._video
        margin = 0.0
        while time - margin > 0:
            try:
                target = int((time - margin - clock.shift) / stream.time_base)
                self._container.seek(target, stream=stream)
            except av.FFmpegError:
                break
            packets = self._on_one_clock(clock)
            landed = next((timed for timed in packets if timed.packet.pts is not None), None)
            if landed and landed.start <= time:
                return itertools.chain([landed], packets)
            margin = margin * 3 + 1
        raise SeekFailed

    def _on_one_clock(self, clock: Clock) -> Iterator[TimedPacket]:
        time = 0.0
        for packet in demux(self._container, self.stream):
            time = time if packet.pts is None else packet.pts * self.tick
            yield TimedPacket(packet, time + clock.shift, clock)
            time += (packet.duration or 0) * self.tick


@contextmanager
def open_track(extent: Extent, origin: float) -> Iterator[TrackDemuxer]:
    with open_with_pyav(extent) as (container, video):
        if container.format.name != "mpeg":
            yield TrackDemuxer(extent, container, video, origin)
            return
        # A program stream's `origin` may be when its first frame is decoded, and not shown.
        origin = _first_frame_seconds(container, video)
    with open_with_pyav(extent) as (container, video):
        yield TrackDemuxer(extent, container, video, origin)


def _first_frame_seconds(container: Any, video: Any) -> float:
    """The presentation timestamp of the first frame shown, found by decoding up to it."""
    packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, demux(container, video))
    decoder = video.codec_context
    frames = (f for packet in itertools.chain(packets, [None]) for f in decoder.decode(packet))
    for number, frame in enumerate(itertools.islice(frames, 4 * REORDER)):
        if frame.pts is not None:
            return (frame.pts - number * _timebase(video).frame_ticks) * float(video.time_base)
    raise BadData("has no timestamps on its first frames, so its sound cannot be placed")


def audio_stream(extent: Extent, container: Any, video: Any) -> Any:
    """The first track that can be decoded, with default tracks first. It is enabled for `demux`."""
    streams = container.streams
    if not streams.audio:
        raise BadData("has no audio track: give the row an audio_filepath, or leave it out")
    # Keep to the video's programme of a broadcast. Streams of one programme share a best track.
    best = streams.best("audio", video)
    tracks = [s for s in streams.audio if s.codec_context and streams.best("audio", s) == best]
    if not tracks:
        name = codec_name(extent) or "an unknown codec"
        raise BadData(
            f"has its sound in {name}, which is unsupported: FFmpeg has no decoder for it"
        )
    tracks.sort(key=lambda track: not track.disposition & av.stream.Disposition.default)
    working = (track for track in tracks if len(tracks) > 1 and _can_decode(extent, track.index))
    return _enabled(next(working, tracks[0]))


def _enabled(stream: Any) -> Any:
    if PYAV_MAJOR >= 17:  # `open_with_pyav` has disabled every stream but the video.
        stream.discard = av.stream.Discard.default
    return stream


def _can_decode(extent: Extent, stream_index: int) -> bool:
    with open_with_pyav(extent) as (container, _):
        track = _enabled(container.streams[stream_index])
        decoder = PacketDecoder(track, check_crc=False)
        packets = itertools.islice(demux(container, track), _TRIED_PACKETS)
        return any(decoder.decode(p)[0] for p in packets if not p.has_sidedata("encryption_info"))


def hold_last_frame(index: FrameIndex) -> FrameIndex:
    """Extend the last frame to the end of the audio, if that is well past it, as a player does.

    A screen recorder writes no frame while nothing moves. The index's extent must still be open.
    """
    if not (index.complete and index.stream.header.sound_seconds):
        return index
    # The header rules out most files. It cannot prove the audio is there: a file may be cut off.
    declared = None if index.joined else _declared_end(index.stream)
    if declared is not None and declared <= index.end + OVERRUN_SECONDS:
        return index
    with open_track(index.stream.extent, index.origin_seconds) as track:
        played = ((p, start) for p, start, _ in track.packets() if not p.is_discard)
        end = max((start + (p.duration or 0) * track.tick for p, start in played), default=0.0)
    return index._replace(end=end) if end > index.end + OVERRUN_SECONDS else index


def _declared_end(stream: VideoStream) -> float | None:
    if stream.file_seconds is None:
        return None
    # FFmpeg leaves an AVI's PCM tracks out of its duration, but gives their lengths as frames.
    tracks = stream.header.sound_seconds if stream.header.format == "avi" else []
    return max([stream.file_seconds, *tracks])


def _timebase(video: Any) -> Timebase:
    codec, rates = video.codec_context, (video.guessed_rate, video.average_rate)
    name = video.container.format.name
    return Timebase(name, video.time_base, *rates, codec.framerate, codec.has_b_frames)


def _on_many_clocks(container: Any, video: Any, audio: Any, origin: float) -> Iterator[TimedPacket]:
    """For concatenated files: the audio of each is shifted by as much as its frames are."""
    clock, coming = Clock(-origin), deque[Clock]()
    tick, expected, position = float(audio.time_base), None, 0
    for item in _clocks_and_packets(container, video, audio, clock):
        if isinstance(item, Clock):
            coming.append(item)
            continue
        time = (expected or 0.0) if item.pts is None else item.pts * tick
        position = item.pos or position
        while coming and _starts(coming[0], clock, time, expected, position):
            clock, expected = coming.popleft(), None
        yield TimedPacket(item, time + clock.shift, clock)
        expected = time + (item.duration or 0) * tick


def _starts(new: Clock, old: Clock, time: float, expected: float | None, position: int) -> bool:
    """Whether an audio packet is the first on the new clock. The one before ended at `expected`.

    Its position alone does not tell, as audio is stored a little before or after its frames.
    """
    is_past = position >= new.position
    if expected is None:
        return is_past
    jump = time - expected
    if abs(jump) > JUMP_SECONDS:
        return is_past or abs(jump + new.shift - old.shift) < abs(jump)
    # Only the video's timestamps jumped. Switch once the audio has covered the old clock's frames.
    is_covered = time + old.shift >= old.end
    return is_past and is_covered and time + new.shift < new.begin + _INTERLEAVE_SECONDS


def _clocks_and_packets(
    container: Any, video: Any, audio: Any, first: Clock
) -> Iterator[Clock | av.Packet]:
    """The clocks after `first`, and the audio packets, delayed so that each follows its clock."""
    splitter, delayed = _Splitter(container, video, audio), deque[tuple[float, av.Packet]]()
    shift_ticks, reached, clock = 0, -math.inf, first
    frames = itertools.chain(_video_frames(splitter, video, origin=-first.shift), [None])
    for frame, following in itertools.pairwise(frames):
        assert frame is not None
        if frame.stored_pts is not None:
            # Where a file's first keyframe has no decoding timestamp, the shift shows a frame late.
            judged = following if frame.is_key and following and not following.is_key else frame
            if judged.shift_ticks != shift_ticks:
                shift_ticks, clock.end = judged.shift_ticks, reached
                clock = Clock(-math.inf, reached, position=frame.position)
                yield clock
            # Of a clock's first frames, the one with the lowest timestamp is shown at `begin`.
            if clock is not first and reached < clock.begin + _INTERLEAVE_SECONDS / 2:
                clock.shift = max(clock.shift, clock.begin - frame.stored_pts)
        reached = max(reached, frame.end)
        delayed.extend((reached, packet) for packet in splitter.audio_packets)
        splitter.audio_packets.clear()
        while delayed and delayed[0][0] < reached - _INTERLEAVE_SECONDS:
            yield delayed.popleft()[1]
    yield from (packet for _, packet in delayed)
    yield from splitter.audio_packets


class _VideoFrame(NamedTuple):
    stored_pts: float | None
    """Its presentation timestamp in the file, in seconds."""
    shift_ticks: int
    """What `on_one_clock` has added to that timestamp, to put concatenated files end to end."""
    end: float
    position: int
    is_key: bool


def _video_frames(splitter: "_Splitter", video: Any, origin: float) -> Iterator[_VideoFrame]:
    """The video's frames in decoding order, timed as `FrameIndex` times them. None is decoded."""
    timebase = _timebase(video)
    tick, step, shift = float(timebase.tick), timebase.frame_ticks, 0
    zero: float | None = None
    packets: Iterator[Any] = on_one_clock(timebase, splitter.video_packets())
    if is_counted := timebase.format == "mpeg":
        packets = counted(timebase, packets)
    for packet in packets:
        pts = splitter.stored_pts.popleft()
        shift = shift if pts is None else packet.pts - pts
        stamp = packet.dts if is_counted or pts is None else packet.pts
        if zero is None:
            zero = stamp * tick if is_counted else origin
        if is_counted and not shift and pts is not None and pts * tick < origin - tick:
            zero += step * tick  # It needs a frame from before the file's start, so is never shown.
        end = -math.inf if stamp is None else (stamp + (packet.duration or step)) * tick - zero
        stored = None if pts is None else pts * tick
        yield _VideoFrame(stored, shift, end, packet.pos or 0, packet.is_keyframe)


class _Splitter:
    """Reads both streams in one pass. It gives the video's packets, and sets aside the audio
    packets and the video's timestamps before any shift."""

    def __init__(self, container: Any, video: Any, audio: Any) -> None:
        self._container, self._video, self._audio = container, video, audio
        self.audio_packets: list[av.Packet] = []
        self.stored_pts: deque[int | None] = deque()

    def video_packets(self) -> Iterator[av.Packet]:
        """With the keyframe flags and the durations that `VideoStream` would give them."""
        context, lacks_rate = self._video.codec_context, _timebase(self._video).lacks_rate
        codec = Codec(context.codec.canonical_name, context.extradata)
        for packet in demux(self._container, self._video, self._audio):
            if packet.stream_index != self._video.index:
                self.audio_packets.append(packet)
                continue
            packet.is_keyframe = packet.is_keyframe and is_keyframe(codec, packet) is not False
            if lacks_rate and packet.duration == 1:
                packet.duration = 0
            self.stored_pts.append(packet.pts)
            yield packet
