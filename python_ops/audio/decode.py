"""A stretch of an audio file at its own rate: plain WAV directly, else libsndfile, else FFmpeg."""

import io
import os
import struct
from typing import Any, NamedTuple

import miniaudio
import numpy as np
import soundfile

from python_ops.audio.mono import planar
from python_ops.audio.timing import sample_count
from python_ops.errors import BadData
from python_ops.storage.extents import Extent, LocalExtent
from python_ops.storage.media import ffmpeg_errors, open_media

_WAV_TYPES = {(1, 16): "<i2", (3, 32): "<f4"}
_PREROLL_SECONDS = 1.0  # after a seek, for a lossy decoder to settle


class Decoded(NamedTuple):
    samples: np.ndarray
    """(time, channels), int16 or float32."""
    rate: int
    file_seconds: float | None
    """None where finding it would take decoding the rest of the file."""


class Stretch(NamedTuple):
    offset: float
    seconds: float | None
    max_bytes: int

    def bounds(self, rate: int, channels: int, available: int) -> tuple[int, int]:
        """The first sample and the count, within the `available` samples of a file."""
        start = min(available, sample_count(self.offset, rate))
        count = available - start
        if self.seconds is not None:
            count = min(count, sample_count(self.seconds, rate))
        check_size(count * channels, self.max_bytes)
        return start, count


def check_size(samples: int, max_bytes: int) -> None:
    if 4 * samples > max_bytes:
        raise BadData(f"would decode to {4 * samples} bytes, but max_sample_bytes is {max_bytes}")


def decode(extent: Extent, stretch: Stretch) -> Decoded:
    """As much of the stretch as the file holds."""
    return _plain_wav(extent, stretch) or _libsndfile(extent, stretch) or _ffmpeg(extent, stretch)


def _plain_wav(extent: Extent, stretch: Stretch) -> Decoded | None:
    """libsndfile converts samples one by one, several times slower than reading them."""
    head = extent.read(0, min(extent.size, 4096))
    if head[:4] != b"RIFF" or head[8:12] != b"WAVE":
        return None
    place, dtype, channels, rate = 12, None, 0, 0
    while place + 8 <= len(head):
        name, size = struct.unpack_from("<4sI", head, place)
        place += 8
        if name == b"fmt " and place + 16 <= len(head):
            tag, channels, rate, _, block, bits = struct.unpack_from("<HHIIHH", head, place)
            dtype = _WAV_TYPES.get((tag, bits)) if block * 8 == channels * bits else None
        elif name == b"data" and dtype and channels and rate:
            # A file written to a pipe declares no data, or far too much.
            size = min(size or extent.size, extent.size - place)
            width = channels * np.dtype(dtype).itemsize
            start, count = stretch.bounds(rate, channels, size // width)
            samples = np.empty((count, channels), dtype)
            extent.read_into(place + start * width, samples.reshape(-1).view(np.uint8).data)
            return Decoded(samples, rate, size // width / rate)
        place += size + size % 2
    return None


def _libsndfile(extent: Extent, stretch: Stretch) -> Decoded | None:
    source: Any
    data = None
    if isinstance(extent, LocalExtent) and extent.size == os.fstat(extent.fileno()).st_size:
        source = extent.path
    else:  # Its callbacks would swallow a failed read.
        source = io.BytesIO(data := extent.read(0, extent.size))
    try:
        file = soundfile.SoundFile(source)
    except soundfile.LibsndfileError:
        return None
    with file:
        # An MP3 without a length tag, or a FLAC from a pipe, only has a guess at its length.
        if not 0 < file.frames < 2**40 or (file.format == "MP3" and not _has_length_tag(extent)):
            return None
        start, count = stretch.bounds(file.samplerate, file.channels, file.frames)
        seconds = file.frames / file.samplerate
        if (file.format, file.subtype) == ("FLAC", "PCM_16") and count > 0.75 * file.frames:
            whole = _whole_flac(data or extent.read(0, extent.size), file.frames, file.channels)
            if whole is not None:
                return Decoded(whole[start : start + count], file.samplerate, seconds)
        try:
            if start:
                file.seek(start)
            dtype: Any = "int16" if file.subtype == "PCM_16" else "float32"
            samples = file.read(count, dtype, always_2d=True)
        except soundfile.LibsndfileError as error:
            raise BadData(f"is cut off or damaged: {error.error_string}") from None
        return Decoded(samples, file.samplerate, seconds)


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
    if not (flac := lib.ma_dr_flac_open_memory(data, len(data), ffi.NULL)):
        return None
    try:
        out = ffi.from_buffer("short[]", samples)
        found = lib.ma_dr_flac_read_pcm_frames_s16(flac, len(samples), out)
    finally:
        lib.ma_dr_flac_close(flac)
    return samples[:frames] if found == frames else None


def _has_length_tag(extent: Extent) -> bool:
    head = extent.read(0, min(extent.size, 16384))
    return b"Xing" in head or b"Info" in head


def _ffmpeg(extent: Extent, stretch: Stretch) -> Decoded:
    with ffmpeg_errors("cannot be read as audio"), open_media(extent) as file:
        stream: Any = file.streams.best("audio")
        if stream is None or stream.codec_context is None or not stream.rate:
            raise BadData("has no audio stream")
        stream.codec_context.thread_count = 1
        rate, channels, origin = stream.rate, stream.channels, stream.start_time or 0
        first, count = sample_count(stretch.offset, rate), 2**62
        if stretch.seconds is not None:
            count = stretch.bounds(rate, channels, 2**62)[1]
        # Only where timestamps are exact to the sample.
        seeks = stretch.offset > 2 * _PREROLL_SECONDS and file.format.name.startswith("mov,")
        if seeks:
            file.seek(
                origin + int((stretch.offset - _PREROLL_SECONDS) / stream.time_base), stream=stream
            )
        pieces, place, ended = [], None, True
        for frame in file.decode(stream):
            if place is None:
                place = round((frame.pts - origin) * stream.time_base * rate) if seeks else 0
            if (frame.sample_rate, frame.layout.nb_channels) != (rate, channels):
                raise BadData("changes its rate or channels midway")
            if place >= first + count + rate:
                ended = False
                break
            if place + frame.samples > first and place < first + count:
                pieces.append(planar(frame)[:, max(0, first - place) :])
                check_size((place - first) * channels, stretch.max_bytes)
            place += frame.samples
    joined = np.concatenate(pieces, axis=1) if pieces else np.empty((channels, 0), np.float32)
    return Decoded(joined.T[:count], rate, (place or 0) / rate if ended else None)
