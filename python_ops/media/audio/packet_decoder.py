"""FFmpeg's audio packets to frames, and those to arrays: for audio files and videos' tracks alike.

Nothing here starts a thread, because a fork cannot survive FFmpeg's. That rules out PyAV's
resampler, so NumPy converts the samples.
"""

from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.audio.plane import AudioPlane

_MAX_UNCONVERTED_SAMPLES = 2**16
_SAMPLE_TYPES = {
    name: np.dtype(code)
    for name, code in zip(("u8", "s16", "s32", "s64", "flt", "dbl"), "Bhiqfd", strict=True)
}


def demux(container: Any, *streams: Any, keep_empty: bool = False) -> Iterator[av.Packet]:
    """Packets from the container's current position. PyAV ends each stream with an empty one."""
    try:
        yield from (packet for packet in container.demux(*streams) if keep_empty or packet.size)
    except IndexError:  # PyAV raises it after our last packet, if a new stream appeared midway.
        return


class PacketDecoder:
    """Decodes one audio stream, and can go on after a packet that fails.

    The caller judges a failure. In a file it shifts all later samples, which are placed by
    counting. In a video's track, whose samples are placed by timestamps, it only leaves a gap.
    """

    def __init__(self, stream: Any, check_crc: bool = True) -> None:
        self._context = stream.codec_context
        self._context.thread_count = 1
        self.codec: str = self._context.codec.canonical_name
        self.is_lossless: bool = self._context.codec.lossless
        if self.codec == "flac" and check_crc:
            self._context.options = {"err_detect": "crccheck+explode"}

    @property
    def may_be_he_aac(self) -> bool:
        """HE-AAC settles slowly after a seek: the header of its upper band comes only rarely."""
        return self.codec.startswith("aac") and self._context.profile != "LC"

    def decode(self, packet: av.Packet | None) -> tuple[list[av.AudioFrame], av.FFmpegError | None]:
        """The packet's frames, or none and the error. None or an empty packet drains the decoder.

        Running out of memory says nothing about the packet, so that error is raised.
        """
        try:
            return self._context.decode(packet), None
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            return [], error

    def reset(self) -> None:
        """Forget earlier packets, before decoding ones that do not follow them."""
        self._context.flush_buffers()

    def follow_ogg_chain(self, packet: av.Packet) -> None:
        """Switch to the Vorbis headers of a chained Ogg's next link, if this packet carries them.

        FFmpeg 8.1 keeps the old codebooks, and gives noise. Pass skipped packets here too.
        """
        if self.codec == "vorbis" and packet.has_sidedata("new_extradata"):
            headers = bytes(packet.get_sidedata("new_extradata"))
            if _vorbis_setup(headers) != _vorbis_setup(self._context.extradata or b""):
                self._context = av.CodecContext.create("vorbis", "r")
                self._context.extradata, self._context.thread_count = headers, 1


def _vorbis_setup(headers: bytes) -> tuple[bytes, bytes, bytes]:
    """Channels and rate, block sizes, and codebooks: all that decoding depends on."""
    identity = headers.partition(b"\x01vorbis")[2]
    return identity[4:9], identity[21:22], headers.rpartition(b"\x05vorbis")[2]


def to_array(frame: av.AudioFrame) -> np.ndarray:
    """(channels, time) float32, with full scale at 1."""
    name, count, channels = frame.format.name, frame.samples, frame.layout.nb_channels
    dtype = _SAMPLE_TYPES[name.removesuffix("p")]
    plane: Any = AudioPlane  # Its stubs do not say that it is a buffer.
    if channels == 1 or not name.endswith("p"):
        samples = np.frombuffer(plane(frame, 0), dtype, count * channels)
        samples = samples.reshape(count, channels).T
    else:
        samples = np.empty((channels, count), dtype)
        for channel in range(channels):
            samples[channel] = np.frombuffer(plane(frame, channel), dtype, count)
    if dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    scaled = samples.astype(np.float32) / np.float32(2 ** (8 * dtype.itemsize - 1))
    return scaled - 1 if dtype.kind == "u" else scaled


class FrameBuffer:
    """Collects frames and converts many at once. One by one would cost more than decoding them."""

    def __init__(self) -> None:
        self._fifo, self._arrays = av.AudioFifo(), list[np.ndarray]()

    def add(self, frames: list[av.AudioFrame]) -> None:
        for frame in frames:
            frame.pts = None
            try:
                self._fifo.write(frame)
            except ValueError:  # The sample format has changed, as where 24 bits follow 16.
                self._convert()
                self._fifo = av.AudioFifo()
                self._fifo.write(frame)
        if self._fifo.samples > _MAX_UNCONVERTED_SAMPLES:
            self._convert()

    def take(self, channels: int) -> np.ndarray:
        """All that was added, as (channels, time) float32. It leaves the buffer empty."""
        self._convert()
        arrays, self._arrays = self._arrays or [np.empty((channels, 0), np.float32)], []
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=1)

    def _convert(self) -> None:
        if frame := self._fifo.read():
            self._arrays.append(to_array(frame))
