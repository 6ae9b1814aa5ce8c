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

# Playlists and scripts name other files and hosts, which a data file must not make us open.
_FORMATS = ",".join(sorted(av.formats_available - {"concat", "dash", "hls", "imf", "sdp", "tty"}))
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
    limits = {"protocol_whitelist": "file,subfile", "format_whitelist": _FORMATS}
    return av.open(file, "r", container_options=limits | options, **_ANY_METADATA)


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
