"""Reading from the middle of a compressed file, with the samples that a straight decode gives.

FFmpeg's seeks are approximate, so the file is decoded once to make an index of checkpoints. Each
names a packet, the number of samples before it, and a few of its own samples. After a seek we look
for a checkpoint's packet, decode a pre-roll so that the decoder settles, and compare what follows
with the index at every checkpoint.

Ogg and Matroska are entered without FFmpeg's seek, by splicing their headers to the wanted bytes.
That seek reads a WebM without cues from the start, and keeps the first headers of a chained Ogg.
"""

import math
import struct
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import chain

import av
import msgspec
import numpy as np

from python_ops.errors import BadData, Unreachable
from python_ops.media.audio.packet_decoder import FrameBuffer, to_array
from python_ops.media.audio.stream import AudioFile, AudioStream, DamagedAudio, Splice
from python_ops.storage.extents import Extent

_SPACING_SECONDS = 0.25
_PROBES = 6
_CHECKPOINT = np.dtype(
    [
        ("start", "<i8"),  # the number of samples before it
        ("pts", "<i8"),
        ("position", "<i8"),  # its byte offset
        ("ordinal", "<i4"),  # among the packets at that position, such as those of an Ogg page
        ("crc", "<u4"),  # of its bytes
        ("probes", "<f4", _PROBES),  # a few of its samples
    ]
)
# These three are numbers of checkpoints. The values of each tuple are tried in order.
_PREROLLS = (1, 2, 4, 16)
_LEADS = (0, 4, 32)  # how much earlier to aim, for a demuxer that lands late
_HE_AAC_PREROLL = 8
_TRIALS = 8
_TOLERANCE = 1e-5  # a third of a 16-bit step
# These decoders fill some bands from a random generator that runs on from the start of the file.
# After a seek that noise has the same level but other values, so their samples are not compared.
_NOISE_FILLING = ("aac", "aac_latm", "ac3", "eac3", "wmav1", "wmav2", "cook", "nellymoser")
# MP1 and MP2 carry their rounding error from frame to frame, so they never settle exactly.
_TOLERANCES = dict.fromkeys(_NOISE_FILLING, math.inf) | {"mp1": 1e-4, "mp2": 1e-4}
_MATROSKA = b"\x1aE\xdf\xa3"
_CLUSTER = b"\x1fC\xb6u"
_OPEN_CLUSTER = _CLUSTER + b"\xff\xe7\x81\x00"  # of unknown size, at time 0
_SIMPLE_BLOCK = 0xA3
_SEARCHED_BYTES = 4 * 2**20
_OGG_PAGE = struct.Struct("<4sxBq12xB")
_OGG_BEGINS_STREAM = 2

ByteRange = tuple[int, int]
"""The offsets of the first byte, and of the one after the last."""


class SeekIndex(msgspec.Struct, array_like=True):
    rate: int
    channels: int
    total: int
    """The number of samples that a straight decode gives."""
    damage: str
    """Why that decode stopped before the end of the file; empty for an intact one."""
    table: bytes
    """The checkpoints, as stored."""
    headers: list[ByteRange]
    is_he_aac: bool
    by_time: bool = False
    """Whether to seek to a timestamp, and not to a byte."""
    preroll: int = 0
    """How many checkpoints the decoder needs to settle. 0 if it never does, or seeks fail."""

    @property
    def checkpoints(self) -> np.ndarray:
        return np.frombuffer(self.table, _CHECKPOINT)


def build_index(file: AudioFile) -> SeekIndex:
    """Decodes the whole file, keeping only the checkpoints, and finds out how to seek in it."""
    rows, total, due, pts, damage = [], 0, 0.0, 0, ""
    with file.open() as stream:
        is_he_aac = stream.decoder.may_be_he_aac
        try:
            for packet, frames, length in stream.decode(stream.packets()):
                if total >= due and packet.size:
                    pts = pts if packet.pts is None else packet.pts
                    rows.append((total, pts, *stream.position, _crc(packet), _probes(frames)))
                    due = total + _SPACING_SECONDS * stream.rate
                total += length
        except DamagedAudio as error:
            damage = str(error)
    table = np.array(rows, _CHECKPOINT)
    headers = _find_headers(file.extent, int(table["position"][0])) if rows else []
    rate, channels = stream.rate, stream.channels
    index = SeekIndex(rate, channels, total, damage, table.tobytes(), headers, is_he_aac)
    index.by_time, index.preroll = _choose_seek(file, index)
    return index


def _crc(packet: av.Packet) -> int:
    return zlib.crc32(memoryview(packet)) if packet.size else 0


