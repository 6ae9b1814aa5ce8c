"""The sound that goes with a sample's frames."""

from functools import partial

import numpy as np

from python_ops.augment.degradation import Degradation
from python_ops.errors import BadData, blame
from python_ops.media.audio.compressed import CompressedReader
from python_ops.media.audio.files import file_channel_weights, read_audio
from python_ops.media.audio.mono import TOLERANCE_SECONDS, mix, to_float
from python_ops.media.audio.runs import MARGIN_SECONDS, Excerpt, Run, render_runs
from python_ops.media.audio.timing import AudioRequest, check_size, sample_count
from python_ops.media.audio.track import read_track
from python_ops.media.audio.track_demuxer import hold_last_frame
from python_ops.media.video.demux import is_seekable
from python_ops.media.video.timing import Segment, TimeSpan
from python_ops.plan.randomness import KeyedRandom
from python_ops.rows.catalog import Entry
from python_ops.samples.sample import Empty
from python_ops.storage.files import Storage
from python_ops.storage.tar.reading import FileRef


class Sound:
    """Loads it from the row's audio file, or else from the video's own track."""

    hold_last_frame = staticmethod(hold_last_frame)
    """For `Selector`. It is handed on from here, so that only a worker with sound imports it."""

    def __init__(
        self, storage: Storage, rate: int, degradation: Degradation, max_bytes: int
    ) -> None:
        self.rate = rate
        self._storage, self._degradation, self._max_bytes = storage, degradation, max_bytes
        self._compressed = CompressedReader(storage.cache)

    def load(
        self, entry: Entry, span: TimeSpan, rng: KeyedRandom, empty: Empty
    ) -> tuple[np.ndarray, list[str]]:
        """(S,) float32, and the names of the augmentations that ran."""
        row = Segment(entry.row.offset or 0.0, entry.duration)
        span = span.within(row.offset, row.end)
        count = sample_count(span.seconds, self.rate)
        start, stop = span.start - MARGIN_SECONDS, span.start + span.seconds + MARGIN_SECONDS
        with blame((entry.audio or entry.media).path, entry.location):
            check_size(count, self._max_bytes)
            if entry.audio:
                excerpt = self._from_file(entry.audio, max(0.0, start), stop)
            else:
                excerpt = self._from_track(entry.media, start, stop, span.origin)
            _check_covered(excerpt, span)
            audio = empty((count,), np.float32)
            render_runs(excerpt.runs, span.start, audio, self.rate, self._max_bytes)
        augmented = self._degradation.apply(audio, self.rate, rng, entry.location) if count else []
        return audio, augmented

    def _from_file(self, file: FileRef, start: float, stop: float) -> Excerpt:
        request = AudioRequest(start, stop - start, self._max_bytes)
        identity = partial(file.identity, self._storage)
        with file.open(self._storage) as extent:
            samples, rate, seconds = read_audio(extent, request, self._compressed, identity)
            if samples.shape[1] > 2:
                samples = mix(samples, file_channel_weights(extent, samples.shape[1]))
        if seconds == 0:
            raise BadData("holds no samples")
        run = Run(request.span(rate)[0] / rate, rate, to_float(samples))
        return Excerpt([run], 0.0, seconds)

    def _from_track(self, file: FileRef, start: float, stop: float, origin: float) -> Excerpt:
        seekable = partial(is_seekable, self._storage, file)
        with file.open(self._storage) as extent:
            return read_track(extent, start, stop, origin, self._max_bytes, seekable)


def _check_covered(excerpt: Excerpt, span: TimeSpan) -> None:
    """Sound often starts or ends a little apart from the picture. More than that is a fault."""
    stop, allowed = span.start + span.seconds, TOLERANCE_SECONDS + 1e-6
    limit = f"at most {TOLERANCE_SECONDS:g} s are filled with silence"
    if excerpt.begin - span.start > allowed:
        raise BadData(
            f"its sound starts at {excerpt.begin:.3f} s, but the frames start at "
            f"{span.start:.3f} s, and {limit}: give the row a later offset"
        )
    if excerpt.end is not None and stop - excerpt.end > allowed:
        raise BadData(
            f"its sound ends at {excerpt.end:.3f} s, but the frames end at {stop:.3f} s, and "
            f"{limit}: the sound is cut off, or the row is too long"
        )
    is_heard = any(len(run.within(span.start, stop).samples) for run in excerpt.runs)
    if span.seconds > allowed and not is_heard:
        raise BadData(f"has no sound from {span.start:.3f} s to {stop:.3f} s, and {limit}")
