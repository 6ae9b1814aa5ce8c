"""An audio file that FFmpeg reads: opening it, and its packets and frames in order.

A sample's time is the number of samples before it in a straight decode, which is one from the start
with no seek. Timestamps are never used for that: they jump where files were joined, are rounded in
Matroska, and are guessed in MP3.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import av
from av.container import InputContainer

from python_ops.errors import BadData, reading
from python_ops.media.audio import flac
from python_ops.media.audio.packet_decoder import PacketDecoder, demux
from python_ops.media.audio.unsupported import Unsupported, codec_name, format_name
from python_ops.media.ffmpeg import ffmpeg_errors, open_media
from python_ops.storage.extents import Extent, LocalExtent

_ID3V2 = re.compile(rb"ID3[\x02-\x04]\x00.([\x00-\x7f]{4})", re.DOTALL)
_APE_TAG = re.compile(rb"APETAGEX.{4}(.{4})", re.DOTALL)
_OTHER_TAGS = (b"TAG", b"LYRICSBEGIN", b"fLaC", b"OpusHead", b"OpusTags", b"vorbis")
_FRAME_BYTES = (
    8192  # A tag's bytes may look like a frame, which ends at most this far past the tag.
)

DecodedPacket = tuple[av.Packet, list[av.AudioFrame], int]
"""A packet, the frames that decoding it gave, and their length in samples."""


class DamagedAudio(BadData):
    """Decoding cannot go on from here. The fault is in the file's bytes, so it may be cached."""


class AudioStream:
    """The audio of an open file. `AudioFile.open` makes one."""

    def __init__(self, container: Any, stream: Any, shift: int) -> None:
        """`shift` turns a byte offset in the container into one in the whole file."""
        self._container, self._stream, self._shift = container, stream, shift
        self.decoder = PacketDecoder(stream)
        self.position = (-1, 0)
        """The latest packet's byte offset, and its ordinal among the packets at that offset."""
        self.rate: int = stream.codec_context.sample_rate
        self.channels: int = stream.codec_context.layout.nb_channels
        self._has_begun = False  # whether it has given a frame

    def seek(self, target: int, by_time: bool) -> None:
        """Go to somewhere near a timestamp, or else near a byte offset."""
        self._container.seek(target, stream=self._stream, unsupported_byte_offset=not by_time)

    def packets(self) -> Iterator[av.Packet]:
        """From the current position. The last one is empty, and drains the decoder."""
        try:
            for packet in demux(self._container, self._stream, keep_empty=True):
                offset, ordinal = self.position
                if packet.pos is not None and packet.pos + self._shift != offset:
                    offset, ordinal = packet.pos + self._shift, -1
                self.position = offset, ordinal + 1
                self.decoder.follow_ogg_chain(packet)
                yield packet
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            if isinstance(error, OSError):
                with reading():
                    raise
            raise DamagedAudio(f"is cut off or damaged: {error.strerror}") from None

    def decode(self, packets: Iterable[av.Packet]) -> Iterator[DecodedPacket]:
        """Those of the packets that give samples. Raises `DamagedAudio` where any are lost."""
        decoded = self._checked(packets)
        return _check_flac(decoded) if self._container.format.name == "flac" else decoded

    def _checked(self, packets: Iterable[av.Packet]) -> Iterator[DecodedPacket]:
        """A packet that fails is damage, because skipping it would shift all later samples.

        Two kinds are skipped: the tags between joined files, and a broken frame at the very start
        or end of a lossy stream, such as a recorded broadcast.
        """
        failure, tag_bytes = None, 0
        for packet in packets:
            frames, error = self.decoder.decode(packet)
            if not frames:
                tag_bytes = max(tag_bytes, _tag_bytes(bytes(packet)) if packet.size else 0)
                failure = failure if tag_bytes else failure or error
                if failure and self.decoder.is_lossless:
                    raise self._damage(failure)
            elif failure and self._has_begun:
                raise self._damage(failure)
            # The cover art in a tag sometimes decodes as a frame, at a random rate. Drop that.
            elif tag_bytes <= _FRAME_BYTES or frames[0].sample_rate == self.rate:
                failure = None
                yield packet, frames, self._length(frames)
            tag_bytes = tag_bytes and max(0, tag_bytes - packet.size)
        if failure and not self._has_begun:
            raise self._damage(failure)

    def _length(self, frames: list[av.AudioFrame]) -> int:
        """In samples. It also checks that the rate and the channels stay the same."""
        length = 0
        for frame in frames:
            rate, channels = frame.sample_rate, frame.layout.nb_channels
            if not self._has_begun:  # A header may be wrong about both, as HE-AAC's is.
                self.rate, self.channels, self._has_begun = rate, channels, True
            if rate != self.rate or channels != self.channels:
                raise DamagedAudio(
                    f"changes its rate or channels midway, from {self.rate} Hz and {self.channels} "
                    f"to {rate} Hz and {channels}, which is unsupported"
                )
            length += frame.samples
        return length

    def _damage(self, error: av.FFmpegError) -> BadData:
        codec = self.decoder.codec
        if isinstance(error, av.error.PatchWelcomeError) and not self._has_begun:
            return Unsupported(f"{codec} with a feature that FFmpeg lacks")
        return DamagedAudio(f"is cut off or damaged: decoding its {codec} gave {error.strerror!r}")


