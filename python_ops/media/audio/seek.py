"""Reading from the middle of a file, with its index.

A seek is only a hint. We look for a known packet near where it lands, decode a pre-roll for the
decoder to settle, and compare what follows with the straight decode at every checkpoint.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import chain

import av
import numpy as np

from python_ops.errors import BadData, Unreachable
from python_ops.media.audio.index import Index, crc_of, probes_of
from python_ops.media.audio.mono import Gatherer
from python_ops.media.audio.splice import splice_at
from python_ops.media.audio.stream import AudioFile, AudioStream

# These two count checkpoints, and are tried in order.
_PREROLLS = (1, 2, 4, 16)
_LEADS = (0, 4, 32)  # how much earlier to aim, for a demuxer that lands late
_HE_AAC_PREROLL = 8  # It repeats the header of its upper band only now and then.
_TRIALS = 8
_TOLERANCE = 1e-5  # a third of a 16-bit step
# These decoders fill some bands from a random generator that runs on from the start of the file.
# After a seek that noise has the same level but other values, so their samples are not compared.
_NOISE_FILLING = ("aac", "aac_latm", "ac3", "eac3", "wmav1", "wmav2", "cook", "nellymoser")
# MP1 and MP2 carry their rounding error on for ever.
_TOLERANCES = dict.fromkeys(_NOISE_FILLING, math.inf) | {"mp1": 1e-4, "mp2": 1e-4}


def best_way(file: AudioFile, index: Index) -> tuple[bool, int]:
    """`by_time` and `preroll` for the index, by trial. Bytes come first, because in many formats
    FFmpeg finds a timestamp by reading its way there."""
    starts = [index.total * (2 * n - 1) // (2 * _TRIALS) for n in range(_TRIALS, 0, -1)]
    for by_time in False, True:
        for preroll in _PREROLLS:
            trials = (_read(file, index, by_time, preroll, start, start + 1) for start in starts)
            if all(samples is not None for samples in trials):
                return by_time, preroll
    return False, 0


def read_by_index(file: AudioFile, index: Index, start: int, stop: int) -> np.ndarray | None:
    """(channels, time) samples of the straight decode; None if no seek reproduces them."""
    for preroll in _PREROLLS:
        if 0 < index.preroll <= preroll:
            samples = _read(file, index, index.by_time, preroll, start, stop)
            if samples is not None:
                return samples
    return None


def _read(
    file: AudioFile, index: Index, by_time: bool, preroll: int, start: int, stop: int
) -> np.ndarray | None:
    points = index.checkpoints
    # Not np.searchsorted, which would first copy the whole column.
    first = bisect_right(points["start"], start) - 1
    if first < 0:
        return None
    target = max(0, first - max(preroll, _HE_AAC_PREROLL * index.is_he_aac))
    # A packet's ordinal is certain only if we have seen the position before its own.
    before = bisect_left(points["position"], points["position"][target]) - 1
    for lead in _LEADS:
        aim = points[before - lead] if before - lead > 0 else None
        splice = None
        if aim is not None and index.headers and not by_time:
            splice = splice_at(file.extent, index.headers, int(aim["position"]))
            if splice is None:
                continue
        try:
            with file.open(splice) as stream:
                if aim is not None and splice is None:
                    stream.seek(int(aim["pts" if by_time else "position"]), by_time)
                packets = stream.packets() if before < 0 else _packets_from(stream, points[target])
                if packets is not None:
                    return _compared(stream, packets, index, first, start, stop)
        except Unreachable:
            raise
        except BadData:  # The straight decode met no fault here, so the seek has made it.
            return None
    return None


def _packets_from(stream: AudioStream, checkpoint: np.void) -> Iterator[av.Packet] | None:
    """Passes over the packets before it without decoding them. None if the seek landed past it."""
    _, _, position, ordinal, crc, _ = checkpoint.item()
    packets, came_from_before = stream.packets(), False
    for packet in packets:
        if stream.place >= (position, ordinal):
            found = (*stream.place, crc_of(packet)) == (position, ordinal, crc)
            return chain([packet], packets) if found and came_from_before else None
        came_from_before |= 0 <= stream.place[0] < position
    return None


def _compared(
    stream: AudioStream,
    packets: Iterator[av.Packet],
    index: Index,
    number: int,
    start: int,
    stop: int,
) -> np.ndarray | None:
    """Decodes from the checkpoint `number` to the first one at or after `stop`, and checks each."""
    points, tolerance = index.checkpoints, _TOLERANCES.get(stream.codec, _TOLERANCE)
    expected = points[number].item()
    begin = done = expected[0]
    gathered, is_preroll = Gatherer(), True
    for packet, frames, length in stream.pieces(packets):
        if expected and stream.place >= expected[2:4]:
            before, _, position, ordinal, crc, probes = expected
            found = (stream.rate, stream.channels, done, *stream.place, crc_of(packet))
            if found != (index.rate, index.channels, before, position, ordinal, crc):
                return None
            if np.abs(probes_of(frames) - probes).max() > tolerance:
                return None
            if done >= stop:
                break
            number, is_preroll = number + 1, False
            expected = points[number].item() if number < len(points) else None
        if not is_preroll:
            gathered.add(frames)
            done += length
            # After a seek FFmpeg may not know to drop the padding at the end of the file.
            if not expected and done >= index.total:
                break
    else:
        return None
    return gathered.take(index.channels)[:, start - begin : stop - begin]
