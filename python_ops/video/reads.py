"""The files that a video row will read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from python_ops.media.video.demux import segment_ranges
from python_ops.media.video.selection import LONG_SECONDS
from python_ops.media.video.timing import Segment
from python_ops.plan.catalog import Catalog
from python_ops.plan.steps import Draw
from python_ops.read_ahead.reads import Read, Reads
from python_ops.rows.catalog import Entry, MediaRows

_BYTES_A_SECOND = 2_500_000
"""A file that is larger than this for its row's seconds is taken to be longer than the row."""


@dataclass(eq=False)
class VideoReads(Reads):
    catalog: Catalog[MediaRows]
    window: float
    """The most seconds that a sample's frames span."""
    sound: bool
    is_cached: Callable[[Entry, Draw], bool] | None

    def of(self, draw: Draw) -> Iterator[Read]:
        part, index = self.catalog.locate(draw.row)
        entry = part.entry(index)
        seconds = min(entry.duration or math.inf, self.window)
        whole_up_to = 0 if entry.row.offset else seconds * _BYTES_A_SECOND
        own_track = self.sound and entry.audio is None  # The cache keeps no sound.
        is_cached = None if own_track else self.is_cached and partial(self.is_cached, entry, draw)
        offset, duration = entry.row.offset or 0.0, entry.duration
        if duration and duration > max(LONG_SECONDS, seconds):
            duration = None  # Only a window of it is read, which the worker chooses.
        spans = partial(segment_ranges, Segment(offset, duration)) if duration else None
        yield Read(entry.media, whole_up_to, spans, is_cached)
        if entry.text_file:
            yield Read(entry.text_file)
        if self.sound and entry.audio:
            from python_ops.media.audio.ranges import audio_ranges  # Only sound needs libsndfile.

            spans = partial(audio_ranges, offset, duration) if duration else None
            yield Read(entry.audio, whole_up_to, spans)
