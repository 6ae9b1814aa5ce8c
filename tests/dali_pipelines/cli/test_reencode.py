"""`pack video --short-side --gop`: what the new videos hold."""

import io
import random
import tarfile
from fractions import Fraction

import av
import numpy as np
import pytest

from dali_pipelines import DataError, VideoTextLoader
from python_ops.media.video import straight
from python_ops.video.pack import soundtrack
from tests.support.cli import command
from tests.support.sound import heard_at, write_film
from tests.support.video import (
    clips,
    loader_of,
    numbers,
    on_screen,
    paint,
    remux,
    rgb,
    row,
    write_manifest,
    write_video,
)

B_FRAMES = {"x264-params": "keyint=20:b-adapt=0:scenecut=0:bframes=3"}
RATE = 16000


def pack(folder, rows, *options):
    """The command's report, and each video of the shard."""
    manifest = write_manifest(folder / "m.jsonl", rows)
    made = command("pack", "video", manifest, folder / "out", *options, "--json")
    with tarfile.open(folder / "out" / "shard-000000.tar") as shard:
        return made, [shard.extractfile(m).read() for m in shard if m.name.endswith(".mp4")]


def packed_loader(made, **options):
    options = {"train": False, "device": "cpu", "worker_type": "thread", **options}
    options |= {} if "return_dict" in options else {"labels": ["a"]}
    return VideoTextLoader(made["manifest"], tar_filepaths=made["tar_filepaths"], **options)


def untidy_videos(folder):
    """Each file with its first painted number, its frames' times, and the end of the last."""
    steady = [n / 25 for n in range(91)]
    for name, rate, ticks in [
        ("ntsc.mp4", Fraction(24000, 1001), range(90)),
        ("dropped.mkv", 25, [n for n in range(100) if n % 7 != 3]),
        ("two-rates.mp4", 50, [*range(0, 135, 3), *range(135, 180)]),
        ("late.ts", 25, range(200, 290)),
        ("b-frames.avi", 25, range(90)),
        ("one.mp4", 2, range(1)),
    ]:
        options = {"bf": "0"} if name == "two-rates.mp4" else B_FRAMES
        path = write_video(folder / name, ticks=ticks, rate=rate, options=options)
        yield (
            path,
            0,
            [float((tick - ticks[0]) / Fraction(rate)) for tick in [*ticks, ticks[-1] + 1]],
        )
    plain = write_video(folder / "plain.mp4", 90, options=B_FRAMES)
    yield remux(folder / "edited.mp4", [plain], lambda pts, n: (pts - 30, n - 32)), 30, steady[:61]
    yield remux(folder / "counted.mp4", [plain], lambda _, n: (n, n)), 0, steady
    hevc = {"x265-params": "log-level=none:pools=none:keyint=20:b-adapt=0:open-gop=0"}
    source = write_video(folder / "hevc.mp4", 90, codec="libx265", options=hevc)
    partly = remux(folder / "partly.mp4", [source], lambda pts, n: (pts if n < 40 else n, n - 2))
    yield partly, 0, steady
    parts = [
        write_video(folder / "part.ts", 45, first=45 * n, size=size, options=B_FRAMES).read_bytes()
        for n, size in enumerate([(64, 64), (96, 144)])
    ]
    (folder / "joined.ts").write_bytes(b"".join(parts))
    yield folder / "joined.ts", 0, steady


@pytest.fixture(scope="module")
def untidy(tmp_path_factory):
    return list(untidy_videos(tmp_path_factory.mktemp("untidy")))


@pytest.mark.parametrize("in_windows", [False, True])
def test_rows_keep_their_frames(tmp_path, monkeypatch, untidy, in_windows):
    if in_windows:  # as a long file is read
        monkeypatch.setattr(straight, "WINDOW_BYTES", 1000)
        monkeypatch.setattr(straight, "_FIRST_WINDOW_SECONDS", 0.7)
    rng, rows, expected = random.Random(0), [], []
    for path, first, (*times, end) in untidy:
        spans = [(round(rng.uniform(0, end - 0.4), 2), rng.choice([0.01, 0.4])) for _ in range(6)]
        for offset, duration in [*spans, (0, end), (end - 0.002, 0.001)]:
            rows.append(row(path, duration, offset))
            expected.append([first + n for n in on_screen(times, offset, duration)])
    made, videos = pack(tmp_path, rows, "--short-side", 32, "--gop", 12)
    assert [numbers(clip) for clip in clips(packed_loader(made, batch_size=8))] == expected

    for content, (path, _, times) in zip(videos, untidy, strict=True):
        with av.open(io.BytesIO(content)) as container:
            assert [stream.name for stream in container.streams] == ["h264"]
            packets = [packet for packet in container.demux() if packet.size]
        last = max(packets, key=lambda packet: packet.pts)
        stamps = [*sorted(packet.pts for packet in packets), last.pts + last.duration]
        assert [float(n * last.time_base) for n in stamps] == pytest.approx(times, abs=1e-9), path


