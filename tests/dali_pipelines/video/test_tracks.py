"""Which stretch of which track a row's sound is, and how its channels are mixed."""

from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile

from dali_pipelines import DataError, VideoTextLoader
from python_ops.media.audio.mono import channel_weights
from tests.support.cli import command
from tests.support.sound import heard_at, noise
from tests.support.video import ONE_THREAD, QUIET, numbers, paint, row

RATE = 16000
DEFAULT = av.stream.Disposition.default


def write(path, tracks, ticks=range(25), muxer=None):
    """Frames at `ticks` / 25 s. A track is a codec, a layout, (channels, time) samples, and whether
    it is marked as default."""
    with av.open(str(path), "w", container_options=muxer or {}) as out:
        video = out.add_stream("libx264", 25, QUIET["libx264"] | {"bf": "0"}, width=32, height=32)
        video.thread_count, packets = 1, []
        streams = [
            out.add_stream(codec, RATE * (1 + (codec == "ac3")), layout=layout)
            for codec, layout, *_ in tracks
        ]
        for stream, (*_, is_default) in zip(streams, tracks, strict=True):
            stream.disposition = DEFAULT.value * is_default
        for number, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(paint(number, (32, 32)), "rgb24")
            frame = frame.reformat(format="yuv420p", **ONE_THREAD)
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            packets += video.encode(frame)
        packets += video.encode()
        for stream, (_, layout, samples, _) in zip(streams, tracks, strict=True):
            for first in range(0, samples.shape[1], 1600):
                piece = samples[:, first : first + 1600].T.reshape(1, -1).astype(np.float32)
                frame = av.AudioFrame.from_ndarray(piece, "flt", layout)
                frame.rate, frame.time_base, frame.pts = (
                    stream.rate,
                    Fraction(1, stream.rate),
                    first,
                )
                packets += stream.encode(frame)
            packets += stream.encode()
        out.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def samples(rows, **options):
    options = {"audio": True, "return_dict": True, "train": False, "device": "cpu", **options}
    with VideoTextLoader(rows, num_workers=1, **options) as loader:
        return [loader.sample(index) for index in range(len(loader.dataset))]


def screen_recording(path, muxer=None):
    """Frames at 0, 0.04, 2 and 3 s, and 6 s of sound."""
    return write(path, [("aac", "mono", noise(RATE)[None, : 6 * RATE], 1)], [0, 1, 50, 75], muxer)


