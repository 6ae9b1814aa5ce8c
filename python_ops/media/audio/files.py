"""Reading a time range of any audio file, at its own rate, as decoding from the start gives it.

Plain WAV is read directly. libsndfile reads the other formats in which its seek is exact: PCM, and
FLAC whose frame numbers are right. FFmpeg decodes the rest.
"""

import os
import re
from contextlib import suppress
from typing import Any

import av
import numpy as np
import soundfile

from python_ops.errors import BadData
from python_ops.media.audio import flac
from python_ops.media.audio.compressed import CompressedReader, Identity
from python_ops.media.audio.mono import channel_weights
from python_ops.media.audio.packet_decoder import PacketDecoder, demux
from python_ops.media.audio.stream import AudioFile
from python_ops.media.audio.timing import AudioRequest, Decoded
from python_ops.media.audio.wav import outgrew_header, read_plain, wav_header
from python_ops.media.ffmpeg import open_media
from python_ops.storage.extents import Extent, LocalExtent, MemoryExtent

# MPEG audio, Ogg, MP4, Matroska, ASF, AC-3, MPEG streams and FLV. libsndfile must not even open
# MPEG audio: its libmpg123 prints to stderr.
_FOR_FFMPEG = re.compile(
    rb"ID3|\xff[\xe0-\xff]|OggS|.{4}ftyp|\x1aE\xdf\xa3|0&\xb2u|\x0bw|G.{187}G|\0\0\x01\xba|FLV"
    rb"|RIF[FX].{4}WAVE.*?fmt .{4}(U\0|\0U)",
    re.DOTALL,
)
_SEEKABLE_SUBTYPES = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")
_RARE_SUBTYPES = ("G72", "NMS_", "DWVW", "DPCM")  # FFmpeg lacks these, or mistakes them for others.
_RARE_WAV_TAGS = (0x38, 0x40)  # NMS ADPCM and G.721
MAX_BUFFERED_BYTES = 4 * 2**20  # A tar member or remote file up to this size takes one read.


class _FileObject:
    """A file object for soundfile that keeps a read's error. soundfile would take it for EOF."""

    def __init__(self, extent: Extent) -> None:
        self._file = extent.file()
        self.failure: Exception | None = None
        self.tell = self._file.tell

    def seek(self, offset: int, whence: int = 0) -> int:
        with suppress(OSError):  # A damaged header makes libsndfile seek before the start.
            self._file.seek(offset, whence)
        return self.tell()

    def readinto(self, buffer: Any) -> int:
        try:
            return self._file.readinto(buffer)  # type: ignore[attr-defined]
        except Exception as error:
            self.failure = error
            return 0


def read_audio(
    extent: Extent, request: AudioRequest, compressed: CompressedReader, identity: Identity
) -> Decoded:
    """As much of the requested range as the file holds."""
    head, options, decoded = extent.read(0, min(extent.size, 4096)), {}, None
    if wav := wav_header(extent, head):
        if plain := read_plain(extent, wav, request):
            return plain
        if wav.tag in (1, *_RARE_WAV_TAGS):
            decoded = read_with_libsndfile(extent, request)
        options = {"ignore_length": "1"} if outgrew_header(extent, wav) else {}
    elif not _FOR_FFMPEG.match(head):
        decoded = read_with_libsndfile(extent, request)
    return decoded or compressed.read(AudioFile(extent, options), request, identity)


def file_channel_weights(extent: Extent, channels: int) -> np.ndarray:
    """`channel_weights` for a file. Only FFmpeg tells which speaker each channel is for."""
    with suppress(av.FFmpegError), open_media(extent) as container:
        if (stream := container.streams.best("audio")) and stream.codec_context:
            decoder = PacketDecoder(stream, check_crc=False)
            results = map(decoder.decode, demux(container, stream, keep_empty=True))
            frames, _ = next(filter(any, results), ([], None))  # the first with frames or an error
            if frames and frames[0].layout.nb_channels == channels:
                return channel_weights(frames[0].layout, frames[0])
    return np.full(channels, 1 / channels, np.float32)


def read_with_libsndfile(extent: Extent, request: AudioRequest) -> Decoded | None:
    """None for a file that libsndfile cannot read exactly."""
    if isinstance(extent, LocalExtent) and extent.size == os.fstat(extent.fileno()).st_size:
        return _read_sound_file(extent.path, extent, request)
    if extent.size <= MAX_BUFFERED_BYTES:
        extent = MemoryExtent(extent.read(0, extent.size))
    file = _FileObject(extent)
    try:
        return _read_sound_file(file, extent, request)
    finally:
        if file.failure:
            raise file.failure


def _read_sound_file(source: Any, extent: Extent, request: AudioRequest) -> Decoded | None:
    try:
        file = soundfile.SoundFile(source)
    except soundfile.LibsndfileError:
        return None
    with file:
        rate, frames, subtype = file.samplerate, file.frames, file.subtype
        # A file that was written to a pipe has no true length in its header.
        if not 0 < frames < 2**40 or not subtype.startswith(_SEEKABLE_SUBTYPES + _RARE_SUBTYPES):
            return None
        if file.format == "FLAC":
            start, stop = request.span(rate)
            is_most = min(stop, frames) - start > 0.75 * frames
            if subtype == "PCM_16" and is_most and 4 * frames * file.channels <= request.max_bytes:
                whole = flac.decode_whole(extent.read(0, extent.size), frames, file.channels)
                if whole is not None:
                    return Decoded(whole[start:stop], rate, frames / rate)
            if flac.is_misnumbered(extent, frames):
                return None
        start, count = request.bounds(rate, file.channels, frames)
        dtype: Any = "int16" if subtype == "PCM_16" else "float32"
        try:
            if start and subtype.startswith(_SEEKABLE_SUBTYPES):
                file.seek(start)
            else:
                for done in range(0, start, 2**16):
                    file.read(min(2**16, start - done), dtype)
            samples = file.read(count, dtype, always_2d=True)
        except soundfile.LibsndfileError as error:
            raise BadData(f"is cut off or damaged: {error.error_string}") from None
        return Decoded(samples, rate, frames / rate)
