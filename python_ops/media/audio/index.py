"""Checkpoints from one straight decode of a file.

A checkpoint says which packet it is, how many samples came before it, and what a few of its own
samples were. That is enough to know where a seek has landed, and whether the decoder has settled.
"""

import zlib

import av
import msgspec
import numpy as np

from python_ops.media.audio.mono import planar
from python_ops.media.audio.splice import Header, find_headers
from python_ops.media.audio.stream import AudioFile, Damage

_SPACING_SECONDS = 0.25
_PROBES = 6
_CHECKPOINT = np.dtype(
    [
        ("start", "<i8"),  # the samples before it
        ("pts", "<i8"),
        ("position", "<i8"),  # in the file
        ("ordinal", "<i4"),  # among the packets at that position, such as those of an Ogg page
        ("crc", "<u4"),
        ("probes", "<f4", _PROBES),
    ]
)


class Index(msgspec.Struct, array_like=True):
    rate: int
    channels: int
    total: int
    """The samples that a straight decode gives."""
    damage: str
    """Why it ends before the file does; empty for a sound file."""
    table: bytes
    headers: list[Header]
    is_he_aac: bool
    by_time: bool = False
    """Whether to seek to a timestamp, and not to a byte."""
    preroll: int = 0
    """The checkpoints that the decoder needs to settle. 0 if it never does, or cannot seek."""

    @property
    def checkpoints(self) -> np.ndarray:
        return np.frombuffer(self.table, _CHECKPOINT)


def build_index(file: AudioFile) -> Index:
    """Decodes the whole file, in constant memory but for the checkpoints."""
    rows, total, due, pts, damage = [], 0, 0.0, 0, ""
    with file.open() as stream:
        is_he_aac = stream.codec.startswith("aac") and stream.profile != "LC"
        try:
            for packet, frames, length in stream.pieces(stream.packets()):
                if total >= due and packet.size:
                    pts = pts if packet.pts is None else packet.pts
                    rows.append((total, pts, *stream.place, crc_of(packet), probes_of(frames)))
                    due = total + _SPACING_SECONDS * stream.rate
                total += length
        except Damage as error:
            damage = str(error)
    table = np.array(rows, _CHECKPOINT)
    headers = find_headers(file.extent, int(table["position"][0])) if rows else []
    return Index(stream.rate, stream.channels, total, damage, table.tobytes(), headers, is_he_aac)


def crc_of(packet: av.Packet) -> int:
    return zlib.crc32(memoryview(packet)) if packet.size else 0


def probes_of(frames: list[av.AudioFrame]) -> np.ndarray:
    """A few of a packet's samples, spread over its time and its channels."""
    samples = planar(frames[0])
    return samples.flat[np.arange(_PROBES) * samples.size // _PROBES]
