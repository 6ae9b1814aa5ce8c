"""Which clips and files NVDEC is given, and which are kept from it. Nothing here needs a GPU."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from av.bitstream import BitStreamFilterContext

from python_ops.media.video.demux import open_index
from python_ops.media.video.selection import Row
from python_ops.media.video.timing import Segment
from python_ops.storage.extents import MemoryExtent
from python_ops.storage.tar.reading import FileRef
from python_ops.video.decoders.fragment import fragments_of
from python_ops.video.decoders.obstacles import clip_obstacle
from python_ops.video.decoders.reader_plan import ReaderRefusal, plan_for_reader
from python_ops.video.decoders.route import Route, Video
from python_ops.video.framing import Crop, Framing
from python_ops.video.sampling import Sampling
from tests.support.cli import command
from tests.support.video import (
    numbers,
    on_screen,
    rgb,
    row,
    sampled,
    write_manifest,
    write_video,
)

VP9 = {"codec": "libvpx-vp9", "options": {"g": "20"}}
X265 = "log-level=none:pools=none:keyint=22:scenecut=0"
WIDE_MARGIN = {"size": (80, 64), "options": {"x264-params": "fake-interlaced=1"}}  # coded as 96x64


def for_nvdec(data, segment, sampling=None, usual=1000, most=1000):
    """The parts with their fragments, or the reason why NVDEC is not given them."""
    with open_index(MemoryExtent(data), segment, 2**30) as line:
        found = list(Row(line, segment).select(sampling, None).clips())
        obstacle = next(filter(None, (clip_obstacle(clip, gpu=True) for clip in found)), None)
        return obstacle or [each for clip in found for each in fragments_of(clip, usual, most)]


def for_reader(path, segment=None):
    """The plan for the GPU's reader. Raises `ReaderRefusal`."""
    segment = segment or Segment()
    with open_index(MemoryExtent(path.read_bytes()), segment, 2**30) as line:
        selection, whole = Row(line, segment).select(None, None), Crop(0, 0, 144, 144)
        framing = Framing(whole.size, whole, None, whole)
        video = Video("pyav", None, selection.count, selection.span, framing)
        plan_for_reader(
            selection, FileRef(str(path)), Route("dali_reader", True, None, 2**31), video
        )
    return video


