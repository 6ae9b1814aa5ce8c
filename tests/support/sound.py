"""Videos whose sound is one known noise, so that any stretch of it tells its own time."""

import functools
from fractions import Fraction

import av
import numpy as np
import soxr
from scipy import signal

from tests.support.video import ONE_THREAD, QUIET, paint

FPS = 25


@functools.cache
def noise(rate):
    """30 s, the same at every rate. It lies below 3 kHz, which every codec keeps."""
    base = np.random.default_rng(0).normal(0, 0.1, 30 * 6000).astype(np.float32)
    return soxr.resample(base, 6000, rate)


def heard_at(audio, near, rate=16000):
    """The time in the noise, within 0.25 s of `near`, at which this audio begins."""
    first = max(0, round((near - 0.25) * rate))
    searched = noise(rate)[first : first + len(audio) + rate // 2]
    best = signal.correlate(searched, audio, "valid").argmax()
    # A click, or a slip of a few samples halfway, would lower it.
    assert np.corrcoef(audio, searched[best : best + len(audio)])[0, 1] > 0.9
    return (first + best) / rate


@functools.cache
def _picture(number):
    frame = av.VideoFrame.from_ndarray(paint(number, (32, 32)), format="rgb24")
    return frame.reformat(format="yuv420p", **ONE_THREAD).to_ndarray()


def write_film(
    path, sound="aac", rate=16000, *, video="libx264", frames=(0, 6), heard=None, clock=0,
    muxer=None, keep=lambda packet, seconds: True, bit_rate=64000,
):  # fmt: skip
    """The frames and the noise of the seconds `frames` and `heard`: frame n goes with n / FPS.

    Their timestamps are those times plus `clock`. `keep` may drop or change each audio packet.
    """
    begin, end = (round(seconds * rate) for seconds in heard or frames)
    with av.open(str(path), "w", container_options=muxer or {}) as out:
        options = {"g": "25", "bf": "2" if video != "flv" else "0", "sc_threshold": "0"}
        options = options if video == "libx264" else options | {"sc_threshold": "1000000000"}
        pictures = out.add_stream(video, FPS, {**QUIET.get(video, {}), **options})
        pictures.width, pictures.height, pictures.thread_count = 32, 32, 1
        options = {"aac": {"aac_coder": "fast"}, "vorbis": {"strict": "experimental"}}.get(sound)
        layout = "stereo" if sound in ("vorbis", "mp2", "pcm_s16le") else "mono"
        track = out.add_stream(sound, rate, options, layout=layout)
        track.bit_rate = bit_rate
        packets = []
        for number in range(*(round(seconds * FPS) for seconds in frames)):
            frame = av.VideoFrame.from_ndarray(_picture(number), format="yuv420p")
            frame.pts, frame.time_base = number + round(clock * FPS), Fraction(1, FPS)
            packets += pictures.encode(frame)
        packets += pictures.encode()
        gains = np.array([[1.5], [0.5]] if layout == "stereo" else [[1]], np.float32)
        coded = []
        for first in range(begin, end, 2048):
            samples = gains * noise(rate)[first : min(end, first + 2048)]
            frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
            frame.rate, frame.time_base = rate, Fraction(1, rate)
            frame.pts = first + round(clock * rate)
            coded += track.encode(frame)
        packets += [p for p in coded + track.encode() if keep(p, p.pts / rate - clock)]
        out.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def copy_from(source, path, seconds):
    """As `ffmpeg -ss seconds -i source -c copy`: from the keyframe before, with an edit list."""
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        streams = [new.add_stream_from_template(stream) for stream in old.streams]
        for packet in old.demux():
            if packet.size and packet.pts * packet.time_base >= int(seconds):
                shift = round(seconds / packet.time_base)
                packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
                packet.stream = streams[packet.stream_index]
                new.mux(packet)
    return path


def joined(path, parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path
