"""A conversation's audio."""

import copy
from typing import NamedTuple

import numpy as np

from python_ops.audio.decode import Stretch, check_size, decode
from python_ops.audio.mono import TOLERANCE_SECONDS, render, to_float
from python_ops.audio.timing import sample_count
from python_ops.duplex.conversation import Audio, Conversation, Track
from python_ops.errors import BadData, blame
from python_ops.storage.extents import Extent, MemoryExtent
from python_ops.storage.files import Storage
from python_ops.storage.tars import Place
from python_ops.workers import inherit


class _Wish(NamedTuple):
    stretch: Stretch
    declared_seconds: float | None
    channel: int | None
    is_target: bool
    rate: int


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
        audio, where = talk.audio, f"cut {talk.id}"
        heard = min(len(out), sample_count(audio.seconds, rate))
        out[heard:] = 0
        stretch = Stretch(audio.offset, audio.seconds, self.max_bytes)
        wish = _Wish(stretch, audio.declared_seconds, self.channel, audio.is_target, rate)
        if heard and len(audio.tracks) == 1:
            (track,) = audio.tracks
            with blame(track.path, where), self._open(track) as extent:
                _render(*_decode(extent, track.columns, wish), wish, out[:heard])
        elif heard:
            parts = []
            for track in audio.tracks:
                with blame(track.path, where), self._open(track) as extent:
                    parts.append(_decode(extent, track.columns, wish))
            with blame(audio.tracks[0].path if parts else talk.file, where):
                decoded = _side_by_side(parts) if parts else self._through_lhotse(audio)
                _render(*decoded, wish, out[:heard])
        if audio.only is not None:
            quiet_from = 0
            for start, end in sorted(audio.only):
                out[quiet_from : max(0, sample_count(start, rate))] = 0
                quiet_from = max(quiet_from, sample_count(end, rate))
            out[quiet_from:] = 0

    def _open(self, track: Track) -> Extent:
        if track.data is not None:
            return MemoryExtent(track.data)
        return Place(track.path, track.member).open(self.storage)

    def _through_lhotse(self, audio: Audio) -> tuple[np.ndarray, int]:
        """Mixed cuts, padding, transforms, and sources that are no file."""
        from lhotse.cut.set import deserialize_cut

        inherit.adopt("lhotse")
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


def _decode(extent: Extent, columns: list[int] | None, wish: _Wish) -> tuple[np.ndarray, int]:
    samples, rate, seconds = decode(extent, wish.stretch)
    declared, end = wish.declared_seconds, wish.stretch.offset + (wish.stretch.seconds or 0)
    # Past its end a file is not decoded in full, so None also means that it is too long.
    reaches_end = declared is not None and end > declared - 0.01
    if declared and reaches_end and (seconds is None or seconds > declared + TOLERANCE_SECONDS):
        found = "is longer" if seconds is None else f"holds {seconds:g} s"
        raise BadData(f"{found}, but its recording declares {declared:g} s")
    if columns and max(columns) >= samples.shape[1]:
        raise BadData(f"has {samples.shape[1]} channels, fewer than its recording declares")
    return (samples[:, columns] if columns else samples), rate


def _render(samples: np.ndarray, rate: int, wish: _Wish, out: np.ndarray) -> None:
    channel, channels = wish.channel, samples.shape[1]
    if channel is not None and not (wish.is_target and channels == 1):
        if channel >= channels:
            raise BadData(f"has {channels} channels, but channel={channel} is wanted")
        samples = samples[:, channel : channel + 1]
    render(samples, rate, out, wish.rate)


def _side_by_side(parts: list[tuple[np.ndarray, int]]) -> tuple[np.ndarray, int]:
    if len({rate for _, rate in parts}) > 1:
        raise BadData("its channels are in files of different rates")
    length = min(len(samples) for samples, _ in parts)
    columns = [to_float(column[:length, None]) for samples, _ in parts for column in samples.T]
    return np.stack(columns, axis=1), parts[0][1]
