"""Files whose keyframe flags are false give the frames of a straight decode."""

import random
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, strategies

from dali_pipelines import DataError
from python_ops.media.video import frame_index, gops, headers
from python_ops.media.video.container import describe
from python_ops.media.video.demux import open_index
from python_ops.media.video.selection import Row
from python_ops.media.video.timing import Segment
from python_ops.storage.extents import MemoryExtent
from python_ops.storage.tar.reading import FileRef
from python_ops.video.decoders.reader_plan import ReaderRefusal, plan_for_reader
from python_ops.video.decoders.route import Route, Video
from python_ops.video.framing import Crop, Framing
from tests.support.cli import command
from tests.support.video import (
    assert_picks_are_straight,
    clips,
    loader_of,
    paint,
    row,
    sampled,
    straight_frames,
    write_manifest,
    write_video,
)

COUNT = 90
X264 = "keyint=30:scenecut=0:"
STREAMS = {
    "h264.mp4": {"options": {"x264-params": X264 + "bframes=2"}},
    "h264 open.flv": {"options": {"x264-params": X264 + "bframes=3:b-adapt=0:open-gop=1"}},
    "h264 gradual.mkv": {"options": {"x264-params": X264 + "intra-refresh=1"}},
    "h264 with I-frames.mp4": {"options": {"x264-params": "keyint=80:min-keyint=40:scenecut=100"}},
    "hevc.mp4": {"codec": "libx265"},
    "vp8.mkv": {"codec": "libvpx"},
    "vp9.mp4": {"codec": "libvpx-vp9"},
    "av1.mkv": {"codec": "libsvtav1", "options": {"preset": "12"}},
    "mpeg2.mov": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "mpeg4.mp4": {"codec": "mpeg4", "options": {"bf": "2"}},
    "msmpeg4.avi": {"codec": "msmpeg4"},
    "wmv2.wmv": {"codec": "wmv2"},
    "sorenson.flv": {"codec": "flv"},
    "ffv1.mkv": {"codec": "ffv1"},
    "qtrle.mov": {"codec": "qtrle", "pix_fmt": "rgb24"},
}


