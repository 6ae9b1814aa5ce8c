"""Handing stored bytes to FFmpeg."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer

from python_ops.errors import BadData
from python_ops.storage.extents import Content, Span

# Playlists and scripts name other files and hosts, which a data file must not make us open.
_FORMATS = ",".join(sorted(av.formats_available - {"concat", "dash", "hls", "imf", "sdp", "tty"}))


def open_media(content: Content, **options: str) -> InputContainer:
    if not (len(content) if isinstance(content, bytes) else content.size):
        raise BadData("is empty")
    if isinstance(content, Span):  # FFmpeg reads it itself, without calling back into Python.
        end = content.start + content.size
        file: object = f"subfile,,start,{content.start},end,{end},,:{content.path}"
    else:
        file = io.BytesIO(content) if isinstance(content, bytes) else content.file()
    limits = {"protocol_whitelist": "file,subfile", "format_whitelist": _FORMATS}
    return av.open(file, "r", container_options=limits | options, metadata_errors="replace")


@contextmanager
def ffmpeg_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise BadData(f"{failure}: {error.strerror}") from None
