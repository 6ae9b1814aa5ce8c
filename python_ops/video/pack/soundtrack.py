"""A video's sound as a track of a new MP4, whose time 0 is the first frame shown."""

import itertools
import math
from collections import deque
from collections.abc import Generator
from fractions import Fraction
from typing import Any

import av
import numpy as np

from python_ops.media.audio.packet_decoder import demux
from python_ops.media.audio.runs import MARGIN_SECONDS, Run, render_runs
from python_ops.media.audio.timing import sample_count
from python_ops.media.audio.track import read_track
from python_ops.media.audio.track_demuxer import audio_stream
from python_ops.media.ffmpeg import PYAV_MAJOR
from python_ops.media.video.container import open_with_pyav
from python_ops.media.video.layout import has_one_index
from python_ops.media.video.straight import Seekable
from python_ops.storage.extents import Extent

WINDOW_SECONDS = 120
"""This much sound is decoded at a time."""
_MOST_BYTES = 2**30

Packets = Generator[av.Packet, None, None]


def sound_packets(output: Any, extent: Extent, origin: float, seekable: Seekable) -> Packets:
    """The track that the loader would read, for a stream that this adds to `output` just before the
    first packet. Nothing, if there is no sound. `origin` is the first frame's timestamp in seconds.
    """
    with open_with_pyav(extent) as (container, video):
        if not container.streams.audio:
            return
        audio = _track(extent, container, video)
        if (first := next(demux(container, audio), None)) is None:
            return
        name = container.format.name
        is_plain_mp4 = name.startswith("mov,") and has_one_index(extent, name, None)
        copy = is_plain_mp4 and _survives_copying(container, audio, first, origin)
    yield from _copied(output, extent, origin) if copy else _flac(output, extent, origin, seekable)


def _track(extent: Extent, container: Any, video: Any) -> Any:
    audio = audio_stream(extent, container, video)
    if PYAV_MAJOR >= 17:
        video.discard = av.stream.Discard.all
    return audio


def _survives_copying(container: Any, audio: Any, first: Any, origin: float) -> bool:
    """Whether it is one unbroken run of AAC, of which the edit list hides nothing that the new file
    would play. The new file can only hide what lies before time 0."""
    begin = audio.start_time
    if audio.codec_context.codec.canonical_name != "aac" or begin is None or first.pts is None:
        return False
    if audio.time_base > Fraction(1, 7000):  # A shift would be rounded by more than a sample.
        return False
    if first.pts < begin and begin > round(origin / audio.time_base):
        return False
    packets = itertools.chain([first], _before_the_end(container, audio))
    return all(b.pts == a.pts + a.duration for a, b in itertools.pairwise(packets))


def _before_the_end(container: Any, audio: Any) -> Any:
    """Without those that the edit list hides once the sound has begun."""
    packets: Any = demux(container, audio)
    return (p for p in packets if not (p.is_discard and p.pts >= audio.start_time))


def _copied(output: Any, extent: Extent, origin: float) -> Packets:
    with open_with_pyav(extent) as (container, video):
        audio = _track(extent, container, video)
        stream = output.add_stream_from_template(audio, opaque=True)
        shift = round(origin / audio.time_base)
        for packet in _before_the_end(container, audio):
            # A new packet, as the old one's flags and side data repeat the old edit list.
            copy = av.Packet(bytes(packet))
            copy.stream, copy.time_base, copy.is_keyframe = stream, audio.time_base, True
            copy.pts = copy.dts = packet.pts - shift
            copy.duration = packet.duration
            yield copy


def _flac(output: Any, extent: Extent, origin: float, seekable: Seekable) -> Packets:
    """What the loader hears, which is one channel. FLAC adds no second loss, and no priming."""
    stream, stretches = None, deque[tuple[float, float]]()

    def outside_gaps(packets: list[Any]) -> Packets:
        """A gap stays one: the loader refuses a row that lies in it, but would take silence."""
        for packet in filter(lambda packet: packet.size, packets):
            start, stop = packet.pts / rate, (packet.pts + packet.duration) / rate
            while stretches and stretches[0][1] <= start:
                stretches.popleft()
            if stretches and stretches[0][0] < stop:
                yield packet

    for first, rate, samples, runs in _heard(extent, origin, seekable):
        stretches = deque(sorted([*stretches, *((run.start, run.end) for run in runs)]))
        if stream is None:
            stream = output.add_stream("flac", rate, layout="mono", format="s16")
            stream.codec_context.thread_count = 1
        whole = np.rint(samples * 32768).clip(-32768, 32767).astype(np.int16)
        frame = av.AudioFrame.from_ndarray(whole[None], "s16", "mono")
        frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), first
        yield from outside_gaps(stream.encode(frame))
    if stream is not None:
        yield from outside_gaps(stream.encode(None))


def _heard(
    extent: Extent, origin: float, seekable: Seekable
) -> Generator[tuple[int, int, np.ndarray, list[Run]], None, None]:
    """The sound from when it begins, or from time 0, to when it ends, with its gaps as silence.

    For each window: the number of its first sample, the rate that the track starts with, the
    samples, and the runs that they were made of.
    """
    rate = 0
    for start in itertools.count(0, WINDOW_SECONDS):
        stop = start + WINDOW_SECONDS
        around = start - MARGIN_SECONDS, stop + MARGIN_SECONDS
        runs, begin, end = read_track(extent, *around, origin, _MOST_BYTES, seekable)
        rate = rate or next((run.rate for run in runs), 0)
        first = sample_count(max(start, begin), rate)
        count = sample_count(min(stop, math.inf if end is None else end), rate) - first
        if count > 0:
            samples = np.empty(count, np.float32)
            render_runs(runs, first / rate, samples, rate, _MOST_BYTES)
            yield first, rate, samples, runs
        if end is not None and end <= stop:
            return
