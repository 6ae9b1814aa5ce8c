"""Audio files in many codecs, what a straight decode makes of them, and cuts of them."""

import functools
import io
import json

import av
import numpy as np
import soundfile

from tests.support.duplex import loader_of, speechlike


@functools.cache
def voice(seconds, rate, seed=0):
    """Speech over faint noise, so that no two stretches are alike and no packet is empty."""
    speech = 4 * speechlike(seconds, rate, seed)
    return speech + np.random.default_rng(seed).normal(0, 0.002, len(speech)).astype(np.float32)


def encoded(audio, rate, codec, container, bit_rate=None, muxer=None, **options):
    """A file's bytes, from (time,) or (2, time) samples. A codec in capitals is libsndfile's."""
    file, audio = io.BytesIO(), np.atleast_2d(audio)
    if codec.isupper():
        with soundfile.SoundFile(
            file, "w", rate, len(audio), codec, format=container, **options
        ) as f:
            for start in range(0, audio.shape[1], 32768):
                f.write(audio.T[start : start + 32768])
        return file.getvalue()
    layout = ("mono", "stereo")[len(audio) - 1]
    with av.open(file, "w", container, container_options=muxer or {}) as out:
        stream = out.add_stream(codec, rate, options, layout=layout)
        if bit_rate:
            stream.bit_rate = bit_rate
        for start in range(0, audio.shape[1], 4000):
            part = np.ascontiguousarray(audio[:, start : start + 4000])
            frame = av.AudioFrame.from_ndarray(part, "fltp", layout)
            frame.rate, frame.pts = rate, start
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return file.getvalue()


def remuxed(data, container, repeats=1, keep=lambda seconds: True, muxer=None):
    """The same packets in another container: `repeats` times over, and only those to `keep`."""
    file, shift = io.BytesIO(), 0
    with av.open(file, "w", container, container_options=muxer or {}) as out:
        for repeat in range(repeats):
            with av.open(io.BytesIO(data)) as source:
                if not repeat:
                    stream = out.add_stream_from_template(source.streams.audio[0])
                packets = [packet for packet in source.demux() if packet.size]
                length = packets[-1].pts - packets[0].pts + packets[-2].duration
                for packet in packets:
                    if keep(packet.pts * packet.time_base):
                        packet.pts = packet.dts = packet.pts + shift
                        packet.stream = stream
                        out.mux(packet)
                shift += length
    return file.getvalue()


def straight(data):
    """Mono float samples and their rate, with no seek. Like the ffmpeg program, it passes over
    packets that it cannot decode."""
    parts = []
    with av.open(io.BytesIO(data)) as file:
        for packet in file.demux(audio=0):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                continue
            for frame in frames:
                samples, rate = frame.to_ndarray(), frame.rate
                if not frame.format.is_planar:
                    samples = samples.reshape(frame.samples, -1).T
                if samples.dtype.kind != "f":
                    samples = samples / 2 ** (frame.format.bits - 1) - (samples.dtype.kind == "u")
                parts.append(samples.mean(0))
            if not packet.size:
                break
    return np.concatenate(parts).astype(np.float32), rate


def cuts_manifest(path, rate, total, spans):
    """Beside the file, a manifest with a cut for each (first sample, count)."""
    recording = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": str(path)}]}
    recording |= {"sampling_rate": rate, "num_samples": total, "duration": total / rate}
    turns = [{"start": 0, "duration": 0.1, "speaker": who} for who in ("user", "agent")]
    common = {"type": "MonoCut", "channel": 0, "supervisions": turns, "recording": recording}
    cuts = [
        {"id": str(n), "start": first / rate, "duration": count / rate, **common}
        for n, (first, count) in enumerate(spans)
    ]
    (manifest := path.with_name(f"{path.name}.jsonl")).write_text("\n".join(map(json.dumps, cuts)))
    return manifest


def load_spans(path, rate, total, spans, **options):
    manifest = cuts_manifest(path, rate, total, spans)
    with loader_of(manifest, source_sample_rate=rate, num_workers=1, **options) as loader:
        return [batch["audio_data"]["source_audio"][0].numpy() for batch in loader]


def random_spans(total, rate, seed=0, count=6):
    """The whole file, its end, and some stretches at random, most of them in its last fifth."""
    rng = np.random.default_rng(seed)
    firsts = rng.integers([0, 0] + [total * 4 // 5] * (count - 2), total - rate // 10).tolist()
    spans = [(first, min(total - first, int(rng.integers(rate // 10, rate)))) for first in firsts]
    return [*spans, (total - rate // 2, rate // 2), (0, total)]


def assert_cuts_equal(path, data, whole, rate, atol=0.0, seed=0, more=()):
    path.write_bytes(data)
    spans = [*random_spans(len(whole), rate, seed), *more]
    for (first, count), got in zip(spans, load_spans(path, rate, len(whole), spans), strict=True):
        wanted = whole[first : first + count]
        np.testing.assert_allclose(got, wanted, rtol=0, atol=atol + 1e-7, err_msg=f"from {first}")
