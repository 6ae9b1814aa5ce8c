"""Handing stored bytes to FFmpeg."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
from av.container import InputContainer

from python_ops.errors import BadData
from python_ops.storage.extents import Extent, LocalExtent

PYAV_MAJOR = int(av.__version__.partition(".")[0])
ONE_THREAD: dict[str, Any] = {"threads": 1} if PYAV_MAJOR >= 17 else {}
"""For PyAV's `reformat`, which from version 17 on would start a thread for each core."""

# Playlists and scripts name other files and hosts, which a data file must not make us open.
_PLAYLISTS = {"concat", "dash", "hls", "imf", "sdp", "tty"}
ALLOWED_FORMATS = ",".join(sorted(av.formats_available - _PLAYLISTS))
# Tags that are not UTF-8 must not fail a file. From PyAV 19 on they never do, and it has no option.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if PYAV_MAJOR < 19 else {}
_UNSUPPORTED = (av.error.PatchWelcomeError, av.error.DecoderNotFoundError, NotImplementedError)


def open_media(extent: Extent, **options: str) -> InputContainer:
    if not extent.size:
        raise BadData("is empty")
    if isinstance(extent, LocalExtent):  # FFmpeg reads it, without calling back into Python.
        end = extent.start + extent.size
        file: object = f"subfile,,start,{extent.start},end,{end},,:{extent.path}"
    else:
        file = extent.file()
    limits = {"protocol_whitelist": "file,subfile", "format_whitelist": ALLOWED_FORMATS}
    return av.open(file, "r", container_options=limits | options, **_ANY_METADATA)


def copied_packet(data: Any) -> av.Packet:
    """Of any buffer. FFmpeg may read a little past a packet's end, so the copy is padded."""
    packet: av.Packet = av.Packet(memoryview(data).nbytes)
    packet.update(data)
    return packet


@contextmanager
def ffmpeg_errors(failure: str, what: str = "its format") -> Iterator[None]:
    """Turn FFmpeg's errors into `BadData`. `what` names the thing that may be unsupported."""
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        if isinstance(error, _UNSUPPORTED) or error.errno in (errno.ENOSYS, errno.ENOTSUP):
            raise BadData(f"uses a feature of {what} that is unsupported by FFmpeg") from None
        raise BadData(f"{failure}: {error.strerror}") from None
