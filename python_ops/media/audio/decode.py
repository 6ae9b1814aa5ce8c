"""A stretch of an audio file at its own rate, as a straight decode from the start gives it.

Plain WAV is read directly. libsndfile reads the other formats in which its seek is exact: PCM, and
FLAC whose frame numbers are right. FFmpeg decodes the rest.
"""

import os
import re
from contextlib import suppress
from typing import Any

import miniaudio
import numpy as np
import soundfile

from python_ops.errors import BadData
from python_ops.media.audio import flac
from python_ops.media.audio.compressed import CompressedReader, Identity
from python_ops.media.audio.stream import AudioFile
from python_ops.media.audio.stretch import Decoded, Stretch
from python_ops.media.audio.wav import outgrew_header, read_plain, wav_header
from python_ops.storage.extents import Extent, LocalExtent, MemoryExtent

# MPEG audio, Ogg, MP4, Matroska, ASF, AC-3, MPEG streams and FLV. libsndfile must not even open
# MPEG audio: its libmpg123 prints to stderr.
_FOR_FFMPEG = re.compile(
    rb"ID3|\xff[\xe0-\xff]|OggS|.{4}ftyp|\x1aE\xdf\xa3|0&\xb2u|\x0bw|G.{187}G|\0\0\x01\xba|FLV"
    rb"|RIF[FX].{4}WAVE.*?fmt .{4}(U\0|\0U)",
    re.DOTALL,
)
_PLAIN = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")
_RARE = ("G72", "NMS_", "DWVW", "DPCM")  # FFmpeg lacks these, or takes them for others.
_RARE_WAV_TAGS = (0x38, 0x40)  # NMS ADPCM and G.721
_MOST_READ_WHOLE = 4 * 2**20  # bytes of a member of a tar. Of a longer one, a cut wants a part.


class _Callbacks:
    """A file for soundfile, which would print an exception and take it for the file's end."""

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


def decode(
    extent: Extent, stretch: Stretch, compressed: CompressedReader, identity: Identity
) -> Decoded:
    """As much of the stretch as the file holds."""
    head, options, decoded = extent.read(0, min(extent.size, 4096)), {}, None
    if wav := wav_header(extent, head):
        if plain := read_plain(extent, wav, stretch):
            return plain
        if wav.tag in (1, *_RARE_WAV_TAGS):
            decoded = _libsndfile(extent, stretch)
        options = {"ignore_length": "1"} if outgrew_header(extent, wav) else {}
    elif not _FOR_FFMPEG.match(head):
        decoded = _libsndfile(extent, stretch)
    return decoded or compressed.read(AudioFile(extent, options), stretch, identity)


def _libsndfile(extent: Extent, stretch: Stretch) -> Decoded | None:
    if isinstance(extent, LocalExtent) and extent.size == os.fstat(extent.fileno()).st_size:
        return _read_sound_file(extent.path, extent, stretch)
    if extent.size <= _MOST_READ_WHOLE:
        extent = MemoryExtent(extent.read(0, extent.size))
    callbacks = _Callbacks(extent)
    try:
        return _read_sound_file(callbacks, extent, stretch)
    finally:
        if callbacks.failure:
            raise callbacks.failure


def _read_sound_file(source: Any, extent: Extent, stretch: Stretch) -> Decoded | None:
    try:
        file = soundfile.SoundFile(source)
    except soundfile.LibsndfileError:
        return None
    with file:
        rate, frames, subtype = file.samplerate, file.frames, file.subtype
        # A file from a pipe does not know its length.
        if not 0 < frames < 2**40 or not subtype.startswith(_PLAIN + _RARE):
            return None
        if file.format == "FLAC":
            start, stop = stretch.span(rate)
            is_most = min(stop, frames) - start > 0.75 * frames
            if subtype == "PCM_16" and is_most and 4 * frames * file.channels <= stretch.max_bytes:
                whole = _whole_flac(extent.read(0, extent.size), frames, file.channels)
                if whole is not None:
                    return Decoded(whole[start:stop], rate, frames / rate)
            if flac.is_misnumbered(extent, frames):
                return None
        start, count = stretch.bounds(rate, file.channels, frames)
        dtype: Any = "int16" if subtype == "PCM_16" else "float32"
        try:
            if start and subtype.startswith(_PLAIN):
                file.seek(start)
            else:
                for done in range(0, start, 2**16):
                    file.read(min(2**16, start - done), dtype)
            samples = file.read(count, dtype, always_2d=True)
        except soundfile.LibsndfileError as error:
            raise BadData(f"is cut off or damaged: {error.error_string}") from None
        return Decoded(samples, rate, frames / rate)


def _whole_flac(data: bytes, frames: int, channels: int) -> np.ndarray | None:
    """With dr_flac, which is faster than libsndfile; None if anything is amiss.

    It passes over a damaged block without a word, so only the whole file's length shows one.
    miniaudio's own wrappers decode without a limit, whatever the header says.
    """
    lib, ffi = miniaudio.lib, miniaudio.ffi
    # The buffer must fit the channels that dr_flac finds in the first header.
    if data[:4] != b"fLaC" or data[4] & 127 or (data[20] >> 1 & 7) + 1 != channels:
        return None
    samples = np.empty((frames + 1, channels), np.int16)
    if not (decoder := lib.ma_dr_flac_open_memory(data, len(data), ffi.NULL)):
        return None
    try:
        out = ffi.from_buffer("short[]", samples)
        found = lib.ma_dr_flac_read_pcm_frames_s16(decoder, len(samples), out)
    finally:
        lib.ma_dr_flac_close(decoder)
    return samples[:frames] if found == frames else None
