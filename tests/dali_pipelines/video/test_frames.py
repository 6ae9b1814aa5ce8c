"""Which frames a row gets, and their colours, over the files that break other loaders."""

import json
import random
from fractions import Fraction

import av
import numpy as np
import pytest

from dali_pipelines import DataError, VideoTextLoader, VideoTransform
from tests.support.video import (
    LABELS,
    assert_picks_are_straight,
    clips,
    loader_of,
    numbers,
    on_screen,
    paint,
    row,
    sampled,
    straight_decode,
    write_video,
)

X265 = "log-level=none:pools=none:"
KINDS = {
    "b-frames.mp4": {"options": {"bf": "3", "g": "30", "b_strategy": "0"}},
    "gop3.mp4": {"options": {"g": "3"}},
    "gop250.mp4": {"options": {"g": "250", "sc_threshold": "0"}},
    "open-gop.mp4": {"options": {"x264-params": "open-gop=1:keyint=20:b-adapt=0:scenecut=0"}},
    "intra-refresh.mp4": {"options": {"x264-params": "intra-refresh=1:keyint=20:scenecut=0"}},
    "fragmented.mp4": {"options": {"g": "20"}, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "h264.mkv": {"options": {"bf": "3", "g": "30", "b_strategy": "0"}},
    "h264.ts": {"options": {"bf": "2", "g": "20", "b_strategy": "0"}},
    "h264.avi": {"options": {"bf": "2", "g": "20", "b_strategy": "0"}},
    "h264.flv": {"options": {"bf": "2", "g": "20", "b_strategy": "0"}},
    "h264.mpg": {"options": {"bf": "2", "g": "20", "b_strategy": "0"}},
    "few-stamps.mpg": {"options": {"x264-params": "keyint=25:scenecut=0:bframes=3:b-adapt=0"}},
    "h264.h264": {"options": {"bf": "2", "g": "20", "b_strategy": "0"}},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": X265 + "keyint=22:scenecut=0"}},
    "vp8.webm": {"codec": "libvpx", "options": {"g": "20"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "20"}},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"g": "12"}},
    "mpeg4-b.avi": {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "ffv1.mkv": {"codec": "ffv1"},
    "mpeg1.mpg": {"codec": "mpeg1video", "options": {"g": "12"}},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": {"g": "12", "bf": "2"}},
    "mpeg2.ts": {"codec": "mpeg2video", "options": {"g": "12", "bf": "2"}},
    "ntsc.mp4": {"rate": Fraction(30000, 1001), "options": {"g": "30"}},
    "dropped.mp4": {"ticks": [n for n in range(350) if n % 7 != 3], "options": {"g": "30"}},
    "two-rates.mp4": {"ticks": [*range(150), *range(150, 450, 2)], "rate": 50},
    "late.mp4": {"ticks": range(200, 500), "options": {"g": "30"}},
    "late.ts": {"ticks": range(200, 500), "options": {"g": "30"}},
}


@pytest.mark.parametrize("name", KINDS)
def test_segments_are_the_frames_on_screen(tmp_path, name):
    kind = KINDS[name]
    path = write_video(tmp_path / name, 300, **kind)
    ticks = kind.get("ticks", range(300))
    times = [float((tick - ticks[0]) / Fraction(kind.get("rate", 25))) for tick in ticks]
    rng = random.Random(name)
    spans = [
        (round(rng.uniform(0, times[-1] - 1), 2), rng.choice([0.01, 0.4, 1])) for _ in range(40)
    ]
    spans += [(0, times[-1] + 0.03), (times[-1], 0.01), (times[100], 0.2)]
    got = clips(loader_of(tmp_path, [row(path, d, o) for o, d in spans], batch_size=4))
    assert [numbers(clip) for clip in got] == [on_screen(times, *span) for span in spans]
    whole, spans = got[-3], [(0, times[-1]), *((o / 2, times[-1] / 2) for o, _ in spans[:3])]
    some = clips(loader_of(tmp_path, [row(path, d, o) for o, d in spans], num_frames=7))
    assert [numbers(clip) for clip in some] == [sampled(times, *span, 7) for span in spans]
    got += some
    for clip in got:
        np.testing.assert_array_equal(clip, whole[numbers(clip)])
    assert_picks_are_straight(tmp_path, path, whole)


@pytest.mark.parametrize(
    ("offset", "duration", "include_end", "first", "last"),
    [
        (0, 1, False, 0, 24),
        (1.02, 1, False, 25, 50),
        (1.16, 0.4, False, 29, 38),
        (1.16, 0.4, True, 29, 39),
        (1.02, 1, True, 25, 50),
        (0.5, 0.01, False, 12, 12),
        (0.48, 0, False, 12, 12),
        (2, 1.5, False, 50, 74),
        (2, 1, True, 50, 74),
    ],
)
def test_frame_rule(tmp_path, offset, duration, include_end, first, last):
    path = write_video(tmp_path / "a.mp4", 75)
    loader = loader_of(tmp_path, [row(path, duration, offset)], include_end_frame=include_end)
    assert numbers(clips(loader)[0]) == list(range(first, last + 1))