def frames_for_reader(*arguments):
    return [frame for part in for_reader(*arguments).parts for frame in part.frames]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.mp4", {"options": {"bf": "3", "g": "30", "b_strategy": "0", "sc_threshold": "0"}}),
        ("a.ts", {"options": {"bf": "2", "g": "30", "b_strategy": "0"}}),
        ("a.mkv", {"options": {"g": "30"}, "ticks": range(200, 400)}),
        ("a.mp4", {"codec": "libx265", "options": {"x265-params": "log-level=none:keyint=22"}}),
        ("a.avi", {"codec": "mpeg4", "options": {"g": "12"}}),
    ],
)
def test_fragments_for_nvdec_hold_exactly_the_needed_frames(tmp_path, name, kind):
    data = write_video(tmp_path / name, 200, size=(144, 144), **kind).read_bytes()

    def shown(*arguments):
        for part, fragment in for_nvdec(data, *arguments):
            with av.open(io.BytesIO(fragment)) as container:
                container.streams.video[0].thread_count = 1
                frames = list(container.decode(video=0))
            assert frames[0].key_frame
            assert [frame.pts for frame in frames] == [40 * n for n in range(len(frames))]
            assert part.frames[0] <= 33 and len(frames) <= part.frames[-1] + 4
            yield from np.repeat(numbers([rgb(frames[n]) for n in part.frames]), part.repeats)

    times = np.arange(200) / 25
    for offset in np.arange(0, 7, 0.31).tolist():
        assert list(shown(Segment(offset, 1.0))) == on_screen(times, offset, 1)
    for sizes in (70, 70), (1, 9):
        assert list(shown(Segment(0.3, 7), None, *sizes)) == on_screen(times, 0.3, 7)
        for count in 3, 17, 250:
            got = shown(Segment(0.3, 7), Sampling(None, count), *sizes)
            assert list(got) == sampled(times, 0.3, 7, count)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ({"size": (32, 32)}, "too small for NVDEC"),
        ({"codec": "libx265", "size": (96, 96)}, "too small for NVDEC"),
        ({"codec": "mjpeg", "pix_fmt": "yuvj420p"}, "codec mjpeg on NVDEC"),
        ({"pix_fmt": "yuv420p10le"}, "pixel format yuv420p10le"),
        ({**VP9, "size": (129, 130)}, "odd size"),
        ({"size": (88, 88)}, "size that NVDEC's decoder pool confuses with another"),
        ({"size": (368, 64)}, "size that NVDEC's decoder pool confuses with another"),
        (WIDE_MARGIN, "size that NVDEC's decoder pool confuses with another"),
        (
            {"codec": "libx265", "size": (144, 160), "options": {"x265-params": "min-cu-size=32"}},
            "size that NVDEC's decoder pool confuses with another",
        ),
    ],
)
def test_nvdec_is_not_given_what_it_cannot_take(tmp_path, kind, reason):
    data = write_video(tmp_path / "a.mkv", 5, **kind).read_bytes()
    assert for_nvdec(data, Segment(0, 0.1)) == reason


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
def test_nvdec_starts_only_at_an_idr_frame(tmp_path, name):
    options = {"x264-params": "open-gop=1:keyint=20:bframes=3:b-adapt=0:scenecut=0"}
    data = write_video(tmp_path / name, 100, size=(360, 64), options=options).read_bytes()
    assert for_nvdec(data, Segment(0, 0.2))[0][0].frames == [0, 1, 2, 3, 4]
    assert for_nvdec(data, Segment(2.6, 0.2)) == "open GOP"


