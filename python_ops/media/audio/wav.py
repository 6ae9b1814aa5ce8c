"""WAV files: where their samples are, whatever the header says, and reading plain ones."""

import io
import re
import struct
from typing import NamedTuple

import numpy as np
import soundfile

from python_ops.media.audio.timing import AudioRequest, Decoded
from python_ops.storage.extents import Extent

_EXTENSIBLE = 0xFFFE
_MAX_CHUNKS = 1000
_HEAD_BYTES = 4096
# By format tag and bits. libsndfile converts samples one by one, several times slower than reading.
_DTYPES = {(1, 16): "<i2", (3, 32): "<f4"}
_SUBTYPES = {
    (1, 8): "PCM_U8", (1, 24): "PCM_24", (1, 32): "PCM_32", (3, 64): "DOUBLE",
    (6, 8): "ALAW", (7, 8): "ULAW",
}  # fmt: skip
_CHUNK_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")
_TRAILERS = (b"LIST", b"RIFF", b"ID3", b"id3 ", b"TAG", b"APETAGEX")


class Wav(NamedTuple):
    tag: int
    """The codec's number: 1 is PCM."""
    channels: int
    rate: int
    block: int
    """The bytes of one sample of all channels, in PCM."""
    bits: int
    start: int
    size: int
    """The bytes of samples from `start` on: what the header says, cut to the file's end."""


def wav_header(extent: Extent, head: bytes) -> Wav | None:
    """`head` is the start of the file. None if that is no WAV."""
    if head[:4] != b"RIFF" or head[8:12] != b"WAVE":
        return None
    offset, coding = 12, None
    for _ in range(_MAX_CHUNKS):
        chunk = head[offset : offset + 48]
        if len(chunk) < 48 and offset < extent.size:
            chunk = extent.read(offset, min(48, extent.size - offset))
        if len(chunk) < 8:
            break
        name, size = struct.unpack_from("<4sI", chunk)
        offset += 8
        if name == b"fmt " and len(chunk) >= 24:
            tag, channels, rate, _, block, bits = struct.unpack_from("<HHIIHH", chunk, 8)
            if tag == _EXTENSIBLE and size >= 40:
                tag = int.from_bytes(chunk[32:34], "little")
            coding = tag, channels, rate, block, bits
        elif name == b"data" and coding:
            # A file written to a pipe declares no data, or far too much.
            return Wav(*coding, offset, min(size or extent.size, extent.size - offset))
        offset += size + size % 2
    return None


def outgrew_header(extent: Extent, wav: Wav) -> bool:
    """Whether samples follow the declared ones, as when a recorder stops before it can update
    its header. Otherwise another chunk follows, or a tag, or nothing."""
    end = wav.start + wav.size
    if extent.size - end < 10:
        return False
    after = extent.read(end, 10)
    for pad in {0, wav.size % 2}:  # Not every writer pads a chunk to an even size.
        size = int.from_bytes(after[pad + 4 : pad + 8], "little")
        is_chunk = _CHUNK_NAME.match(after, pad) and end + pad + 8 + size <= extent.size
        if is_chunk or after.startswith(_TRAILERS, pad):
            return False
    return True


def read_plain(extent: Extent, wav: Wav, request: AudioRequest) -> Decoded | None:
    """None unless every sample has bytes of its own, as in PCM, mu-law and A-law."""
    tag, channels, rate, block, bits, data_start, size = wav
    dtype, subtype = _DTYPES.get((tag, bits)), _SUBTYPES.get((tag, bits))
    if not ((dtype or subtype) and channels and rate and block * 8 == channels * bits):
        return None
    rest = extent.size - data_start
    if size < rest and request.span(rate)[1] > size // block and outgrew_header(extent, wav):
        size = rest
    start, count = request.bounds(rate, channels, size // block)
    offset = data_start + start * block
    if dtype:
        samples = np.empty((count, channels), dtype)
        extent.read_into(offset, samples.reshape(-1).view(np.uint8).data)
    else:
        # Read as one channel, because libsndfile has limits of its own for channels and rate.
        raw = io.BytesIO(extent.read(offset, count * block))
        with soundfile.SoundFile(raw, "r", 8000, 1, subtype, "LITTLE", "RAW") as file:
            samples = file.read(count * channels, "float32").reshape(count, channels)
    return Decoded(samples, rate, size // block / rate)