@pytest.mark.parametrize(("offset", "duration"), [(2, 1.6), (3, 0.1), (50, 1)])
def test_a_row_past_the_end_is_an_error(tmp_path, offset, duration):
    path = write_video(tmp_path / "a.mp4", 75)
    with pytest.raises(DataError, match="a.mp4.*line 1.*video ends at 3 s"):
        clips(loader_of(tmp_path, [row(path, duration, offset)]))


def test_time_zero_is_the_first_frame_after_an_edit_list(tmp_path):
    source = write_video(tmp_path / "a.mp4", 150, options={"g": "50", "sc_threshold": "0"})
    with av.open(str(source)) as old, av.open(str(tmp_path / "cut.mp4"), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in old.demux(video=0):
            if packet.size:
                shift = round(30 / 25 / packet.time_base)
                packet.pts, packet.dts, packet.stream = (
                    packet.pts - shift,
                    packet.dts - shift,
                    stream,
                )
                new.mux(packet)
    got = clips(loader_of(tmp_path, [row("cut.mp4", 0.2), row("cut.mp4", 0.2, 3)]))
    assert [numbers(clip) for clip in got] == [[30, 31, 32, 33, 34], [105, 106, 107, 108, 109]]


COLOURS = {
    "plain": {},
    "444": {"pix_fmt": "yuv444p"},
    "10-bit": {"pix_fmt": "yuv420p10le"},
    "odd": {"pix_fmt": "yuv444p", "size": (37, 51)},
    "odd 420": {"codec": "libvpx-vp9", "size": (37, 51)},
    "tiny": {"size": (2, 2)},
    "full range": {"color_range": 2},
    "full range vp9": {"color_range": 2, "codec": "libvpx-vp9"},
    "bt709": {"colorspace": "ITU709"},
    "bt709 in the container": {"colorspace": "ITU709", "codec": "ffv1"},
    "bt709 full": {"colorspace": "ITU709", "color_range": 2},
    "rgb": {"codec": "libx264rgb", "pix_fmt": "rgb24"},
    "gray": {"codec": "ffv1", "pix_fmt": "gray"},
}


@pytest.mark.parametrize("name", COLOURS)
def test_colours(tmp_path, name):
    kind = dict(COLOURS[name])
    size, colour = kind.pop("size", (48, 64)), (200,) * 3 if name == "gray" else (200, 40, 60)
    images = [np.full((*size, 3), colour, np.uint8)] * 5
    rows = [row(write_video(tmp_path / "a.mkv", images=images, **kind), 0.2)]
    (rgb,) = clips(loader_of(tmp_path, rows))
    assert rgb.shape == (5, *size, 3)
    assert np.abs(rgb - np.array(colour)).max() <= 4
    (gray,) = clips(loader_of(tmp_path, rows, transform=VideoTransform(grayscale=True)))
    assert np.abs(gray - np.dot(colour, [0.299, 0.587, 0.114])).max() <= 3


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotated_video_stands_upright(tmp_path, degrees, mirror):
    upright = [paint(300 + n, (48, 80)) for n in range(5)]
    stored = [
        np.rot90(image[:, ::-1] if mirror else image, -degrees // 90).copy() for image in upright
    ]
    path = write_video(tmp_path / "a.mp4", images=stored, rotation=degrees, mirror=mirror)
    for transform in None, VideoTransform(grayscale=True, crop=(44, 76)):
        (clip,) = clips(loader_of(tmp_path, [row(path, 0.2)], transform=transform))
        assert clip.shape[1] < clip.shape[2]
        assert numbers(clip) == [300, 301, 302, 303, 304]


def damaged(folder, kind):
    path = folder / ("bad.mkv" if kind == "half a Matroska file" else "bad.mp4")
    if kind.startswith("half") or kind == "overwritten":
        muxer = {"movflags": "faststart"} if kind == "half, index first" else {}
        noise = np.random.default_rng(0).integers(256, size=(50, 64, 64, 3), dtype=np.uint8)
        data = write_video(path, images=list(noise), muxer=muxer).read_bytes()
        half = len(data) // 2
        rest = bytes(4000) + data[half + 4000 :] if kind == "overwritten" else b""
        path.write_bytes(data[:half] + rest)
    elif kind == "audio only":
        with av.open(str(path), "w") as container:
            stream = container.add_stream("aac", 16000, layout="mono")
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 16000), "f4"), "fltp", "mono")
            frame.rate = 16000
            container.mux(stream.encode(frame) + stream.encode())
    elif kind == "a playlist":
        write_video(folder / "other.mp4")
        path.write_text("ffconcat version 1.0\nfile other.mp4\n")
    elif kind == "a folder":
        path.mkdir()
    elif kind != "missing":
        path.write_bytes(b"" if kind == "empty" else b"not a video\n" * 100)
    return path


