"""A conversation's audio, read straight into its row of the batch."""

import copy

import numpy as np

from python_ops.audio.decode import Stretch, check_size, decode
from python_ops.audio.mono import TOLERANCE_SECONDS, render, to_float
from python_ops.audio.timing import sample_count
from python_ops.duplex.conversation import Audio, Conversation, Track
from python_ops.errors import BadData, blame
from python_ops.storage.extents import MemoryExtent
from python_ops.storage.files import Storage
from python_ops.storage.tars import Place


class AudioReader:
    def __init__(self, storage: Storage, channel: int | None, max_bytes: int) -> None:
        """`channel` None averages the channels."""
        self.storage, self.channel, self.max_bytes = storage, channel, max_bytes

    def length(self, talk: Conversation, rate: int) -> int:
        length = sample_count(talk.duration, rate)
        with blame(talk.file, f"cut {talk.id}"):
            check_size(length, self.max_bytes)
        return length

    def read_into(self, talk: Conversation, out: np.ndarray, rate: int) -> None:
        """Fill `out`, which has the conversation's `length`."""
        audio = talk.audio
        heard = min(len(out), sample_count(audio.seconds, rate))
        out[heard:] = 0
        if heard:
            parts = [self._track(talk, track) for track in audio.tracks]
            with blame(audio.tracks[0].path if parts else talk.file, f"cut {talk.id}"):
                samples, own_rate = _side_by_side(parts) if parts else self._through_lhotse(audio)
                render(self._chosen(samples, audio), own_rate, out[:heard], rate)
        if audio.only is not None:
            quiet_from = 0
            for start, end in sorted(audio.only):
                out[quiet_from : max(0, sample_count(start, rate))] = 0
                quiet_from = max(quiet_from, sample_count(end, rate))
            out[quiet_from:] = 0

    def _chosen(self, samples: np.ndarray, audio: Audio) -> np.ndarray:
        if self.channel is None or (audio.is_target and samples.shape[1] == 1):
            return samples
        if self.channel >= samples.shape[1]:
            raise BadData(f"has {samples.shape[1]} channels, but channel={self.channel} is wanted")
        return samples[:, self.channel : self.channel + 1]

    def _track(self, talk: Conversation, track: Track) -> tuple[np.ndarray, int]:
        audio = talk.audio
        with blame(track.path, f"cut {talk.id}"):
            place = Place(track.path, track.member)
            with (
                place.open(self.storage)
                if track.data is None
                else MemoryExtent(track.data) as extent
            ):
                stretch = Stretch(audio.offset, audio.seconds, self.max_bytes)
                samples, rate, seconds = decode(extent, stretch)
            declared = audio.declared_seconds
            # Past its end a file is not decoded in full, so None also means that it is too long.
            reaches_end = declared is not None and audio.offset + audio.seconds > declared - 0.01
            if (
                declared
                and reaches_end
                and (seconds is None or seconds > declared + TOLERANCE_SECONDS)
            ):
                found = "is longer" if seconds is None else f"holds {seconds:g} s"
                raise BadData(f"{found}, but its recording declares {declared:g} s")
            if track.columns and max(track.columns) >= samples.shape[1]:
                raise BadData(f"has {samples.shape[1]} channels, fewer than its recording declares")
        return (samples[:, track.columns] if track.columns else samples), rate

    def _through_lhotse(self, audio: Audio) -> tuple[np.ndarray, int]:
        """Mixed cuts, padding, transforms, and sources that are no file."""
        from lhotse.cut.set import deserialize_cut

        try:
            cut = deserialize_cut(copy.deepcopy(audio.cut))
            rate = getattr(cut, audio.field).sampling_rate if audio.field else cut.sampling_rate
            check_size(sample_count(cut.duration, rate), self.max_bytes)
            loaded = cut.load_custom(audio.field) if audio.field else cut.load_audio()
            samples = np.atleast_2d(loaded).astype(np.float32, copy=False)
        except (BadData, MemoryError, ImportError):
            raise
        except Exception as error:  # Lhotse reports bad data with every type, asserts included.
            reason = " ".join(str(error).split())[:600]
            raise BadData(f"Lhotse cannot load it: {type(error).__name__}: {reason}") from None
        return samples.T[sample_count(audio.offset, rate) :][
            : sample_count(audio.seconds, rate)
        ], rate


def _side_by_side(parts: list[tuple[np.ndarray, int]]) -> tuple[np.ndarray, int]:
    if len(parts) == 1:
        return parts[0]
    if len({rate for _, rate in parts}) > 1:
        raise BadData("its channels are in files of different rates")
    length = min(len(samples) for samples, _ in parts)
    columns = [to_float(column[:length, None]) for samples, _ in parts for column in samples.T]
    return np.stack(columns, axis=1), parts[0][1]
