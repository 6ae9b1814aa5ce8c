"""Segments against a straight decode from the start, over many codecs and over untidy streams."""

import random
from fractions import Fraction

import av
import numpy as np
import pytest
from av.bitstream import BitStreamFilterContext

from dali_pipelines import DataError, VideoTransform
from python_ops.media.video import demux, frame_index
from tests.support.cli import command
from tests.support.video import (
    assert_picks_are_straight,
    clips,
    loader_of,
    numbers,
    paint,
    remux,
    row,
    straight_frames,
    write_manifest,
    write_video,
)

X264 = "keyint=20:b-adapt=0:scenecut=0:"
X265 = "log-level=none:pools=none:keyint=20:b-adapt=0:scenecut=0:"
B_FRAMES = {
    "h264": {"options": {"x264-params": X264 + "bframes=2:b-pyramid=none"}},
    "h264 pyramid": {"options": {"x264-params": X264 + "bframes=5"}},
    "h264 open": {"options": {"x264-params": X264 + "bframes=3:open-gop=1:keyint=22"}},
    "hevc": {"codec": "libx265", "options": {"x265-params": X265 + "open-gop=0"}},
    "hevc open": {"codec": "libx265", "options": {"x265-params": X265 + "keyint=22"}},
    "mpeg4": {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "mpeg2": {"codec": "mpeg2video", "options": {"g": "12", "bf": "2"}},
}
PAIRS = {
    ("libx264", "yuv420p"): "mp4 mkv ts avi flv nut asf",
    ("libx265", "yuv420p"): "mov mkv ts",
    ("libvpx", "yuv420p"): "webm ivf ogg",
    ("libvpx-vp9", "yuv420p"): "mp4 webm",
    ("mpeg4", "yuv420p"): "mp4 avi ts",
    ("mpeg2video", "yuv420p"): "vob mxf m2v",
    ("mjpeg", "yuvj420p"): "mov",
    ("msmpeg4v2", "yuv420p"): "avi",
    ("wmv2", "yuv420p"): "wmv",
    ("flv", "yuv420p"): "flv",
    ("rv20", "yuv420p"): "rm",
    ("prores", "yuv422p10le"): "mov",
    ("ffv1", "yuv420p"): "mkv",
    ("huffyuv", "yuv422p"): "avi",
    ("png", "rgb24"): "mov",
    ("qtrle", "gray"): "mov",
    ("rawvideo", "rgb24"): "nut",  # Its tag is not text.
    ("rawvideo", "bgr24"): "avi",
    ("gif", "rgb8"): "gif",
    ("rpza", "rgb555le"): "mov",  # Every frame is marked as a keyframe.
    ("roqvideo", "yuvj444p"): "roq",  # None is.
}


def assert_segments_are_straight(folder, path, count, **options):
    """Seeded segments of a file of 25 fps, the whole of it, and a few of its frames."""
    frames, rng = np.stack(straight_frames(path)), random.Random(path.name)
    assert numbers(frames) == list(range(count))
    starts = [rng.randrange(count) for _ in range(14)]
    spans = [(0, count), *((n, min(count - n, rng.choice([1, 1, 2, 7, 30]))) for n in starts)]
    rows = [row(path, length / 25, start / 25) for start, length in spans]
    got = clips(loader_of(folder, rows, batch_size=5, **options))
    assert [numbers(clip) for clip in got] == [list(range(n, n + length)) for n, length in spans]
    for clip, (start, length) in zip(got, spans, strict=True):
        np.testing.assert_array_equal(clip, frames[start : start + length])
    rows = [row(path, (count - start) / 25, start / 25) for start in range(4)]
    for start, clip in enumerate(clips(loader_of(folder, rows, fps=25 / 29, **options))):
        assert numbers(clip) == list(range(start, count, 29))
        np.testing.assert_array_equal(clip, frames[start::29])
    assert_picks_are_straight(folder, path, frames)


@pytest.mark.parametrize(
    ("codec", "pix_fmt", "suffix"),
    [(*codec, suffix) for codec, suffixes in PAIRS.items() for suffix in suffixes.split()],
)
def test_codecs_and_containers(tmp_path, codec, pix_fmt, suffix):
    options = {"g": "12"} | ({"bf": "2"} if codec in ("mpeg4", "mpeg2video") else {})
    path = write_video(tmp_path / f"a.{suffix}", 90, codec=codec, pix_fmt=pix_fmt, options=options)
    assert_segments_are_straight(tmp_path, path, 90)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("kind", B_FRAMES)
def test_timestamps_in_decoding_order(tmp_path, kind, suffix):
    source = write_video(tmp_path / "a.mp4", 120, **B_FRAMES[kind])
    path = remux(tmp_path / f"b.{suffix}", [source], lambda _, number: (number, number))
    assert_segments_are_straight(tmp_path, path, 120, decoder="auto", rehearse=True)
    manifest = write_manifest(tmp_path / "m.jsonl", [row(path, 1)])
    assert command("check", manifest, "--json")["nvdec_would_refuse"]


def test_timestamps_that_are_in_decoding_order_only_in_part(tmp_path):
    source = write_video(tmp_path / "a.mp4", 120, **B_FRAMES["h264"])
    path = remux(tmp_path / "b.mp4", [source], lambda pts, n: (pts if n < 60 else n, n - 2))
    assert_segments_are_straight(tmp_path, path, 120)


def test_timestamps_guessed_as_if_b_frames_came_in_their_order(tmp_path):
    """Which is right for older codecs, and wrong where B-frames lean on one another."""
    source, latest = write_video(tmp_path / "a.mp4", 120, **B_FRAMES["h264 pyramid"]), [-1]

    def guess(pts, number):
        latest.append(max(pts, latest[-1]))
        return pts if pts == latest[-1] else number - 1, number - 2

    assert_segments_are_straight(tmp_path, remux(tmp_path / "b.mp4", [source], guess), 120)


def test_a_header_that_does_not_say_how_far_frames_are_reordered(tmp_path):
    """As hardware encoders write it: without the video usability information."""
    path = write_video(tmp_path / "a.mp4", 120, **B_FRAMES["h264 pyramid"])
    content = path.read_bytes()
    start = content.index(b"avcC") + 12
    stop = start + content[start - 1]
    bits = "".join(f"{byte:08b}" for byte in content[start:stop])
    before_flag = bits[: bits.index("00100" + "00100" + "110") + 13]  # 4 by 4 blocks, uncropped
    header = int((before_flag + "01").ljust(len(bits), "0"), 2).to_bytes(stop - start, "big")
    path.write_bytes(content[:start] + header + content[stop:])
    assert_segments_are_straight(tmp_path, path, 120)


def test_tidy_timestamps_cost_no_second_decode(tmp_path, monkeypatch):
    kinds = [B_FRAMES["h264 pyramid"], B_FRAMES["hevc"], {"options": {"bf": "0"}}]
    kinds.append({"codec": "mpeg2video"})
    paths = [write_video(tmp_path / f"{n}.mp4", 100, **kind) for n, kind in enumerate(kinds)]
    monkeypatch.delattr(frame_index, "_display_order")
    got = clips(loader_of(tmp_path, [row(path, 0.08, 3) for path in paths], worker_type="thread"))
    assert [numbers(clip) for clip in got] == [[75, 76]] * 4


@pytest.mark.parametrize(
    ("suffix", "kinds", "starts"),
    [
        ("ts", ["h264"] * 3, [0, 0, 0]),
        ("ts", ["h264 pyramid", None, "h264"], [0, 10, 5]),
        ("ts", ["h264"] * 3, [0, 70, 170]),
        ("ts", ["h264"] * 3, [50_000, 0, 900]),
        ("ts", ["hevc"] * 3, [0, 0, 0]),
        ("ts", ["mpeg2"] * 3, [0, 0, 0]),
        ("mpg", ["mpeg2"] * 3, [0, 0, 0]),
        ("mpg", ["mpeg2"] * 3, [0, 5000, 0]),
        ("m2ts", ["h264"] * 3, [0, 0, 0]),
        ("mkv", ["h264"] * 2, [0, 0]),
    ],
)
def test_files_joined_end_to_end(tmp_path, suffix, kinds, starts):
    path, first = tmp_path / f"joined.{suffix}", 0
    with path.open("wb") as file:
        for kind, start, count in zip(kinds, starts, [70, 100, 70], strict=False):
            options = B_FRAMES.get(kind, {"options": {"bf": "0", "g": "20"}})
            ticks = range(start, start + count)
            part = write_video(tmp_path / f"a.{suffix}", ticks=ticks, first=first, **options)
            file.write(part.read_bytes())
            first += count
    assert_segments_are_straight(tmp_path, path, first)


@pytest.mark.parametrize(("frame", "lost"), [(19, 2), (20, -4), (20, 2)])
def test_packets_lost_around_a_keyframe_are_not_taken_for_a_join(tmp_path, frame, lost):
    noise = np.random.default_rng(0).integers(256, size=(40, 64, 64, 3), dtype=np.uint8)
    path = write_video(tmp_path / "a.ts", images=noise, options={"x264-params": X264 + "bframes=0"})
    with av.open(str(path)) as container:
        start = [packet.pos for packet in container.demux(video=0)][frame] + lost * 188
    content = path.read_bytes()
    path.write_bytes(content[:start] + content[start + 2 * 188 :])
    with pytest.raises(DataError, match="damaged"):
        clips(loader_of(tmp_path, [row(path, 1)]))


def test_a_file_is_searched_for_joins_once_and_again_when_it_changes(tmp_path, monkeypatch):
    path, cache = write_video(tmp_path / "a.ts", 150, **B_FRAMES["h264"]), tmp_path / "cache"
    assert_segments_are_straight(tmp_path, path, 150, cache_dir=cache)
    with monkeypatch.context() as patch:
        patch.delattr(demux, "Packets")
        assert_segments_are_straight(tmp_path, path, 150, cache_dir=cache, worker_type="thread")
    parts = [write_video(path, 75, first=n, **B_FRAMES["h264"]).read_bytes() for n in (0, 75)]
    path.write_bytes(b"".join(parts))
    assert_segments_are_straight(tmp_path, path, 150, cache_dir=cache)


@pytest.mark.parametrize(
    ("name", "codec", "changes"),
    [
        ("a.avi", "rawvideo", False),
        ("a.avi", "rawvideo", True),
        ("a.avi", "msrle", True),
        ("a.mov", "smc", False),
        ("a.mov", "png", True),
    ],
)
def test_palettes(tmp_path, name, codec, changes):
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, 25, width=64, height=64, pix_fmt="pal8")
        for number in range(120):
            palette = np.repeat(np.arange(256, dtype=np.uint8)[:, None], 4, 1)
            palette[:, 0], palette[:, 2] = 255, 80 * (number // 35) * changes
            indices = paint(number, (64, 64))[..., 0].copy()
            frame = av.VideoFrame.from_ndarray((indices, palette), "pal8")
            frame.pts, frame.time_base = number, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    assert_segments_are_straight(tmp_path, tmp_path / name, 120)


@pytest.mark.parametrize("suffix", ["mp4", "flv"])
def test_a_new_codec_header(tmp_path, suffix):
    parts = [
        write_video(tmp_path / f"{n}.mp4", 60, first=60 * n, options={"x264-params": X264 + more})
        for n, more in enumerate(["cabac=1", "cabac=0"])
    ]
    path = remux(tmp_path / f"joined.{suffix}", parts)
    with av.open(str(path)) as container:
        if not any(packet.has_sidedata("new_extradata") for packet in container.demux(video=0)):
            pytest.skip("this FFmpeg does not write a second header")
    assert_segments_are_straight(tmp_path, path, 120)
    manifest = write_manifest(tmp_path / "m.jsonl", [row(path, 1, 3.5)])
    assert "header" in str(command("check", manifest, "--json")["nvdec_would_refuse"])


@pytest.mark.parametrize("gray", [False, True])
@pytest.mark.parametrize(
    ("suffix", "codec", "second"),
    [
        ("ts", "libx264", {"size": (96, 144)}),
        ("ts", "libx264", {"size": (32, 32), "pix_fmt": "yuv444p", "color_range": 2}),
        ("webm", "libvpx-vp9", {"size": (96, 144), "colorspace": "ITU709"}),
        ("ts", "libx264", {"size": (224, 336), "colorspace": "ITU709"}),
        ("avi", "libvpx", {"size": (96, 144)}),
    ],
)
def test_a_size_that_changes(tmp_path, suffix, codec, second, gray):
    parts = [
        write_video(tmp_path / f"{n}.{suffix}", 60, first=60 * n, codec=codec, **kind)
        for n, kind in enumerate([{"colorspace": "ITU601"}, second])
    ]
    restamp = None if codec == "libx264" else lambda pts, _: (pts, pts)
    path = remux(tmp_path / f"joined.{suffix}", parts, restamp)
    transform = VideoTransform(resize=(48, 56), crop=(44, 52), grayscale=gray)
    rows = [row(path, 0.4, 2.2), row(parts[0], 0.2, 2.2), row(parts[1], 0.2)]
    across, before, after = clips(loader_of(tmp_path, rows, transform=transform))
    assert numbers(across) == list(range(55, 65))
    np.testing.assert_array_equal(across, np.concatenate([before, after]))
    (later,) = clips(loader_of(tmp_path, [row(path, 0.2, 2.6)]))
    np.testing.assert_array_equal(later, straight_frames(path)[65:70])
    with pytest.raises(DataError, match="changes size from 64x64 .* with resize"):
        clips(loader_of(tmp_path, rows[:1]))


def test_dali_is_not_given_a_size_that_changes(tmp_path):
    parts = [
        write_video(tmp_path / f"{n}.webm", 10, first=10 * n, codec="libvpx-vp9", size=(side, side))
        for n, side in enumerate([64, 128])
    ]
    rows = [row(remux(tmp_path / "a.webm", parts, lambda pts, _: (pts, pts)), 0.8)]
    options = {"transform": VideoTransform(resize=(48, 48))}
    with pytest.warns(UserWarning, match="size, colours or codec header that change"):
        (clip,) = clips(loader_of(tmp_path, rows, decoder="dali_decoder", **options))
    assert numbers(clip) == list(range(20))
    with pytest.raises(DataError, match="dali_reader.*that change"):
        clips(loader_of(tmp_path, rows, decoder="dali_reader", **options))


def with_matrix(path, matrix):
    with (
        av.open(str(write_video(path.with_name("plain.mp4"), 5))) as old,
        av.open(str(path), "w") as new,
    ):
        stream = new.add_stream_from_template(old.streams.video[0])
        tagging = f"h264_metadata=matrix_coefficients={matrix}"
        tagger = BitStreamFilterContext(tagging, old.streams.video[0], stream)
        for packet in old.demux(video=0):
            for tagged in tagger.filter(packet if packet.size else None):
                tagged.stream = stream
                new.mux(tagged)
    return path


def renamed(path, old, new):
    content = write_video(path, 5).read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new))
    return path


