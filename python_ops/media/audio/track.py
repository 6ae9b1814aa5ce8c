"""Reading a time range of a video's audio track, as mono samples timed by the video's frames."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import av
import numpy as np

from python_ops.errors import BadData
from python_ops.media.audio.mono import TOLERANCE_SECONDS, channel_weights, mix, to_float
from python_ops.media.audio.packet_decoder import PacketDecoder, to_array
from python_ops.media.audio.runs import SLIP_SECONDS, Excerpt, Run, TimestampPrecision, join_frames
from python_ops.media.audio.timing import check_size
from python_ops.media.audio.track_demuxer import (
    JUMP_SECONDS,
    Clock,
    SeekFailed,
    TimedPacket,
    TrackDemuxer,
    open_track,
)
from python_ops.storage.extents import Extent

_NEAR_SECONDS = 2.0
"""Reading on for this long is cheaper than seeking."""
_MAX_EXTRA_SECONDS = 4
"""Decoded before and after the range that was asked for. They do not count as its size."""
_MAX_ROUNDING_SECONDS = 0.001
"""The tick of Matroska and FLV. A longer one, as in AVI, counts whole frames and rounds nothing."""
_VORBIS_BLOCK = 64  # Vorbis frames vary in length, but all are multiples of this.


def read_track(
    extent: Extent,
    start: float,
    stop: float,
    origin: float,
    max_bytes: int,
    seekable: Callable[[Extent], bool] = lambda _: False,
) -> Excerpt:
    """The audio from `start` to `stop`, in seconds from the first frame shown, as mono runs.

    `origin` is that frame's timestamp in seconds. `seekable` says whether seeking is safe in a
    file without a trusted index.
    """
    with suppress(SeekFailed), open_track(extent, origin) as track:
        return _read(track, start, stop, max_bytes, lambda: track.can_seek(seekable))
    with open_track(extent, origin) as track:
        return _read(track, start, stop, max_bytes, lambda: False)


def _read(
    track: TrackDemuxer, start: float, stop: float, max_bytes: int, may_seek: Callable[[], bool]
) -> Excerpt:
    packets, decoder = track.packets(), PacketDecoder(track.stream)
    decoded = _MonoFrames(decoder, track.tick, start, stop).of(packets)
    # The first frame is always decoded: it tells when the track begins.
    frames = list(itertools.islice(decoded, 1))
    if not frames:
        raise BadData(f"has an audio track, but no {decoder.codec} frame of it can be decoded")
    first, clock = frames[0]
    early = start - (2.0 if decoder.may_be_he_aac else 1.0)  # Time for the decoder to settle.
    if early > first.end:
        if early > max(first.end, 0) + _NEAR_SECONDS and may_seek():
            packets = track.seek(early, clock)
        decoder.reset()
        decoded = _MonoFrames(decoder, track.tick, start, stop).of(_skip_to(packets, early))
        frames = []
    # In MPEG streams, only a later timestamp shows whether an earlier one was wrong.
    late = stop + SLIP_SECONDS * track.format.startswith("mpeg")
    count = 0
    end: float | None = first.end
    for frame, clock in decoded:
        frames.append((frame, clock))
        count += len(frame.samples)
        check_size(count - _MAX_EXTRA_SECONDS * frame.rate, max_bytes)
        end = None if min(frame.start, clock.end) >= late else min(frame.end, clock.end)
        if end is None:
            break
    block = _VORBIS_BLOCK * (decoder.codec == "vorbis")
    precision = TimestampPrecision(min(track.tick, _MAX_ROUNDING_SECONDS), first.end, block)
    runs = [
        run.within(clock.begin, clock.end)
        for clock, group in itertools.groupby(frames, lambda pair: pair[1])
        for run in join_frames([frame for frame, _ in group], precision)
    ]
    return Excerpt(runs, first.start, end)


def _skip_to(packets: Iterator[TimedPacket], time: float) -> Iterator[TimedPacket]:
    """From a few packets before `time`. If the track ends sooner, those tell when it does."""
    before: deque[TimedPacket] = deque(maxlen=4)
    for timed in packets:
        before.append(timed)
        if min(timed.start, timed.clock.end) >= time:
            break
    return itertools.chain(before, packets)


class _MonoFrames:
    """Gives each decoded frame its time, and raises for damage between `start` and `stop`.

    Damage elsewhere in the file does not count. Nor do a few bad packets at the very start or end
    of a recording: one of a broadcast begins and ends in mid-frame.
    """

    def __init__(self, decoder: PacketDecoder, tick: float, start: float, stop: float) -> None:
        self._decoder, self._tick, self._start, self._stop = decoder, tick, start, stop
        self._weights: dict[str, np.ndarray] = {}

    def of(self, packets: Iterable[TimedPacket]) -> Iterator[tuple[Run, Clock]]:
        current = None
        for packet, time, clock in packets:
            if clock is not current:
                if current is not None:
                    self._decoder.reset()
                current = clock
                self._begin_recording(time)
            yield from self._timed(self._checked_frames(packet, time), time, clock)
        if current is not None:
            frames, error = self._decoder.decode(None)
            if error and not isinstance(error, av.EOFError | av.InvalidDataError):
                raise error
            yield from self._timed(frames, self._end, current)

    def _begin_recording(self, time: float) -> None:
        self._has_begun = False  # whether it has given a frame
        self._end = time  # of the latest frame, once there is one
        self._corrupt_at = -math.inf  # the time of the latest packet that the demuxer flagged
        self._damage: str | None = None  # Raised if a good packet, or many bad ones, follow.

    def _checked_frames(self, packet: av.Packet, time: float) -> list[av.AudioFrame]:
        if packet.has_sidedata("encryption_info"):
            raise BadData("has an encrypted audio track, which is unsupported")
        # The demuxer also flags a packet where files were joined. Only with a gap is audio lost.
        self._corrupt_at = time if packet.is_corrupt else self._corrupt_at
        is_lost = time > self._end + JUMP_SECONDS and self._end < self._corrupt_at + SLIP_SECONDS
        if is_lost and self._has_begun and self._end < self._stop and time > self._start:
            self._damage = self._damage or f"a part is missing at {self._end:.3f} s"
        frames, error = self._decoder.decode(packet)
        if error:
            is_long = time > self._end + TOLERANCE_SECONDS
            if (self._has_begun or is_long) and self._start <= time < self._stop:
                cause = f"at {time:.3f} s its {self._decoder.codec} gave {error.strerror!r}"
                self._damage = self._damage or cause
            if not is_long:
                return []
        if self._damage:
            raise BadData(f"has a damaged audio track: {self._damage}")
        return frames

    def _timed(
        self, frames: list[av.AudioFrame], time: float, clock: Clock
    ) -> list[tuple[Run, Clock]]:
        # Prefer the frame's timestamp to the packet's: it leaves out the encoder's priming samples.
        if frames and frames[0].pts is not None:
            time = frames[0].pts * self._tick + clock.shift
        timed = []
        for frame in frames:
            run = Run(time, frame.sample_rate, self._mono(frame))
            timed.append((run, clock))
            time = self._end = run.end
            self._has_begun = True
        return timed

    def _mono(self, frame: av.AudioFrame) -> np.ndarray:
        samples = to_array(frame).T
        if samples.shape[1] > 2 or "LFE" in frame.layout.name:
            if (name := frame.layout.name) not in self._weights:
                self._weights[name] = channel_weights(frame.layout, frame)
            samples = mix(samples, self._weights[name])
        return to_float(samples)
