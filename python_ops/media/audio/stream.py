"""A file's audio stream in FFmpeg, decoded packet by packet.

Time is the count of samples that a straight decode from the start gives. Timestamps are never
used for that: they jump where files were joined, are rounded in Matroska, and guessed in MP3.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import av
from av.container import InputContainer

from python_ops.errors import BadData, reading
from python_ops.media.audio import flac
from python_ops.media.audio.splice import Splice
from python_ops.media.audio.unsupported import Unsupported, codec_name, format_name
from python_ops.media.ffmpeg import ffmpeg_errors, open_media
from python_ops.storage.extents import Extent, LocalExtent

_ID3V2 = re.compile(rb"ID3[\x02-\x04]\x00.([\x00-\x7f]{4})", re.DOTALL)
_APE_TAG = re.compile(rb"APETAGEX.{4}(.{4})", re.DOTALL)
_OTHER_TAGS = (b"TAG", b"LYRICSBEGIN", b"fLaC", b"OpusHead", b"OpusTags", b"vorbis")
_FRAME_BYTES = 8192  # The most that a false frame inside a tag reaches past the tag's end.


class Damage(BadData):
    """Decoding cannot go on from here. It lies in the file, so it can be remembered."""


Piece = tuple[av.Packet, list[av.AudioFrame], int]
"""A packet, the frames that decoding it gave, and their length in samples."""


class AudioStream:
    def __init__(self, container: Any, stream: Any, shift: int) -> None:
        self._container, self._stream, self._shift = container, stream, shift
        self.place = (-1, 0)
        """The latest packet's position in the file, and its ordinal among the packets there."""
        self.profile: str | None = stream.profile
        self._decoder = decoder = stream.codec_context
        self.codec: str = decoder.codec.canonical_name
        self.rate: int = decoder.sample_rate
        self.channels: int = decoder.layout.nb_channels
        self._has_begun = False
        decoder.thread_count = 1
        if self.codec == "flac":
            decoder.options = {"err_detect": "crccheck+explode"}

    def seek(self, target: int, by_time: bool) -> None:
        """To somewhere near a timestamp, or a byte."""
        self._container.seek(target, stream=self._stream, unsupported_byte_offset=not by_time)

    def packets(self) -> Iterator[av.Packet]:
        """From where the file stands. The last one is empty, and drains the decoder."""
        try:
            for packet in self._container.demux(self._stream):
                position, ordinal = self.place
                moved = packet.pos is not None and packet.pos + self._shift != position
                self.place = (packet.pos + self._shift, 0) if moved else (position, ordinal + 1)
                if self.codec == "vorbis" and packet.has_sidedata("new_extradata"):
                    self._follow_chain(bytes(packet.get_sidedata("new_extradata")))
                yield packet
        except IndexError:  # PyAV, after our last packet, on a stream that has appeared midway
            return
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            if isinstance(error, OSError):
                with reading():
                    raise
            raise Damage(f"is cut off or damaged: {error.strerror}") from None

    def pieces(self, packets: Iterable[av.Packet]) -> Iterator[Piece]:
        """Those of the packets that give samples."""
        pieces = self._decoded(packets)
        return _without_lost_frames(pieces) if self._container.format.name == "flac" else pieces

    def _decoded(self, packets: Iterable[av.Packet]) -> Iterator[Piece]:
        """A packet that cannot be decoded is damage, because passing over it would move all later
        sound. Not so the tags between joined files, nor the broken frame at either end of a
        lossy stream, such as a recorded broadcast.
        """
        failure, tag_bytes = None, 0
        for packet in packets:
            try:
                frames, error = self._decoder.decode(packet), None
            except av.FFmpegError as raised:
                if isinstance(raised, MemoryError):
                    raise
                frames, error = [], raised
            if not frames:
                tag_bytes = max(tag_bytes, _tag_bytes(bytes(packet)) if packet.size else 0)
                failure = failure if tag_bytes else failure or error
                if failure and self._decoder.codec.lossless:
                    raise self._damage(failure)
            elif failure and self._has_begun:
                raise self._damage(failure)
            # Now and then a picture's bytes decode as a frame, of any rate.
            elif tag_bytes <= _FRAME_BYTES or frames[0].sample_rate == self.rate:
                failure = None
                yield packet, frames, self._length(frames)
            tag_bytes = tag_bytes and max(0, tag_bytes - packet.size)
        if failure and not self._has_begun:
            raise self._damage(failure)

    def _follow_chain(self, headers: bytes) -> None:
        """FFmpeg 8.1 goes on with the old codebooks in the next link of an Ogg, and gives noise."""
        if _vorbis_setup(headers) != _vorbis_setup(self._decoder.extradata or b""):
            self._decoder = av.CodecContext.create("vorbis", "r")
            self._decoder.extradata, self._decoder.thread_count = headers, 1

    def _length(self, frames: list[av.AudioFrame]) -> int:
        length = 0
        for frame in frames:
            rate, channels = frame.sample_rate, frame.layout.nb_channels
            if not self._has_begun:  # The header of HE-AAC, for one, tells neither.
                self.rate, self.channels, self._has_begun = rate, channels, True
            if rate != self.rate or channels != self.channels:
                raise Damage(
                    f"changes its rate or channels midway, from {self.rate} Hz and {self.channels} "
                    f"to {rate} Hz and {channels}, which is unsupported"
                )
            length += frame.samples
        return length

    def _damage(self, error: av.FFmpegError) -> BadData:
        if isinstance(error, av.error.PatchWelcomeError) and not self._has_begun:
            return Unsupported(f"{self.codec} with a feature that FFmpeg lacks")
        return Damage(f"is cut off or damaged: decoding its {self.codec} gave {error.strerror!r}")


