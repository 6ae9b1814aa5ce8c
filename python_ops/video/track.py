"""A stretch of a video's own audio track, on the clock of its frames."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import av

from python_ops.audio.mono import planar, to_float
from python_ops.audio.runs import Excerpt, Run, Stamping, join_frames
from python_ops.audio.stretch import check_size
from python_ops.audio.unsupported import codec_name
from python_ops.errors import BadData
from python_ops.storage.extents import Extent
from python_ops.storage.media import PYAV_MAJOR
from python_ops.video.container import has_one_index, open_video
from python_ops.video.track_clock import (
    Part,
    Timed,
    across_joins,
    first_frame_seconds,
    on_one_clock,
)

_PREROLL_SECONDS = 1.0
"""A decoder that starts midway has settled after this."""
_HE_AAC_PREROLL_SECONDS = 2.0  # It repeats the header of its upper band only now and then.
_NEAR_SECONDS = 2.0
"""Reading on to here is cheaper than seeking."""
_COARSEST_TICK = 0.001
"""Matroska's and FLV's. A longer tick, as in AVI, counts whole frames and rounds nothing."""
_VORBIS_BLOCK = 64  # Its frames vary in length.


def read_track(
    extent: Extent,
    start: float,
    stop: float,
    origin: float,
    max_bytes: int,
    seekable: Callable[[Extent], bool] = lambda _: False,
) -> Excerpt:
    """The sound from `start` to `stop`, in seconds from the first frame shown, as mono runs.

    `origin` is `Timeline.origin` in seconds. `seekable` is asked about a file that has no index to
    be trusted.
    """
    with open_video(extent) as (container, video):
        if container.format.name != "mpeg":
            track = _Track(extent, container, video, origin)
            if excerpt := track.read(start, stop, max_bytes, seekable):
                return excerpt
            seekable = lambda _: False  # noqa: E731
        else:  # Its timeline counts from when the first frame is decoded, and not shown.
            origin = first_frame_seconds(container, video)
    with open_video(extent) as (container, video):
        excerpt = _Track(extent, container, video, origin).read(start, stop, max_bytes, None)
    assert excerpt
    return excerpt


class _Track:
    def __init__(self, extent: Extent, container: Any, video: Any, origin: float) -> None:
        self._extent, self._container, self._video, self._origin = extent, container, video, origin
        self._audio = audio = _audio_stream(extent, container, video)
        self._decoder = audio.codec_context
        self._decoder.thread_count = 1
        self._codec = self._decoder.codec.canonical_name
        if self._codec == "flac":
            self._decoder.options = {"err_detect": "crccheck+explode"}
        self._indexed = has_one_index(extent, container, video)
        if PYAV_MAJOR >= 17:
            audio.discard = av.stream.Discard.default
            if self._indexed:
                video.discard = av.stream.Discard.all

    def read(
        self, start: float, stop: float, max_bytes: int, seekable: Callable[[Extent], bool] | None
    ) -> Excerpt | None:
        """None if no seek lands early enough. Without `seekable` it never seeks."""
        if self._indexed:
            packets = on_one_clock(self._container, self._audio, Part(-self._origin))
        else:
            packets = across_joins(self._container, self._video, self._audio, self._origin)
        opening = next(self._frames(packets, math.inf, math.inf), None)
        if opening is None:
            raise BadData(f"has an audio track, but no {self._codec} frame of it can be decoded")
        first, part = opening
        is_he_aac = self._codec.startswith("aac") and self._decoder.profile != "LC"
        early = start - (_HE_AAC_PREROLL_SECONDS if is_he_aac else _PREROLL_SECONDS)
        far = early > max(first.end, 0) + _NEAR_SECONDS
        if far and seekable and (self._indexed or seekable(self._extent)):
            if (found := self._seek(early, part)) is None:
                return None
            packets = found
        if early > first.end:
            packets = _from(packets, early)
            self._decoder.flush_buffers()
        frames, end, count = [opening], first.end, 0
        for frame, part in self._frames(packets, start, stop, None if early > first.end else part):
            frames.append((frame, part))
            end = min(frame.end, part.end)
            count += len(frame.samples) * (frame.end > start)
            check_size(count, max_bytes)
            if min(frame.start, part.end) >= stop:
                end = None
                break
        tick = min(float(self._audio.time_base), _COARSEST_TICK)
        stamping = Stamping(tick, first.end, _VORBIS_BLOCK * (self._codec == "vorbis"))
        runs = [
            run.within(part.begin, part.end)
            for part, group in itertools.groupby(frames[early > first.end :], lambda pair: pair[1])
            for run in join_frames([frame for frame, _ in group], stamping)
        ]
        return Excerpt(runs, first.start, end)

    def _seek(self, time: float, part: Part) -> Iterator[Timed] | None:
        """Packets from `time` or before. Seeks are approximate, so step back until one is early."""
        # MP4 has an index of every track. Other formats list only the video's keyframes.
        stream = self._audio if self._container.format.name.startswith("mov,") else self._video
        margin = 0.0
        while time - margin > 0:
            try:
                target = int((time - margin - part.shift) / stream.time_base)
                self._container.seek(target, stream=stream)
            except av.FFmpegError:
                return None
            packets = on_one_clock(self._container, self._audio, part)
            landed = next((timed for timed in packets if timed.packet.pts is not None), None)
            if landed and landed.start <= time:
                return itertools.chain([landed], packets)
            margin = margin * 3 + 1
        return None

    def _frames(
        self, packets: Iterator[Timed], start: float, stop: float, heard: Part | None = None
    ) -> Iterator[tuple[Run, Part]]:
        """Each decoded frame, at its timestamp. `heard` is the part of the frame before these.

        A packet from `start` to `stop` that cannot be decoded is damage. Not so at either end of
        a part, where a recorded broadcast has a broken frame.
        """
        tick, failure, current, end = float(self._audio.time_base), None, heard, 0.0
        for packet, time, part in packets:
            if part is not current:
                if current is not None:
                    self._decoder.flush_buffers()
                current, failure = part, None
            try:
                if packet.has_sidedata("encryption_info"):
                    raise BadData("has an encrypted audio track, which is unsupported")
                frames = self._decoder.decode(packet)
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):
                    raise
                if heard is part and start <= time < stop:
                    failure = (
                        failure or f"at {time:.3f} s its {self._codec} gave {error.strerror!r}"
                    )
                continue
            for number, frame in enumerate(frames):
                if failure:
                    raise BadData(f"has a damaged audio track: {failure}")
                # The decoder moves a frame's timestamp past the priming that it has dropped.
                if frame.pts is not None and not number:
                    end = frame.pts * tick + part.shift
                run = Run(end, frame.sample_rate, to_float(planar(frame).T))
                end, heard = run.end, part
                yield run, part


def _from(packets: Iterator[Timed], time: float) -> Iterator[Timed]:
    """From the last packet that starts before `time`."""
    before: list[Timed] = []
    for timed in packets:
        if min(timed.start, timed.part.end) >= time:
            return itertools.chain(before, [timed], packets)
        before = [*before[-3:], timed]
    return iter(before)


def _audio_stream(extent: Extent, container: Any, video: Any) -> Any:
    """FFmpeg's choice among the tracks that go with this video."""
    streams = container.streams
    audio = streams.best("audio", video) or next(iter(streams.audio), None)
    if audio is None:
        raise BadData("has no audio track: give the row an audio_filepath, or leave it out")
    if audio.codec_context is None:
        name = codec_name(extent) or "an unknown codec"
        raise BadData(
            f"has its sound in {name}, which is unsupported: FFmpeg has no decoder for it"
        )
    return audio
