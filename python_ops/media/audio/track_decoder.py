"""Decoding a video's audio packets, and telling damage from a ragged start or end."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import av
import numpy as np

from python_ops.errors import BadData
from python_ops.media.audio.downmix import channel_weights, mix
from python_ops.media.audio.mono import TOLERANCE_SECONDS, planar, to_float
from python_ops.media.audio.runs import SLIP_SECONDS, Run
from python_ops.media.audio.track_clock import JUMP_SECONDS, Part, Timed


class TrackDecoder:
    """Only damage from `start` to `stop` counts: the rest of the file is other rows' concern."""

    def __init__(self, stream: Any, start: float, stop: float) -> None:
        self._decoder, self._tick = stream.codec_context, float(stream.time_base)
        self._start, self._stop = start, stop
        self._decoder.thread_count = 1
        self.codec: str = self._decoder.codec.canonical_name
        if self.codec == "flac":
            self._decoder.options = {"err_detect": "crccheck+explode"}
        self._part: Part | None = None
        self._weights: dict[str, np.ndarray] = {}
        self._forget(math.inf)

    @property
    def preroll_seconds(self) -> float:
        """After a start midway, this much sound lets the decoder settle."""
        # HE-AAC repeats the header of its upper band only now and then.
        return 2.0 if self.codec.startswith("aac") and self._decoder.profile != "LC" else 1.0

    def restart(self) -> None:
        """Before packets that do not follow on from the last."""
        self._decoder.flush_buffers()
        self._part = None

    def frames(self, packets: Iterable[Timed]) -> Iterator[tuple[Run, Part]]:
        """Each frame as mono samples, at its timestamp."""
        for packet, time, part in packets:
            if part is not self._part:
                if self._part is not None:
                    self.restart()
                self._part = part
                self._forget(time)
            yield from self._placed(self._decode(packet, time), time, part)
        if self._part is not None:
            with suppress(av.EOFError, av.InvalidDataError):
                yield from self._placed(self._decoder.decode(None), self._end, self._part)

    def _forget(self, time: float) -> None:
        """Start afresh, with a packet at `time`."""
        self._has_begun = False
        self._end = time  # of the latest frame, once there is one
        self._flagged = -math.inf  # the time of the latest packet that the demuxer doubts
        self._failure: str | None = None  # It is raised once more sound, or much damage, follows.

    def _decode(self, packet: av.Packet, time: float) -> list[av.AudioFrame]:
        """A packet that cannot be decoded is damage. Only at either end of a part are a few passed
        over, as a recorded broadcast has a broken frame there."""
        if packet.has_sidedata("encryption_info"):
            raise BadData("has an encrypted audio track, which is unsupported")
        # The demuxer also flags a packet where files were joined, but there no sound is lost.
        self._flagged = time if packet.is_corrupt else self._flagged
        is_lost = time > self._end + JUMP_SECONDS and self._end < self._flagged + SLIP_SECONDS
        if is_lost and self._has_begun and self._end < self._stop and time > self._start:
            self._failure = self._failure or f"a part is missing at {self._end:.3f} s"
        try:
            frames = self._decoder.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            is_long = time > self._end + TOLERANCE_SECONDS
            if (self._has_begun or is_long) and self._start <= time < self._stop:
                cause = f"at {time:.3f} s its {self.codec} gave {error.strerror!r}"
                self._failure = self._failure or cause
            if not is_long:
                return []
            frames = []
        if self._failure:
            raise BadData(f"has a damaged audio track: {self._failure}")
        return frames

    def _placed(
        self, frames: list[av.AudioFrame], time: float, part: Part
    ) -> Iterator[tuple[Run, Part]]:
        # The decoder moves a frame's timestamp past the priming that it has dropped.
        if frames and frames[0].pts is not None:
            time = frames[0].pts * self._tick + part.shift
        runs = []
        for frame in frames:
            runs.append(Run(time, frame.sample_rate, self._mono(frame)))
            time = self._end = runs[-1].end
            self._has_begun = True
        return ((run, part) for run in runs)

    def _mono(self, frame: av.AudioFrame) -> np.ndarray:
        samples = planar(frame).T
        if samples.shape[1] > 2 or "LFE" in frame.layout.name:
            if (name := frame.layout.name) not in self._weights:
                self._weights[name] = channel_weights(frame.layout, frame)
            samples = mix(samples, self._weights[name])
        return to_float(samples)