def assert_sound(sample, start, seconds):
    # Without an edit list, the encoder's priming stays in.
    assert len(sample["audio"]) / RATE == pytest.approx(seconds, abs=0.07)
    assert heard_at(sample["audio"][: RATE // 2], start) == pytest.approx(start, abs=0.001)


@pytest.mark.parametrize(
    ("name", "muxer"), [("a.mp4", {}), ("a.mkv", {}), ("a.mkv", {"live": "1"}), ("a.ts", {})]
)
def test_sound_is_the_rows_own_between_frames_and_after_the_last(tmp_path, name, muxer):
    path = screen_recording(tmp_path / name, muxer)
    rows = [row(path, 1, 0.5), row(path, 3, 1.5), row(path, 1, 4.5), row(path, None, 2.5)]
    got = samples(rows)
    assert [numbers(sample["video"]) for sample in got] == [[1], [1, 2, 3], [3], [2, 3]]
    for sample, each in zip(got, rows, strict=True):
        assert_sound(sample, each["offset"], each["duration"] or 3.5)
    with pytest.raises(DataError, match="the row ends at 7 s"):
        samples([row(path, 7)])


def test_pcm_in_avi_goes_on_after_the_last_frame(tmp_path):
    path = write(tmp_path / "a.avi", [("pcm_s16le", "mono", noise(RATE)[None, : 3 * RATE], 1)])
    whole, late = samples([row(path, None), row(path, 1, 2)])
    assert_sound(whole, 0, 3)
    assert_sound(late, 2, 1)


@pytest.mark.parametrize("cached", [False, True])
def test_sampled_frames_and_their_sound_cover_the_same_time(tmp_path, cached):
    path = screen_recording(tmp_path / "a.mp4")
    for options, duration, frames, start, seconds in [
        ({"num_frames": 3}, None, [1, 3, 3], 0.5, 5.5),
        ({"fps": 1}, 2.5, [1, 1, 2], 0.5, 2.5),
        ({"fps": 1}, None, [1, 1, 2, 3, 3, 3], 0.5, 5.5),
        ({"fps": 4, "num_frames": 2}, 1.5, [1, 1], 1, 0.5),
    ]:
        for sample in samples([row(path, duration, 0.5)] * 2, cache_decoded=cached, **options):
            assert numbers(sample["video"]) == frames
            assert_sound(sample, start, seconds)


def test_packing_keeps_the_sound_after_the_last_frame(tmp_path):
    path = screen_recording(tmp_path / "a.mkv")
    made = command("pack", "video", path, tmp_path / "out", "--gop", 8, "--json")
    assert_sound(samples(made["tar_filepaths"])[0], 0, 6)


def tones(*pitches, rate=RATE):
    return 0.1 * np.sin(2 * np.pi * np.array(pitches)[:, None] * np.arange(rate) / rate)


def levels(audio, pitches):
    """Of the half second in the middle."""
    spectrum = abs(np.fft.rfft(audio[RATE // 4 :][: RATE // 2]))
    return spectrum[np.array(pitches) // 2] / (0.1 * RATE / 4)


@pytest.mark.parametrize(
    ("defaults", "first", "chosen"),
    [
        ((1, 1, 1), "sound", 0),
        ((0, 0, 0), "sound", 0),
        ((0, 1, 1), "sound", 1),
        ((1, 0, 1), "unknown", 2),
        ((1, 0, 0), "garbage", 1),
    ],
)
def test_the_first_default_track_that_can_be_decoded(tmp_path, defaults, first, chosen):
    pitches, codecs = (200, 400, 600), ("pcm_s16le", "flac", "flac")
    tracks = [
        (codec, ("mono", "stereo", "3.0")[n], tones(*[pitches[n]] * (n + 1)), defaults[n])
        for n, codec in enumerate(codecs)
    ]
    path = write(tmp_path / "a.mkv", tracks)
    name = {"unknown": b"A_NEW/CODEC/1", "garbage": b"A_AC3" + bytes(8)}.get(
        first, b"A_PCM/INT/LIT"
    )
    path.write_bytes(path.read_bytes().replace(b"A_PCM/INT/LIT", name))
    (sample,) = samples([row(path, 1)])
    np.testing.assert_allclose(levels(sample["audio"], pitches), np.eye(3)[chosen], atol=0.01)


def ffmpegs_weights(layout):
    count = av.AudioLayout(layout).nb_channels
    frame = av.AudioFrame.from_ndarray(np.eye(count, dtype="f").reshape(1, -1), "flt", layout)
    frame.rate = RATE
    (weights,) = av.AudioResampler("flt", "mono", RATE).resample(frame)[0].to_ndarray()
    return weights / weights.sum()


@pytest.mark.parametrize("layout", ["2.1", "3.0", "quad", "4.0", "5.1", "6.1", "7.1", "7.1(wide)"])
def test_the_weights_are_ffmpegs(layout):
    wanted = ffmpegs_weights(layout)
    np.testing.assert_allclose(channel_weights(av.AudioLayout(layout)), wanted, atol=1e-6)


def test_a_track_of_centre_and_effects_gives_its_centre(tmp_path):
    path = write(tmp_path / "a.mov", [("pcm_s16le", "FC+LFE", tones(400, 50), 1)])
    (sample,) = samples([row(path, 1)])
    np.testing.assert_allclose(levels(sample["audio"], (400, 50)), [1, 0], atol=0.002)


def test_surround_is_mixed_down(tmp_path):
    pitches = 200, 300, 400, 50, 600, 700
    named = write(tmp_path / "a.mp4", [("flac", "5.1", tones(*pitches), 1)])
    counted = write(tmp_path / "a.mkv", [("pcm_s16le", "5.1", tones(*pitches), 1)])
    soundfile.write(file := tmp_path / "a.wav", tones(*pitches).T, RATE)
    for sample in samples([row(named, 1), row(counted, 1), row(named, 1, audio_filepath=file)]):
        np.testing.assert_allclose(
            levels(sample["audio"], pitches), ffmpegs_weights("5.1"), atol=0.002
        )
    # AC-3 brings its own levels: by default -4.5 dB for the centre and -6 dB for the surround.
    dolby = write(tmp_path / "b.mp4", [("ac3", "5.1(side)", tones(*pitches, rate=2 * RATE), 1)])
    got = levels(samples([row(dolby, 1)])[0]["audio"], pitches)
    np.testing.assert_allclose(got / got[0], [1, 1, 2 * 0.595, 0, 0.5, 0.5], atol=0.01)