def _probes(frames: list[av.AudioFrame]) -> np.ndarray:
    """A few of a packet's samples, spread over its time and its channels."""
    samples = to_array(frames[0])
    return samples.flat[np.arange(_PROBES) * samples.size // _PROBES]


def _choose_seek(file: AudioFile, index: SeekIndex) -> tuple[bool, int]:
    """The first `by_time` and `preroll` with which some trial reads succeed. Byte offsets are
    tried first, because in many formats FFmpeg finds a timestamp by reading its way there."""
    starts = [index.total * (2 * n - 1) // (2 * _TRIALS) for n in range(_TRIALS, 0, -1)]
    for by_time in False, True:
        for preroll in _PREROLLS:
            trials = (
                _read_after_seek(file, index, by_time, preroll, start, start + 1)
                for start in starts
            )
            if all(samples is not None for samples in trials):
                return by_time, preroll
    return False, 0


def read_by_index(file: AudioFile, index: SeekIndex, start: int, stop: int) -> np.ndarray | None:
    """(channels, time) samples of the straight decode; None if no seek reproduces them."""
    for preroll in _PREROLLS:
        if 0 < index.preroll <= preroll:
            samples = _read_after_seek(file, index, index.by_time, preroll, start, stop)
            if samples is not None:
                return samples
    return None


def _read_after_seek(
    file: AudioFile, index: SeekIndex, by_time: bool, preroll: int, start: int, stop: int
) -> np.ndarray | None:
    points = index.checkpoints
    # Not np.searchsorted, which would first copy the whole column.
    first = bisect_right(points["start"], start) - 1
    if first < 0:
        return None
    target = max(0, first - max(preroll, _HE_AAC_PREROLL * index.is_he_aac))
    # Ordinals count from a position's first packet, so aim for an earlier position.
    before = bisect_left(points["position"], points["position"][target]) - 1
    for lead in _LEADS:
        aim = points[before - lead] if before - lead > 0 else None
        splice = None
        if aim is not None and index.headers and not by_time:
            splice = _splice_at(file.extent, index.headers, int(aim["position"]))
            if splice is None:
                continue
        try:
            with file.open(splice) as stream:
                if aim is not None and splice is None:
                    stream.seek(int(aim["pts" if by_time else "position"]), by_time)
                packets = stream.packets() if before < 0 else _packets_from(stream, points[target])
                if packets is not None:
                    return _decode_and_compare(stream, packets, index, first, start, stop)
        except Unreachable:
            raise
        except BadData:  # The straight decode had no error here, so the seek caused this one.
            return None
    return None


def _packets_from(stream: AudioStream, checkpoint: np.void) -> Iterator[av.Packet] | None:
    """Skips to the checkpoint's packet without decoding. None if the seek landed past it."""
    _, _, position, ordinal, crc, _ = checkpoint.item()
    packets, came_from_before = stream.packets(), False
    for packet in packets:
        if stream.position >= (position, ordinal):
            found = (*stream.position, _crc(packet)) == (position, ordinal, crc)
            return chain([packet], packets) if found and came_from_before else None
        came_from_before |= 0 <= stream.position[0] < position
    return None


def _decode_and_compare(
    stream: AudioStream,
    packets: Iterator[av.Packet],
    index: SeekIndex,
    number: int,
    start: int,
    stop: int,
) -> np.ndarray | None:
    """The samples from `start` to `stop`, or None if any checkpoint differs from the index.

    Packets before checkpoint `number` are pre-roll. It ends at a checkpoint at or after `stop`.
    """
    points, tolerance = index.checkpoints, _TOLERANCES.get(stream.decoder.codec, _TOLERANCE)
    expected = points[number].item()
    begin = done = expected[0]
    buffer, is_preroll = FrameBuffer(), True
    for packet, frames, length in stream.decode(packets):
        if expected and stream.position >= expected[2:4]:
            before, _, position, ordinal, crc, probes = expected
            found = (stream.rate, stream.channels, done, *stream.position, _crc(packet))
            if found != (index.rate, index.channels, before, position, ordinal, crc):
                return None
            if np.abs(_probes(frames) - probes).max() > tolerance:
                return None
            if done >= stop:
                break
            number, is_preroll = number + 1, False
            expected = points[number].item() if number < len(points) else None
        if not is_preroll:
            buffer.add(frames)
            done += length
            # After a seek FFmpeg may not know to drop the padding at the end of the file.
            if not expected and done >= index.total:
                break
    else:
        return None
    return buffer.take(index.channels)[:, start - begin : stop - begin]


def _find_headers(extent: Extent, first_packet: int) -> list[ByteRange]:
    """The container's headers: one for Matroska, one for each link of an Ogg, and else none."""
    magic = extent.read(0, min(4, extent.size))
    if magic == _MATROSKA and first_packet > 0:
        start = max(0, first_packet - _SEARCHED_BYTES)
        found = extent.read(start, first_packet - start).rfind(_CLUSTER)
        return [(0, start + found)] if found >= 0 else []
    return _ogg_headers(extent) if magic == b"OggS" else []


def _ogg_headers(extent: Extent) -> list[ByteRange]:
    headers, offset, start = [], 0, None
    while offset + _OGG_PAGE.size <= extent.size:
        page = extent.read(offset, min(_OGG_PAGE.size + 255, extent.size - offset))
        magic, flags, granule, segments = _OGG_PAGE.unpack_from(page)
        if magic != b"OggS":
            break
        if flags & _OGG_BEGINS_STREAM and start is None:
            start = offset
        elif granule > 0 and start is not None:  # the first page with sound
            headers.append((start, offset))
            start = None
        offset += _OGG_PAGE.size + segments + sum(page[_OGG_PAGE.size :][:segments])
    return headers


def _splice_at(extent: Extent, headers: list[ByteRange], position: int) -> Splice | None:
    """A virtual file whose first packet is the one that FFmpeg reported at `position`."""
    start, stop = max((header for header in headers if header[1] <= position), default=(0, 0))
    head = extent.read(start, stop - start)
    if not head.startswith(_MATROSKA):
        return Splice(head, extent, position) if head else None
    # In Matroska the position is that of a block's content. The block starts earlier, with a type
    # byte and a size field. The leading zeros of that field give its width.
    before = extent.read(position - 9, 9)
    for width in range(1, 9):
        if before[-width - 1] == _SIMPLE_BLOCK and before[-width].bit_length() == 9 - width:
            return Splice(head + _OPEN_CLUSTER, extent, position - width - 1)
    return None