def _check_flac(decoded: Iterator[DecodedPacket]) -> Iterator[DecodedPacket]:
    """Raise where frames are lost. FFmpeg appends damaged FLAC frames to the packet before them,
    and PyAV then reports no error, so the only sign is a jump in the frame numbers.

    They also jump where files were joined, but there the packet before is intact, or ends with the
    next file's header.
    """
    previous, expected = None, 0
    for packet, frames, length in decoded:
        if previous is not None and packet.pts != expected:
            data = bytes(previous)
            if b"fLaC" not in data and not flac.is_intact(data):
                raise DamagedAudio("is damaged: some of its FLAC frames fail their checksum")
        previous, expected = packet, (expected if packet.pts is None else packet.pts) + length
        yield packet, frames, length


def _tag_bytes(data: bytes) -> int:
    """How many bytes from this packet's start on may belong to a tag or a header. 0 if none do."""
    if found := _ID3V2.search(data):
        size = sum(byte << 7 * n for n, byte in enumerate(reversed(found[1])))
        return found.end() + size + _FRAME_BYTES
    if found := _APE_TAG.search(data):
        return found.end() + int.from_bytes(found[1], "little") + _FRAME_BYTES
    return len(data) if any(tag in data[:16] for tag in _OTHER_TAGS) else 0


class Splice(Extent):
    """A virtual file: the bytes `head`, and then those of `extent` from `start` on."""

    def __init__(self, head: bytes, extent: Extent, start: int) -> None:
        self._head, self._extent = head, extent
        self.shift = start - len(head)
        """Added to an offset here, it gives the offset in `extent`."""
        self.size = extent.size - self.shift
        self.failure: Exception | None = None
        """The error of a failed read, kept because FFmpeg may mistake it for damage or the end."""

    def read(self, offset: int, size: int) -> bytes:
        data = self._head[offset : offset + size]
        if len(data) == size:
            return data
        try:
            return data + self._extent.read(offset + len(data) + self.shift, size - len(data))
        except (BadData, OSError) as error:
            self.failure = error
            raise


class AudioFile(NamedTuple):
    extent: Extent
    options: dict[str, str]
    """For FFmpeg's demuxer."""

    @contextmanager
    def open(self, splice: Splice | None = None) -> Iterator[AudioStream]:
        """The whole file, or a `splice` of it."""
        if splice is None and not isinstance(self.extent, LocalExtent):  # to catch failed reads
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
