"""A stretch of a video's own audio track, on the clock of its frames."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import av

from python_ops.errors import BadData
from python_ops.media.audio.runs import SLIP_SECONDS, Excerpt, Stamping, join_frames
from python_ops.media.audio.stretch import check_size
from python_ops.media.audio.track_choice import audio_stream
from python_ops.media.audio.track_clock import (
    Part,
    Timed,
    first_frame_seconds,
    on_one_clock,
    timed_packets,
)
from python_ops.media.audio.track_decoder import TrackDecoder
from python_ops.media.video.container import has_one_index, open_video
from python_ops.storage.extents import Extent

_NEAR_SECONDS = 2.0
"""Reading on to here is cheaper than seeking."""
_MOST_EXTRA_SECONDS = 4
"""Decoded before and after what was asked for."""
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

    `origin` is `FrameIndex.origin` in seconds. `seekable` is asked about a file that has no index
    to be trusted.
    """
    with open_video(extent) as (container, video):
        if container.format.name == "mpeg":
            # There the timeline may count from when the first frame is decoded, and not shown.
            origin = first_frame_seconds(container, video)
        else:
            with suppress(_SeekFailed):
                return _Track(extent, container, video, origin).read(
                    start, stop, max_bytes, seekable
                )
    with open_video(extent) as (container, video):
        return _Track(extent, container, video, origin).read(start, stop, max_bytes, None)


class _SeekFailed(Exception):
    """No seek lands early enough, so the file must be read from its start."""


class _Track:
    def __init__(self, extent: Extent, container: Any, video: Any, origin: float) -> None:
        self._extent, self._container, self._video, self._origin = extent, container, video, origin
        self._audio = audio_stream(extent, container, video)
        self._indexed = has_one_index(extent, container, video)

    def read(
        self, start: float, stop: float, max_bytes: int, seekable: Callable[[Extent], bool] | None
    ) -> Excerpt:
        """Without `seekable` it never seeks."""
        packets = timed_packets(
            self._container, self._video, self._audio, self._origin, self._indexed
        )
        decoder = TrackDecoder(self._audio, start, stop)
        decoded = decoder.frames(packets)
        opening = list(itertools.islice(decoded, 1))
        if not opening:
            raise BadData(f"has an audio track, but no {decoder.codec} frame of it can be decoded")
        first, part = opening[0]
        early = start - decoder.preroll_seconds
        if early > first.end:
            is_far = early > max(first.end, 0) + _NEAR_SECONDS
            if is_far and seekable and (self._indexed or seekable(self._extent)):
                packets = self._seek(early, part)
            decoder.restart()
            decoded, opening = decoder.frames(_from(packets, early)), []
        stop += SLIP_SECONDS * self._container.format.name.startswith("mpeg")
        frames, count = opening, 0
        end: float | None = first.end
        for frame, part in decoded:
            frames.append((frame, part))
            count += len(frame.samples)
            check_size(count - _MOST_EXTRA_SECONDS * frame.rate, max_bytes)
            end = None if min(frame.start, part.end) >= stop else min(frame.end, part.end)
            if end is None:
                break
        tick = min(float(self._audio.time_base), _COARSEST_TICK)
        stamping = Stamping(tick, first.end, _VORBIS_BLOCK * (decoder.codec == "vorbis"))
        runs = [
            run.within(part.begin, part.end)
            for part, group in itertools.groupby(frames, lambda pair: pair[1])
            for run in join_frames([frame for frame, _ in group], stamping)
        ]
        return Excerpt(runs, first.start, end)

    def _seek(self, time: float, part: Part) -> Iterator[Timed]:
        """Packets from `time` or before. Seeks are approximate, so step back until one is early."""
        # MP4 has an index of every track. Other formats list only the video's keyframes.
        stream = self._audio if self._container.format.name.startswith("mov,") else self._video
        margin = 0.0
        while time - margin > 0:
            try:
                target = int((time - margin - part.shift) / stream.time_base)
                self._container.seek(target, stream=stream)
            except av.FFmpegError:
                break
            packets = on_one_clock(self._container, self._audio, part)
            landed = next((timed for timed in packets if timed.packet.pts is not None), None)
            if landed and landed.start <= time:
                return itertools.chain([landed], packets)
            margin = margin * 3 + 1
        raise _SeekFailed


def _from(packets: Iterator[Timed], time: float) -> Iterator[Timed]:
    """From a few packets before `time`. If the track ends before it, they tell when."""
    before: deque[Timed] = deque(maxlen=4)
    for timed in packets:
        before.append(timed)
        if min(timed.start, timed.part.end) >= time:
            break
    return itertools.chain(before, packets)