def moving(count):
    """Frames that are cheap to predict from one another, and all differ."""
    texture = np.random.default_rng(0).integers(40, size=(64, 64, 3), dtype=np.uint8)
    return [paint(n, (64, 64)) + np.roll(texture, n // 4, 1) for n in range(count)]


def tidy_file(folder, name):
    stream = STREAMS[name] | {"options": {"g": "30", **STREAMS[name].get("options", {})}}
    return write_video(folder / name, COUNT, images=moving(COUNT), **stream)


def falsely_marked(source, share, skip=0):
    """A copy in which a `share` of the other frames are marked as keyframes too."""
    path, rng = source.with_stem(f"{source.stem} {share}"), random.Random(source.name)
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        for packet in [packet for packet in old.demux() if packet.size][skip:]:
            packet.stream = stream
            packet.is_keyframe = packet.is_keyframe or rng.random() < share
            new.mux(packet)
    return path


def assert_straight(folder, paths, frames, **options):
    """Seeded late rows, and frames sampled from seeded rows."""
    rng, count = random.Random(paths[0].name), len(frames)
    late = [(path, rng.randrange(count * 2 // 3, count - 2)) for path in paths * 3]
    got = clips(loader_of(folder, [row(path, 0.08, n / 25) for path, n in late], **options))
    np.testing.assert_array_equal(got, [frames[n : n + 2] for _, n in late])
    rows = [row(path, (count - 20) / 25, rng.randrange(20) / 25) for path in paths * 2]
    times = [n / 25 for n in range(count)]
    picked = [sampled(times, r["offset"], r["duration"], 6) for r in rows]
    got = clips(loader_of(folder, rows, num_frames=6, **options))
    np.testing.assert_array_equal(got, np.stack(frames)[picked])


@pytest.mark.parametrize("name", STREAMS)
def test_sampled_frames_and_late_rows(tmp_path, name):
    source = tidy_file(tmp_path, name)
    paths = [falsely_marked(source, share) for share in (0.3, 1)]
    assert_straight(tmp_path, paths, straight_frames(source))


@pytest.mark.parametrize("name", STREAMS)
def test_picked_frames(tmp_path, name):
    tidy = tidy_file(tmp_path, name)
    assert_picks_are_straight(tmp_path, falsely_marked(tidy, 1), straight_frames(tidy))


def test_a_file_that_begins_before_its_first_true_keyframe(tmp_path):
    source = tidy_file(tmp_path, "vp8.mkv")
    assert_straight(tmp_path, [falsely_marked(source, 1, skip=7)], straight_frames(source)[30:])


@pytest.mark.filterwarnings("ignore:decoding some clips")
def test_dali_is_not_led_to_a_false_keyframe(tmp_path):
    path = falsely_marked(source := tidy_file(tmp_path, "vp9.mp4"), 1)
    rows = [row(path, 0.2, 3)]
    for decoder in "dali_decoder", "auto":
        (clip,) = clips(loader_of(tmp_path, rows, decoder=decoder, rehearse=True))
        assert abs(clip.astype(int) - straight_frames(source)[75:80]).mean() < 3
    with pytest.raises(DataError, match="dali_reader.*keyframes that need other frames"):
        clips(loader_of(tmp_path, rows, decoder="dali_reader"))


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv"])
def test_the_gpus_reader_is_not_sent_to_a_false_keyframe_of_the_index(tmp_path, name):
    def plan(path):
        segment, whole = Segment(3, 0.2), Crop(0, 0, 64, 64)
        with open_index(MemoryExtent(path.read_bytes()), segment, 2**30) as line:
            chosen = Row(line, segment).select(None, None)
            video = Video("pyav", None, 5, chosen.span, Framing(whole.size, whole, None, whole))
            plan_for_reader(
                chosen, FileRef(str(path)), Route("dali_reader", True, None, 2**31), video
            )
        return video.parts[0].frames

    source = write_video(
        tmp_path / name, images=moving(COUNT), count=COUNT, options={"g": "30", "bf": "0"}
    )
    assert plan(source) == list(range(75, 80))
    with pytest.raises(ReaderRefusal, match="keyframes that need other frames"):
        plan(falsely_marked(source, 1))


@pytest.mark.parametrize(
    ("module", "name", "credulous", "how"),
    [
        (gops, "is_entry", lambda _, packet: packet.is_keyframe, "sampled"),
        (frame_index, "entry_picture", lambda p: describe(p.stream, p), "read from that offset"),
    ],
)
def test_check_tries_sampled_and_late_reads(tmp_path, monkeypatch, module, name, credulous, how):
    path = falsely_marked(tidy_file(tmp_path, "msmpeg4.avi"), 1)
    manifest = write_manifest(tmp_path / "m.jsonl", [{"video_filepath": path}])
    check = "check", manifest, "--json", "--set", "worker_type=thread"
    assert not command(*check)["problems"]
    monkeypatch.setattr(module, name, credulous)  # The whole row still loads as it should.
    (problem,) = command(*check, status=1)["problems"]
    assert f"when {how} than" in problem["cause"]


def divx(folder, b_frames):
    """A one-byte placeholder follows the first keyframe. A B-frame shares the chunk of the frame
    before it, and has a placeholder too."""
    options = {"g": "31", "bf": str(b_frames), "flags": "+bitexact", "sc_threshold": "1000000000"}
    plain = write_video(
        folder / "plain.avi", COUNT, images=moving(COUNT), codec="mpeg4", options=options
    )
    frame = b"\0\0\1\xb6"
    with av.open(str(plain)) as old, av.open(str(path := folder / "divx.avi"), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        first, *rest = (bytes(packet) for packet in old.demux() if packet.size)
        chunks = [first.replace(frame, b"\0\0\1\xb2DivX503b2816p" + frame, 1), b"\x7f"]
        stream.codec_context.extradata = chunks[0].partition(frame)[0]
        for chunk in rest:
            is_b = chunk[4] >> 6 == 2
            chunks[-1:] = [chunks[-1] + chunk, b"\x7f"] if is_b else [chunks[-1], chunk]
        for number, chunk in enumerate(chunks):
            packet = av.Packet(chunk)
            packet.stream, packet.time_base = stream, Fraction(1, 25)
            packet.pts, packet.dts, packet.is_keyframe = number, number, number == 0
            new.mux(packet)
    return path


@pytest.mark.parametrize("b_frames", [0, 1])
def test_divx_placeholders(tmp_path, b_frames):
    path = divx(tmp_path, b_frames)
    (whole,) = clips(loader_of(tmp_path, [{"video_filepath": path}]))
    np.testing.assert_array_equal(whole, straight_frames(path))
    (timed,) = clips(loader_of(tmp_path, [{"video_filepath": path}], fps=25))
    assert_straight(tmp_path, [path], list(timed))
    assert_picks_are_straight(tmp_path, path, whole)


@given(
    strategies.sampled_from(["h264", "hevc", "vp8", "vp9", "av1", "mpeg2video", "mpeg4"]),
    strategies.sampled_from([None, b"\1" * 30]),
    strategies.lists(
        strategies.sampled_from([b"\0\0\1", b"\x32"]) | strategies.binary(), min_size=1
    ),
)
def test_any_bytes_get_an_answer(codec, extradata, pieces):
    packet = av.Packet(b"".join(pieces) or b"\0")
    assert headers.is_keyframe(headers.Codec(codec, extradata), packet) in (True, False, None)