def test_gops_are_short_and_closed_and_most_frames_can_be_skipped(tmp_path):
    _, (content,) = pack(tmp_path, [row(write_video(tmp_path / "a.mp4", 50), 2)], "--gop", 10)
    with av.open(io.BytesIO(content)) as container:
        decoder = container.streams.video[0].codec_context
        decoder.thread_count = 1
        packets = [packet for packet in container.demux() if packet.size]
        assert [n for n, packet in enumerate(packets) if packet.is_keyframe] == [0, 10, 20, 30, 40]
        alone = [rgb(f) for packet in [*packets[20:30], None] for f in decoder.decode(packet)]
        assert numbers(alone) == list(range(20, 30)) and alone[0].shape == (64, 64, 3)
        decoder.flush_buffers()
        decoder.skip_frame = "NONREF"
        assert sum(len(decoder.decode(packet)) for packet in [*packets, None]) < 20


COLOURS = {
    "plain.mkv": {},
    "bt709.mkv": {"colorspace": "ITU709"},
    "bt709 full.mkv": {"colorspace": "ITU709", "color_range": 2},
    "bt709 in the container.mkv": {"colorspace": "ITU709", "codec": "ffv1"},
    "full vp9.mkv": {"color_range": 2, "codec": "libvpx-vp9"},
    "10-bit.mkv": {"pix_fmt": "yuv420p10le", "colorspace": "ITU709"},
    "10-bit full.mkv": {"pix_fmt": "yuv444p10le", "color_range": 2},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj422p"},
    "rgb.mkv": {"codec": "libx264rgb", "pix_fmt": "rgb24"},
    "gray.mkv": {"codec": "ffv1", "pix_fmt": "gray"},
}


def test_colours_are_kept(tmp_path):
    colours = [(215,) * 3 if name == "gray.mkv" else (200, 40, 60) for name in COLOURS]
    paths = [
        write_video(tmp_path / name, images=[np.full((48, 64, 3), colour, np.uint8)] * 5, **kind)
        for (name, kind), colour in zip(COLOURS.items(), colours, strict=True)
    ]
    images = [np.full((48, 64, 3), colours[0], np.uint8)] * 2
    parts = [  # The matrix and the range change midway.
        write_video(tmp_path / "part.ts", images=images, **kind).read_bytes()
        for kind in ({"colorspace": "ITU709"}, {"colorspace": "ITU601", "color_range": 2})
    ]
    (tmp_path / "both.ts").write_bytes(b"".join(parts))
    paths.append(tmp_path / "both.ts")
    made, videos = pack(tmp_path, [row(path, 0.16) for path in paths], "--short-side", 24)
    got = clips(packed_loader(made))
    for path, clip, colour, content in zip(paths, got, [*colours, colours[0]], videos, strict=True):
        assert clip.shape == (4, 24, 32, 3) and np.abs(clip - np.array(colour)).max() <= 4, path
        with av.open(io.BytesIO(content)) as container:
            codec = container.streams.video[0].codec_context
            assert codec.pix_fmt in ("yuv420p", "yuvj420p") and codec.colorspace in (1, 6)