ENCRYPTED = {
    "encryption_scheme": "cenc-aes-ctr",
    "encryption_key": "1" * 32,
    "encryption_kid": "2" * 32,
}
UNSUPPORTED = {
    "YCgCo": lambda folder: with_matrix(folder / "a.mp4", 8),
    "BT.2020 constant luminance": lambda folder: with_matrix(folder / "a.mp4", 10),
    "ICtCp": lambda folder: with_matrix(folder / "a.mp4", 14),
    "evc1": lambda folder: renamed(folder / "a.mp4", b"avc1", b"evc1"),
    "ZZZ9": lambda folder: renamed(folder / "a.avi", b"H264", b"ZZZ9"),
    "V_FUTURE/CODEC1": lambda f: renamed(f / "a.mkv", b"V_MPEG4/ISO/AVC", b"V_FUTURE/CODEC1"),
    "encrypted": lambda folder: write_video(folder / "a.mp4", 5, muxer=ENCRYPTED),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_what_cannot_be_decoded_is_named_and_not_called_damaged(tmp_path, name):
    with pytest.raises(DataError) as caught:
        clips(loader_of(tmp_path, [row(UNSUPPORTED[name](tmp_path), 0.2)]))
    cause = caught.value.cause
    assert name in cause and "unsupported" in cause and "damaged" not in cause


@pytest.mark.parametrize("matrix", [0, 3])
def test_a_colour_tag_that_says_nothing_counts_as_none(tmp_path, matrix):
    (clip,) = clips(loader_of(tmp_path, [row(with_matrix(tmp_path / "a.mp4", matrix), 0.2)]))
    np.testing.assert_array_equal(clip, straight_frames(tmp_path / "plain.mp4"))
