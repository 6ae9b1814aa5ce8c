"""Reading one side of a conversation as mono samples at a given rate."""

import numpy as np

from python_ops.cuts.conversation.structs import Audio, Conversation, Track
from python_ops.cuts.lhotse.recordings import check_declared
from python_ops.errors import BadData, blame
from python_ops.media.audio.compressed import CompressedReader
from python_ops.media.audio.files import read_audio
from python_ops.media.audio.mono import (
    TOLERANCE_SECONDS,
    check_length,
    one_channel,
    render,
    to_float,
)
from python_ops.media.audio.timing import AudioRequest, Decoded, check_size, sample_count
from python_ops.samples.sample import Empty
from python_ops.storage.extents import MemoryExtent
from python_ops.storage.files import Storage
from python_ops.storage.tar.reading import FileRef


class AudioReader:
    def __init__(
        self, storage: Storage, channel: int | None, max_bytes: int, allow_commands: bool
    ) -> None:
        """With `channel` None, all channels of a conversation's audio are averaged."""
        self._allow_commands = allow_commands
        self.storage, self.channel, self.max_bytes = storage, channel, max_bytes
        self.compressed = CompressedReader(storage.cache)

    def length(self, talk: Conversation, rate: int) -> int:
        """The number of samples. An impossible duration is refused before any file is opened."""
        length = sample_count(talk.duration, rate)
        with blame(talk.file, f"cut {talk.id}"):
            check_declared(talk.audio)
            check_size(length, self.max_bytes)
        return length

    def read(
        self,
        talk: Conversation,
        length: int,
        rate: int,
        empty: Empty = np.empty,
        decoded: dict[tuple, Decoded] | None = None,
    ) -> np.ndarray:
        """`length` float32 samples. They are allocated only after the file is found to hold them.
        Calls that share a `decoded` dict decode a file that both need only once."""
        audio, where = talk.audio, f"cut {talk.id}"
        recorded = min(length, sample_count(audio.seconds, rate))
        if recorded:
            tracks = []
            for track in audio.tracks:
                with blame(track.path, where):
                    tracks.append(self._decode(track, audio, {} if decoded is None else decoded))
            with blame(audio.tracks[0].path if tracks else talk.file, where):
                tracks = tracks or [self._through_lhotse(talk)]
                needed = recorded if audio.needed is None else sample_count(audio.needed, rate)
                # In a pause, a speaker may already have hung up and their own file ended.
                longest = max(tracks, key=lambda decoded_track: len(decoded_track[0]))
                for samples, own_rate in tracks if talk.turns else [longest]:
                    check_length(len(samples), own_rate, min(recorded, needed), rate)
                samples, own_rate = _side_by_side(tracks)
                samples = self._wanted_channels(samples, audio)
                out = empty((length,), np.float32)
                render(samples, own_rate, out[:recorded], rate)
        else:
            out = empty((length,), np.float32)
        out[recorded:] = 0
        if audio.only is not None:
            quiet_from = 0
            for start, end in sorted(audio.only):
                out[quiet_from : max(0, sample_count(start, rate))] = 0
                quiet_from = max(quiet_from, sample_count(end, rate))
            out[quiet_from:] = 0
        for start, end in audio.muted or ():
            out[max(0, sample_count(start, rate)) : max(0, sample_count(end, rate))] = 0
        return out

    def _decode_file(self, track: Track, stretch: AudioRequest) -> Decoded:
        ref, data = FileRef(track.path, track.member), track.data

        def identity() -> object:
            return ref.identity(self.storage) if data is None else None

        with ref.open(self.storage) if data is None else MemoryExtent(data) as extent:
            return read_audio(extent, stretch, self.compressed, identity)

    def _decode(
        self, track: Track, audio: Audio, decoded: dict[tuple, Decoded]
    ) -> tuple[np.ndarray, int]:
        declared, columns = audio.declared_seconds, track.columns
        stretch = AudioRequest(audio.offset, audio.seconds, self.max_bytes, declared)
        if (key := (track.path, repr(track.member), track.data, stretch)) not in decoded:
            decoded[key] = self._decode_file(track, stretch)
        samples, rate, seconds = decoded[key]
        # Decoding stops soon after the declared end, so an unknown length means it is too long.
        is_longer = declared and (seconds is None or seconds > declared + TOLERANCE_SECONDS)
        if is_longer and stretch.reaches_declared_end:
            found = "is longer" if seconds is None else f"holds {seconds:g} s"
            raise BadData(f"{found}, but its recording declares {declared:g} s")
        if columns and max(columns) >= samples.shape[1]:
            raise BadData(f"has {samples.shape[1]} channels, fewer than its recording declares")
        if columns and len(columns) == 1:
            return samples[:, columns[0], None], rate  # without a copy
        return (samples[:, columns] if columns else samples), rate

    def _wanted_channels(self, samples: np.ndarray, audio: Audio) -> np.ndarray:
        if audio.is_target and samples.shape[1] == 1:
            return samples
        return one_channel(samples, self.channel if audio.channel is None else audio.channel)

    def _through_lhotse(self, talk: Conversation) -> tuple[np.ndarray, int]:
        """For what only Lhotse can load: mixed cuts, padding, transforms and commands."""
        from python_ops.cuts.lhotse.loading import LhotseCut

        return LhotseCut(talk, self._decode_file, self.max_bytes, self._allow_commands).load()


def _side_by_side(tracks: list[tuple[np.ndarray, int]]) -> tuple[np.ndarray, int]:
    if len(tracks) == 1:
        return tracks[0]
    if len({rate for _, rate in tracks}) > 1:
        raise BadData("its channels are in files of different rates")
    columns = [to_float(column[:, None]) for samples, _ in tracks for column in samples.T]
    joined = np.zeros((max(map(len, columns)), len(columns)), np.float32)
    for number, column in enumerate(columns):
        joined[: len(column), number] = column
    return joined, tracks[0][1]