def test_frames_are_upright_with_even_sides_and_are_never_enlarged(tmp_path):
    paths, upright = [], [paint(300 + n, (48, 80)) for n in range(3)]
    for degrees, mirror in (90, False), (180, False), (270, False), (0, True), (90, True):
        stored = [np.rot90(a[:, ::-1] if mirror else a, -degrees // 90).copy() for a in upright]
        path = tmp_path / f"{degrees}{mirror}.mp4"
        paths.append(write_video(path, images=stored, rotation=degrees, mirror=mirror))
    for size in (37, 51), (145, 81):
        paths.append(write_video(tmp_path / f"{size}.mkv", 3, first=300, size=size, codec="ffv1"))
    made, _ = pack(tmp_path, [row(path, 0.12) for path in paths], "--short-side", 40)
    got = clips(packed_loader(made))
    assert [clip.shape[1:3] for clip in got] == [(40, 66)] * 5 + [(36, 50), (72, 40)]
    assert [numbers(clip) for clip in got] == [[300, 301, 302]] * 7


def sweep(times):
    """A rising tone, which says by its phase what time it is."""
    return (0.5 * np.sin(2 * np.pi * (200 * times + 150 * times**2))).astype(np.float32)


def write_sounding(path, codec, first_tick=0, lead=0.0, rate=RATE, since=0.0):
    """3 s of video. Its sound is `sweep` of `since` plus the time from the first frame, and starts
    `lead` seconds before that frame."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", 25, B_FRAMES, width=32, height=32)
        options = {"aac_coder": "fast"} if codec == "aac" else {}
        audio = container.add_stream(codec, rate, options, layout="stereo", bit_rate=128_000)
        video.thread_count = 1
        packets = []
        for number in range(75):
            frame = av.VideoFrame.from_ndarray(paint(number, (32, 32)), "rgb24")
            frame.pts, frame.time_base = first_tick + number, Fraction(1, 25)
            packets += video.encode(frame)
        samples = sweep(since + np.arange(-round(lead * rate), 3 * rate) / rate)
        frame = av.AudioFrame.from_ndarray(np.stack([samples, samples]), "fltp", "stereo")
        frame.rate, frame.time_base = rate, Fraction(1, rate)
        frame.pts = round((first_tick / 25 - lead) * rate)
        packets += video.encode() + audio.encode(frame) + audio.encode()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def lag(audio, start):
    """How many seconds `audio` is off `sweep` from `start` on."""
    around = sweep(start + np.arange(-800, len(audio) + 800) / RATE)
    best = np.correlate(around, audio).argmax()
    assert np.abs(around[best : best + len(audio)] - audio).mean() < 0.1
    return (best - 800) / RATE


def test_sound_stays_in_step(tmp_path, monkeypatch):
    monkeypatch.setattr(soundtrack, "WINDOW_SECONDS", 1)
    kinds = {
        "plain.mp4": ("aac", {"codec": "aac", "rate": 44100}),
        "early.mp4": ("aac", {"codec": "aac", "first_tick": 13, "lead": 0.3}),
        "late.mp4": (None, {"codec": "aac", "lead": -0.2}),
        "opus.mkv": ("flac", {"codec": "libopus", "rate": 48000}),
        "late.ts": ("flac", {"codec": "mp2", "first_tick": 200, "lead": -0.15, "rate": 32000}),
        "pcm.mov": ("flac", {"codec": "pcm_s16le", "first_tick": 5, "lead": 0.1}),
    }
    paths = [write_sounding(tmp_path / name, **kind) for name, (_, kind) in kinds.items()]
    parts = [write_sounding(tmp_path / "part.ts", "aac", since=n).read_bytes() for n in (0, 3)]
    (joined := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    rows = [row(path, 0.2, offset) for path in paths for offset in (0.28, 0.92, 2.76)]
    rows += [row(joined, 0.2, 1), row(joined, 0.2, 4.8)]
    made, videos = pack(tmp_path, rows, "--gop", 16)
    with packed_loader(made, audio=True, return_dict=True, batch_size=len(rows)) as loader:
        (batch,) = loader
    assert batch["audio_lens"].tolist() == [3200] * len(rows)
    for fields, audio in zip(rows, batch["audio"].numpy(), strict=True):
        assert abs(lag(audio, fields["offset"])) <= 0.001, fields

    for content, path, (codec, _) in zip(videos, paths, kinds.values(), strict=False):
        with av.open(io.BytesIO(content)) as new, av.open(str(path)) as old:
            assert codec in (None, new.streams.audio[0].codec_context.name), path
            if codec == "aac":  # copied, and not encoded a second time
                assert list(map(bytes, new.demux(audio=0))) == list(map(bytes, old.demux(audio=0)))


def test_a_gap_in_the_sound_stays_a_gap(tmp_path):
    path = write_film(tmp_path / "a.mkv", frames=(0, 2), keep=lambda _, time: not 0.3 < time < 1.4)
    made, _ = pack(tmp_path, [row(path, 0.2, 1.6), row(path, 0.6, 0.6)], "--gop", 16)
    loader = packed_loader(made, audio=True, return_dict=True)
    assert heard_at(loader.sample(0)["audio"], 1.6) == pytest.approx(1.6, abs=0.001)
    with pytest.raises(DataError, match="has no sound from 0.600 s"):
        loader.sample(1)


def test_a_real_video_keeps_its_pixels_and_its_sound(real_data, tmp_path):
    rows = [row(real_data / "grid" / "swwp2s.mpg", 0.5, offset) for offset in (0.6, 1.9)]
    made, _ = pack(tmp_path, rows, "--gop", 16)
    options = {"audio": True, "return_dict": True, "worker_type": "thread"}
    with packed_loader(made, **options) as packed, loader_of(tmp_path, rows, **options) as loose:
        for new, old in zip(packed, loose, strict=True):
            assert (new["video"].float() - old["video"]).abs().mean() < 2.5
            assert (new["audio"] - old["audio"]).abs().max() < 1e-3 < old["audio"].abs().max()