@pytest.mark.parametrize("decoder", ["pyav", "dali_decoder"])
@pytest.mark.parametrize(
    "kind",
    [
        "half, index first", "half, index last", "half a Matroska file", "overwritten", "empty",
        "audio only", "missing", "text", "a playlist", "a folder",
    ],
)  # fmt: skip
def test_a_damaged_file_is_named_and_can_be_skipped(tmp_path, kind, decoder):
    good, bad = write_video(tmp_path / "good.mp4"), damaged(tmp_path, kind)
    rows = [row(good, 1), row(bad, 2), row(good, 1, 1)]
    with pytest.raises(DataError) as caught:
        clips(loader_of(tmp_path, rows, decoder=decoder))
    assert (caught.value.path, caught.value.location[-6:]) == (str(bad), "line 2")
    loader = loader_of(tmp_path, rows, decoder=decoder, batch_size=3, on_error="skip")
    assert [numbers(clip) for clip in clips(loader)] == [[*range(25)], [*range(25, 50)]]
    assert [error.args for error in loader.stats.skipped] == [caught.value.args]


@pytest.mark.parametrize(
    ("width", "kind"),
    [
        (96, {}),
        (96, {"colorspace": "ITU709", "color_range": 2}),
        (50, {"colorspace": "ITU709"}),
        (50, {"codec": "libvpx-vp9", "color_range": 2}),
    ],
)
def test_noise_has_the_very_pixels_that_pyav_gives(tmp_path, width, kind):
    images = np.random.default_rng(0).integers(256, size=(4, 18, width, 3), dtype=np.uint8)
    path = write_video(tmp_path / "a.mp4", images=images, **kind)
    (clip,) = clips(loader_of(tmp_path, [row(path, 0.16)], worker_type="thread"))
    np.testing.assert_array_equal(clip, straight_decode(path)[0])


def test_a_stream_that_turns_interlaced(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(4, 32, 64, 3), dtype=np.uint8)
    first = write_video(tmp_path / "a.ts", images=images)
    second = write_video(tmp_path / "b.ts", images=images, options={"flags": "ildct"})
    (path := tmp_path / "both.ts").write_bytes(first.read_bytes() + second.read_bytes())
    (clip,) = clips(loader_of(tmp_path, [row(path, 0.32)], worker_type="thread"))
    np.testing.assert_array_equal(clip, straight_decode(path)[0])


def test_a_sample_too_large_is_refused(tmp_path):
    rows = [row(write_video(tmp_path / "a.mp4"), 2)]
    assert len(clips(loader_of(tmp_path, rows, max_sample_bytes=50 * 64 * 64 * 3))) == 1
    with pytest.raises(DataError, match="max_sample_bytes"):
        clips(loader_of(tmp_path, rows, max_sample_bytes=50 * 64 * 64 * 3 - 1))


def test_grid_corpus_equals_a_straight_decode(real_data):
    manifest = real_data / "grid" / "manifest.jsonl"
    got = clips(VideoTextLoader(manifest, labels=LABELS, train=False, batch_size=3, device="cpu"))
    for clip, line in zip(got, manifest.read_text().splitlines(), strict=True):
        frames, _ = straight_decode(manifest.parent / json.loads(line)["video_filepath"])
        np.testing.assert_array_equal(clip, frames)


def test_real_files_equal_a_straight_decode(real_data, tmp_path):
    for path in [*(real_data / "video").iterdir(), real_data / "grid" / "swwp2s.mpg"]:
        frames, times = straight_decode(path)
        end = times[-1]
        spans = [(0, end + 0.01), (end * 0.8, end * 0.15), (end * 0.3, end * 0.2)]
        got = clips(loader_of(tmp_path, [row(path, d, o) for o, d in spans]))
        for clip, span in zip(got, spans, strict=True):
            assert np.array_equal(clip, frames[on_screen(times, *span)]), (path.name, span)
        (clip,) = clips(loader_of(tmp_path, [row(path, end)], num_frames=5))
        assert np.array_equal(clip, frames[sampled(times, 0, end, 5)]), path.name


def test_tags_that_are_not_utf_8_do_no_harm(tmp_path):
    content = write_video(tmp_path / "a.mp4").read_bytes()
    assert b"VideoHandler" in content
    (tmp_path / "a.mp4").write_bytes(content.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    (clip,) = clips(loader_of(tmp_path, [row("a.mp4", 0.1)]))
    assert numbers(clip) == [0, 1, 2]
