"""Cuts that Lhotse mixes, pads or transforms. Importing this imports Lhotse, which takes time.

We still decode their files, because Lhotse trusts libsndfile's seek, which is wrong in MP3.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from lhotse import AudioSource, Recording, get_current_audio_backend
from lhotse.audio.backend import CompositeAudioBackend
from lhotse.cut.set import deserialize_cut

from python_ops.cuts.conversation.structs import Conversation, Track
from python_ops.cuts.lhotse.recordings import has_command, is_command, name_reaches_shell, refusal
from python_ops.errors import BadData, blame
from python_ops.media.audio.mono import resample, to_float
from python_ops.media.audio.timing import AudioRequest, Decoded, check_size, sample_count
from python_ops.media.audio.unsupported import Unsupported


@dataclass
class LhotseCut:
    talk: Conversation
    decode: Callable[[Track, AudioRequest], Decoded]
    max_bytes: int
    allow_commands: bool
    _failures: list[Exception] = field(default_factory=list)
    """Errors from our own code, to raise unchanged: Lhotse rebuilds each from its text alone."""

    def load(self) -> tuple[np.ndarray, int]:
        """(time, channels) samples, and their rate."""
        audio, offset = self.talk.audio, self.talk.audio.offset
        # Any other backend is the user's choice, perhaps for a format of their own.
        we_decode = type(get_current_audio_backend()) is CompositeAudioBackend
        if has_command(audio.cut, lhotse_opens_files=not we_decode):
            self.require_permission()
        try:
            cut = deserialize_cut(copy.deepcopy(audio.cut))
            if audio.truncate:
                cut, offset = cut.truncate(offset=offset, duration=audio.seconds), 0
            rate = cut.sampling_rate
            check_size(sample_count(cut.duration, rate), self.max_bytes)
            if we_decode:
                for recording in _recordings(cut):
                    own_rate = _stored_rate(recording)
                    recording.sources = [_Source(s, own_rate, self) for s in recording.sources]
            samples = np.atleast_2d(cut.load_audio()).astype(np.float32, copy=False)
        except Exception as error:  # Lhotse reports bad data with every type, asserts included.
            if self._failures:
                raise self._failures[0] from None
            if isinstance(error, BadData | MemoryError | ImportError):
                raise
            reason = " ".join(str(error).split())[:600]
            raise BadData(f"Lhotse cannot load it: {type(error).__name__}: {reason}") from None
        start, count = sample_count(offset, rate), sample_count(audio.seconds, rate)
        return samples.T[start : start + count], rate

    def require_permission(self) -> None:
        """Call this before Lhotse runs a command."""
        if not self.allow_commands:
            self._failures.append(refusal(self.talk.file, f"cut {self.talk.id}"))
            raise self._failures[-1]

    def read(
        self, file: str | bytes, offset: float, seconds: float | None, rate: int
    ) -> np.ndarray | None:
        """(channels, time) samples of one of the cut's files; None if we have no decoder for it."""
        track = Track(self.talk.file, data=file) if isinstance(file, bytes) else Track(str(file))
        try:
            with blame(track.path, f"cut {self.talk.id}"), suppress(Unsupported):
                samples, own_rate, _ = self.decode(
                    track, AudioRequest(offset, seconds, self.max_bytes)
                )
                channels = (to_float(column[:, None]) for column in samples.T)
                return np.stack([resample(channel, own_rate, rate) for channel in channels])
        except Exception as error:
            self._failures.append(error)
            raise
        return None


class _Source(AudioSource):
    """An audio source that our decoders read. Lhotse gets only commands, and formats that it may
    have a program for, like sph2pipe."""

    def __init__(self, source: AudioSource, rate: int, cut: LhotseCut) -> None:
        super().__init__(source.type, source.channels, source.source, source.video)
        self._rate, self._cut = rate, cut

    def load_audio(
        self, offset: float = 0.0, duration: float | None = None, **options: Any
    ) -> np.ndarray:
        if self.type in ("file", "url", "memory") and not is_command(self.type, self.source):
            samples = self._cut.read(self.source, offset, duration, self._rate)
            if samples is not None:
                return samples
            if name_reaches_shell(self.source):
                self._cut.require_permission()
        return super().load_audio(offset, duration, **options)


def _recordings(cut: Any) -> Iterator[Recording]:
    if hasattr(cut, "tracks"):
        for track in cut.tracks:
            yield from _recordings(track.cut)
        return
    if isinstance(recording := vars(cut).get("recording"), Recording):
        yield recording


def _stored_rate(recording: Recording) -> int:
    """The rate that Lhotse expects of the files: the one before any transform has changed it."""
    for transform in recording.transforms or ():
        settings = transform["kwargs"] if isinstance(transform, dict) else vars(transform)
        if rate := settings.get("source_sampling_rate"):
            return rate
    return recording.sampling_rate
