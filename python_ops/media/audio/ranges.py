"""Which bytes of a long recording hold some of its seconds, for the read-ahead."""

from collections.abc import Iterator
from contextlib import suppress

import av

from python_ops.media.audio.files import MAX_BUFFERED_BYTES, read_with_libsndfile
from python_ops.media.audio.timing import AudioRequest
from python_ops.media.audio.wav import wav_header
from python_ops.media.ffmpeg import open_media
from python_ops.storage.extents import RemoteExtent

_HEAD_BYTES = 4096
_MARGIN_BYTES = 64 * 1024
_PREROLL_SECONDS = 4.0  # A decoder needs some to settle.
_INSTANT = 0.01


def audio_ranges(offset: float, seconds: float, extent: RemoteExtent) -> Iterator[tuple[int, int]]:
    """WAV maps times to bytes. In other files this seeks to both ends, as the reader will."""
    head = extent.read(0, min(extent.size, _HEAD_BYTES))
    if wav := wav_header(extent, head):
        start, size = (int(s * wav.rate) * wav.block for s in (offset, seconds))
        yield wav.start + start - _HEAD_BYTES, wav.start + start + size + _HEAD_BYTES
        return
    if extent.size <= MAX_BUFFERED_BYTES:
        yield 0, extent.size
        return
    find = _by_libsndfile if head.startswith(b"fLaC") else _by_ffmpeg
    if len(ends := list(find(extent, offset, offset + seconds))) == 2:
        yield ends[0] - _MARGIN_BYTES, ends[1] + _MARGIN_BYTES


def _by_libsndfile(extent: RemoteExtent, *times: float) -> Iterator[int]:
    for time in times:
        request = AudioRequest(max(0.0, time - _INSTANT), _INSTANT, _MARGIN_BYTES**2)
        if read_with_libsndfile(extent, request):
            yield extent.last_offset


def _by_ffmpeg(extent: RemoteExtent, start: float, end: float) -> Iterator[int]:
    with suppress(av.FFmpegError), open_media(extent) as container:
        for time in max(0.0, start - _PREROLL_SECONDS), end + 1:
            container.seek(int(time * av.time_base))
            position = next(container.demux(audio=0)).pos
            yield extent.size if position is None else position