def test_check_says_that_nvdec_takes_ordinary_hd(tmp_path):
    options = {"colorspace": "ITU709", "options": {"bf": "3", "b_strategy": "0"}}
    paths = [
        write_video(tmp_path / f"{side}.mp4", 6, size=(side, side * 16 // 9), **options)
        for side in (720, 1080)
    ]
    manifest = write_manifest(tmp_path / "m.jsonl", [row(path, 0.24) for path in paths])
    report = command("check", manifest, "--json")
    assert (len(report["sizes"]), report["nvdec_would_refuse"]) == (2, {})


FRAGMENTS = {"g": "20", "bf": "0"}
ALT_REF = {"deadline": "realtime", "cpu-used": "5", "auto-alt-ref": "1", "lag-in-frames": "25"}


def test_nvdec_is_not_given_hidden_frames(tmp_path):
    path = write_video(tmp_path / "a.mp4", 60, codec="libvpx-vp9", size=(128, 128), options=ALT_REF)
    with av.open(str(path)) as container:
        splitter = BitStreamFilterContext("vp9_superframe_split", container.streams.video[0])
        assert sum(len(splitter.filter(p)) for p in container.demux(video=0) if p.size) > 60
    assert for_nvdec(path.read_bytes(), Segment(0, 2)) == "hidden frames in VP9"
    with pytest.raises(ReaderRefusal, match="hidden frames in VP9"):
        for_reader(path)


@pytest.mark.parametrize(
    ("name", "kind", "reason"),
    [
        ("a.mp4", {"options": {"g": "20", "bf": "3", "b_strategy": "0"}}, None),
        ("a.mp4", {"codec": "libx265", "options": {"x265-params": X265 + ":open-gop=0"}}, None),
        ("a.mp4", {"codec": "libvpx-vp9", "options": {"auto-alt-ref": "0"}}, None),
        ("a.avi", {"options": {"bf": "0"}}, "AVI"),
        ("a.mp4", {"options": {"x264-params": "open-gop=1:keyint=20:b-adapt=0"}}, "not IDR"),
        ("a.mp4", {"codec": "libx265", "options": {"x265-params": X265}}, "not IDR"),
        ("a.mp4", {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}}, "open GOP"),
        ("a.mp4", {"ticks": range(7)}, "fewer than 8 frames"),
        ("a.mkv", {"rate": Fraction(30000, 1001)}, "disagree with the declared rate"),
        ("a.mp4", {"rate": Fraction(30000, 1001)}, None),
        ("a.mkv", {"muxer": {"live": "1"}}, "more frames than its header declares"),
        ("a.mp4", {"options": FRAGMENTS, "muxer": {"movflags": "frag_keyframe"}}, "more frames"),
        ("a.mp4", {"options": FRAGMENTS, "muxer": {"movflags": "frag_keyframe+empty_moov"}}, None),
    ],
)
def test_the_gpus_reader_is_not_given_what_it_would_hang_on(tmp_path, name, kind, reason):
    path = write_video(tmp_path / name, 50, size=(144, 144), **kind)
    if reason is None:
        assert frames_for_reader(path) == list(range(50))
        assert frames_for_reader(path, Segment(1.005, 0.05)) == (
            [30, 31] if "rate" in kind else [25, 26]
        )
    else:
        with pytest.raises(ReaderRefusal, match=reason):
            for_reader(path)


def joined(path, sources, milliseconds):
    """Files without B-frames under the first one's header, which says 25 fps whatever the gaps."""
    with av.open(str(path), "w") as new:
        stream, count = None, 0
        for source in sources:
            with av.open(str(source)) as old:
                stream = stream or new.add_stream_from_template(old.streams.video[0], opaque=True)
                for packet in filter(lambda packet: packet.size, old.demux(video=0)):
                    packet.stream, packet.time_base, packet.duration = stream, Fraction(1, 1000), 40
                    packet.pts = packet.dts = count * milliseconds
                    new.mux(packet)
                    count += 1
    return path


def test_the_gpus_reader_is_not_given_frames_that_drift_from_the_declared_rate(tmp_path):
    source = write_video(tmp_path / "a.mkv", options={"bf": "0", "sc_threshold": "0"})
    assert frames_for_reader(joined(tmp_path / "b.mkv", [source], 40)) == list(range(50))
    with pytest.raises(ReaderRefusal, match="disagree with the declared rate"):
        for_reader(joined(tmp_path / "c.mkv", [source], 41))


@pytest.mark.parametrize("refs", ["1", "4"])
def test_the_gpus_reader_takes_a_header_that_is_repeated_but_not_a_new_one(tmp_path, refs):
    options = {"bf": "0", "g": "10", "x264-params": "repeat-headers=1"}
    parts = [
        write_video(tmp_path / f"{n}.mp4", 20, options={**options, "refs": each})
        for n, each in enumerate(["1", refs])
    ]
    path = joined(tmp_path / "a.mp4", parts, 40)
    if refs == "1":
        assert frames_for_reader(path) == list(range(40))
    else:
        with pytest.raises(ReaderRefusal, match="codec header that change"):
            for_reader(path)


def test_files_of_another_coded_size_or_header_get_a_reader_of_their_own(tmp_path):
    def format_of(size, codec="libx264", **options):
        path = write_video(tmp_path / "a.mp4", size=size, codec=codec, options=options)
        return for_reader(path).file.format

    assert format_of((80, 64), refs="1") == format_of((80, 64), refs="4")
    assert format_of((80, 64)) != format_of((80, 64), **WIDE_MARGIN["options"])
    assert format_of((72, 64), refs="1") != format_of((72, 64), refs="4")  # coded as 80x64
    assert format_of((80, 64), "mpeg4") != format_of((80, 64), "mpeg4", mpeg_quant="1")