def _without_lost_frames(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """FFmpeg adds damaged FLAC frames to the packet before them, and PyAV then reports no error.

    Frame numbers also jump where files were joined, but there the packet before is intact, or
    ends with the next file's header.
    """
    previous, expected = None, 0
    for packet, frames, length in pieces:
        if previous is not None and packet.pts != expected:
            data = bytes(previous)
            if b"fLaC" not in data and not flac.is_intact(data):
                raise Damage("is damaged: some of its FLAC frames fail their checksum")
        previous, expected = packet, (expected if packet.pts is None else packet.pts) + length
        yield packet, frames, length


def _vorbis_setup(headers: bytes) -> tuple[bytes, bytes, bytes]:
    """Channels and rate, block sizes, and codebooks: all that decoding depends on."""
    identity = headers.partition(b"\x01vorbis")[2]
    return identity[4:9], identity[21:22], headers.rpartition(b"\x05vorbis")[2]


def _tag_bytes(data: bytes) -> int:
    """How far from the start of this packet there is a tag or a header, and no sound."""
    if found := _ID3V2.search(data):
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(found[1])))
        return found.end() + size + _FRAME_BYTES
    if found := _APE_TAG.search(data):
        return found.end() + int.from_bytes(found[1], "little") + _FRAME_BYTES
    return len(data) if any(tag in data[:16] for tag in _OTHER_TAGS) else 0


class AudioFile(NamedTuple):
    extent: Extent
    options: dict[str, str]
    """For FFmpeg's demuxer."""

    @contextmanager
    def open(self, splice: Splice | None = None) -> Iterator[AudioStream]:
        """The whole file, or a `splice` of it."""
        if splice is None and not isinstance(self.extent, LocalExtent):
            splice = Splice(b"", self.extent, 0)
        try:
            with ffmpeg_errors("cannot be read as audio"), self._open(splice) as container:
                yield AudioStream(container, self._stream(container), splice.shift if splice else 0)
        finally:
            if splice and splice.failure:
                raise splice.failure

    def _open(self, splice: Splice | None) -> InputContainer:
        try:
            return open_media(splice or self.extent, **self.options)
        except av.FFmpegError as error:
            if not isinstance(error, MemoryError | OSError) and (name := format_name(self.extent)):
                raise Unsupported(name) from None
            raise

    def _stream(self, container: InputContainer) -> av.AudioStream:
        stream: Any = container.streams.best("audio") or next(iter(container.streams.audio), None)
        if stream is None or stream.codec_context is None:
            name = codec_name(self.extent)
            if stream is None and (container.streams.video or not name):
                raise BadData("has no audio stream")
            raise Unsupported(name or f"{container.format.long_name} with an unknown codec")
        if not stream.codec_context.sample_rate:
            raise BadData(f"cannot be read as audio: no {stream.name} frame was found in it")
        return stream
