"""A round trip through a lossy codec, in memory, keeping the length and the timing."""

import io
import shlex
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import av
import msgspec
import numpy as np
import soundfile

from python_ops import arguments
from python_ops.media.audio.mono import fit, resample
from python_ops.media.audio.packet_decoder import FrameBuffer

DEFAULT_SETTINGS = {
    "opus_voip_8k_5.5": "-ar 8k -c:a libopus -b:a 5.5k -application voip",
    "opus_voip_8k_9.5": "-ar 8k -c:a libopus -b:a 9.5k -application voip",
    "opus_voip_16k_12": "-ar 16k -c:a libopus -b:a 12k -application voip",
    "opus_audio_16k_32": "-ar 16k -c:a libopus -b:a 32k -application audio",
    "opus_audio_24k_32": "-ar 24k -c:a libopus -b:a 32k -application audio",
    "opus_audio_24k_48": "-ar 24k -c:a libopus -b:a 48k -application audio",
    "vorbis_16k_32": "-ar 16k -c:a libvorbis -b:a 32k",
    "vorbis_24k_64": "-ar 24k -c:a libvorbis -b:a 64k",
    "mp3_16k_32": "-ar 16k -c:a libmp3lame -b:a 32k",
    "mp3_24k_64": "-ar 24k -c:a libmp3lame -b:a 64k",
    "g726_8k_16": "-ar 8k -c:a g726 -b:a 16k",
    "g726_8k_32": "-ar 8k -c:a g726 -b:a 32k",
    "mulaw_8k": "-ar 8k -c:a pcm_mulaw",
    "alaw_8k": "-ar 8k -c:a pcm_alaw",
    "g722_16k": "-ar 16k -c:a g722",
}
_FLAGS = ("-ar", "-ac", "-c:a", "-b:a", "-application", "-f")
_ALIASES = {
    "opus": "libopus", "mp3": "libmp3lame", "libvorbis": "vorbis", "ogg": "vorbis",
    "mulaw": "pcm_mulaw", "alaw": "pcm_alaw", "adpcm_g726": "g726", "adpcm_g722": "g722",
    "wav": "pcm_s16le", "adts": "aac",
}  # fmt: skip
_DECODERS = {"libmp3lame": "mp3float"}
_VORBIS_KBPS = (28, 35, 44, 54, 66, 78)
"""The bit rates of speech at 16 to 24 kHz, at quality levels from 0 to 1."""
_TAIL_SECONDS = 0.05  # of silence, to push the last samples through codecs that are not flushed


class Codec(msgspec.Struct, frozen=True):
    encoder: str
    rate: int
    channels: int = 1
    bit_rate: int | None = None
    application: str | None = None


def parse_codec(name: str, flags: Any, default_rate: int) -> Codec:
    """From ffmpeg's flags, as a list or a string. It is tried once, so a bad one fails now."""
    words = shlex.split(flags) if isinstance(flags, str) else flags
    words = [str(word) for word in words] if isinstance(words, Iterable) else []
    values, option = dict(zip(words[::2], words[1::2], strict=False)), f"codec_settings[{name!r}]"
    encoder: str = values.get("-c:a") or values.get("-f") or ""
    if len(words) % 2 or not set(values) <= set(_FLAGS) or not encoder:
        arguments.refuse(option, flags, f"pairs of flag and value from {_FLAGS}, with -c:a or -f")
    try:
        codec = Codec(
            _ALIASES.get(encoder, encoder),
            _quantity(values.get("-ar", str(default_rate))),
            int(values.get("-ac", 1)),
            _quantity(values["-b:a"]) if "-b:a" in values else None,
            values.get("-application"),
        )
        round_trip(codec, np.zeros(256, np.float32), default_rate)
    except (ValueError, KeyError, av.FFmpegError, soundfile.LibsndfileError) as error:
        arguments.refuse(option, flags, f"settings that PyAV can encode with ({error})")
    return codec


def _quantity(text: str) -> int:
    return round(float(text.rstrip("kK")) * (1000 if text[-1:] in "kK" else 1))


def round_trip(codec: Codec, audio: np.ndarray, rate: int) -> None:
    """In place."""
    padded = np.concatenate([audio, np.zeros(round(_TAIL_SECONDS * rate), np.float32)])
    clean = np.clip(resample(padded, rate, codec.rate), -1, 1)
    decoded, own_rate = (_vorbis if codec.encoder == "vorbis" else _ffmpeg)(codec, clean)
    fit(resample(decoded, own_rate, rate), audio)


def _vorbis(codec: Codec, audio: np.ndarray) -> tuple[np.ndarray, int]:
    """PyAV's wheel has no libvorbis. libsndfile's takes a quality level and no bit rate."""
    kbps = (codec.bit_rate or 44000) / 1000
    quality = float(np.interp(kbps, _VORBIS_KBPS, np.linspace(0, 1, len(_VORBIS_KBPS))))
    file = io.BytesIO()
    with soundfile.SoundFile(
        file, "w", codec.rate, 1, "VORBIS", format="OGG", compression_level=1 - quality
    ) as out:
        for start in range(0, len(audio), 32768):  # A long write overflows libvorbis's stack.
            out.write(audio[start : start + 32768])
    file.seek(0)
    return soundfile.read(file, dtype="float32")


def _ffmpeg(codec: Codec, audio: np.ndarray) -> tuple[np.ndarray, int]:
    encoder: Any = av.CodecContext.create(codec.encoder, "w")
    if encoder.type != "audio":
        raise ValueError("it is not an audio codec")
    layout = {1: "mono", 2: "stereo"}[codec.channels]
    encoder.sample_rate, encoder.layout, encoder.thread_count = codec.rate, layout, 1
    encoder.format, encoder.time_base = encoder.codec.audio_formats[0], Fraction(1, codec.rate)
    if codec.bit_rate:
        encoder.bit_rate = codec.bit_rate
    encoder.options = {"application": codec.application} if codec.application else {}
    frame = av.AudioFrame.from_ndarray(np.tile(audio, (codec.channels, 1)), "fltp", layout)
    frame.sample_rate, frame.pts, frame.time_base = codec.rate, 0, encoder.time_base
    packets = encoder.encode(frame) + encoder.encode(None)
    delay = Fraction(-(packets[0].pts or 0), codec.rate)  # the priming that the encoder added

    decoder: Any = av.CodecContext.create(_DECODERS.get(codec.encoder, encoder.codec.name), "r")
    decoder.sample_rate, decoder.layout, decoder.thread_count = codec.rate, layout, 1
    decoder.extradata = encoder.extradata
    decoder.options = {"flags2": "+skip_manual"}
    if codec.encoder.startswith("g726"):
        decoder.options["bits_per_coded_sample"] = str(round(encoder.bit_rate / codec.rate))
    frames = [frame for packet in [*packets, None] for frame in decoder.decode(packet)]
    buffer, rate = FrameBuffer(), frames[0].sample_rate
    buffer.add(frames)
    samples = buffer.take(codec.channels)[:, round(delay * rate) :]
    return samples[0] if len(samples) == 1 else samples.mean(0), rate
