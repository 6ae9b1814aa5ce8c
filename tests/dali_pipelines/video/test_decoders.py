"""DALI's two decoding routes and the transform graph, on the CPU backend, against PyAV."""

import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from av.bitstream import BitStreamFilterContext

from dali_pipelines import DataError, VideoTransform
from dali_pipelines.video import graphs, reader
from python_ops.storage.extents import MemoryExtent
from python_ops.storage.files import Storage, default_storage
from python_ops.storage.tars import Place
from python_ops.synthetic.video import write_videos
from python_ops.video.demux import open_timeline
from python_ops.video.fragment import fragments_of
from python_ops.video.obstacles import clip_obstacle
from python_ops.video.sampling import Sampling
from python_ops.video.selection import Row
from python_ops.video.survey import ReaderRefusal, survey
from python_ops.video.timing import Segment
from tests.support.cli import command
from tests.support.video import (
    clips,
    loader_of,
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
ROUTES = ["dali_decoder", "dali_reader"]
TRANSFORMS = {
    "none": None,
    "lips": VideoTransform(crop=(40, 44), grayscale=True, mean=0.4, std=0.2, dtype="float32"),
    "flipped": VideoTransform(crop=(31, 45), horizontal_flip=True, layout="BCTHW"),
    "resized": VideoTransform(resize=(40, 48), crop=(32, 32), horizontal_flip=True),
    "masked": VideoTransform(time_masking=True, spatial_masking=True, grayscale=True),
    "everything": VideoTransform(
        resize=(56, 56),
        crop=(48, 40),
        mean=(0.4, 0.5, 0.6),
        std=(0.5, 1, 2),
        horizontal_flip=True,
        time_masking=True,
        spatial_masking=True,
        layout="BCTHW",
        dtype="float16",
    ),
    "region": VideoTransform(crop=40, random_resized_crop=(0.3, 1), horizontal_flip=True),
    "short side": VideoTransform(short_side=48, crop=40, layout="BTCHW", dtype="bfloat16"),
    "colour": VideoTransform(
        mean=(0.4, 0.5, 0.6), std=(0.5, 1, 2), layout="BCTHW", dtype="float32"
    ),
}


def for_nvdec(data, segment, sampling=None, usual=1000, most=1000):
    """The parts with their fragments, or the reason why NVDEC is not given them."""
    with open_timeline(MemoryExtent(data), segment, 2**30) as line:
        found = list(Row(line, segment).select(sampling, None).clips())
        obstacle = next(filter(None, (clip_obstacle(clip, gpu=True) for clip in found)), None)
        return obstacle or [each for clip in found for each in fragments_of(clip, usual, most)]


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("discs")
    write_videos(folder, 5, 64, "vp9")
    return [row(folder / f"clip{n}.mp4", 0.4 + n / 10, n / 20, text="a" * n) for n in range(5)]


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder, with spaces")
    return [write_video(folder / f"{n} é.mp4", 150, first=1000 * n, **VP9) for n in range(2)]


@pytest.mark.parametrize("decoder", ROUTES)
def test_routes_give_the_frames_of_pyav(tmp_path, painted, decoder, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_ROWS", 8)
    spans = [(n * 0.23, [0.01, 1, 0.4][n % 3]) for n in range(21)] + [(5, 1.3), (0, 6)]
    rows = [row(painted[n % 2], d, o) for n, (o, d) in enumerate(spans)]
    loader = loader_of(tmp_path, rows, decoder=decoder, batch_size=4)
    expected = clips(loader_of(tmp_path, rows))
    for _ in range(2):
        got = clips(loader)
        assert loader.stats.decoded_by == {decoder: len(rows)}
        for ours, theirs in zip(got, expected, strict=True):
            assert numbers(ours) == numbers(theirs)
            assert np.abs(ours.astype(int) - theirs).mean(axis=(1, 2, 3)).max() <= 3


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("decoder", ["pyav", *ROUTES])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_graphs_agree_with_the_cpu_route(tmp_path, discs, name, decoder, train):
    transform = TRANSFORMS[name]
    options = {"transform": transform, "train": train, "batch_size": 3}
    expected = list(loader_of(tmp_path, discs, **options))
    loader = loader_of(tmp_path, discs, rehearse=True, decoder=decoder, **options)
    scale = 255 * np.min(transform.std) if transform and transform.std else 1
    scale = 255 if name == "short side" else scale
    for ours, theirs in zip(loader, expected, strict=True):
        assert (ours[0].shape, ours[0].dtype) == (theirs[0].shape, theirs[0].dtype)
        difference = (ours[0].double() - theirs[0].double()).abs() * scale
        assert difference.max() < 1e-3 if decoder == "pyav" else difference.mean() < 3
        assert all(map(torch.equal, ours[1:], theirs[1:]))
        video = ours[0].movedim(1, -1) if transform and transform.layout == "BCTHW" else ours[0]
        assert not any(clip[length:].any() for clip, length in zip(video, ours[1], strict=True))
    assert loader.stats.decoded_by == {decoder: 5}


def test_clips_that_dali_would_get_wrong_go_through_pyav(tmp_path, painted):
    others = {
        "codec h264 on DALI's CPU backend": {},
        "full colour range": {**VP9, "color_range": 2},
        "pixel format yuv444p": {**VP9, "pix_fmt": "yuv444p"},
        "rotated": {**VP9, "rotation": 180},
    }
    paths = [write_video(tmp_path / f"{n}.mp4", **kind) for n, kind in enumerate(others.values())]
    rows = [row(path, 0.2 + n / 10) for n, path in enumerate([*paths[:2], *painted, *paths[2:]])]
    loader = loader_of(tmp_path, rows, decoder="dali_decoder", batch_size=6)
    for ours, theirs in zip(clips(loader), clips(loader_of(tmp_path, rows)), strict=True):
        assert np.abs(ours.astype(int) - theirs).mean() <= 3
    assert loader.stats.decoded_by == {"dali_decoder": 2, "pyav": 4}
    assert loader.stats.fallback_reasons == dict.fromkeys(others, 1)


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
        survey(default_storage(), Place(str(path)), gpu=True)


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
    place = Place(str(write_video(tmp_path / name, 50, size=(144, 144), **kind)))
    if reason is None:
        assert len(survey(default_storage(), place, gpu=True).times) == 50
    else:
        with pytest.raises(ReaderRefusal, match=reason):
            survey(default_storage(), place, gpu=True)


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
    return Place(str(path))


def test_the_gpus_reader_is_not_given_frames_that_drift_from_the_declared_rate(tmp_path):
    source = write_video(tmp_path / "a.mkv", options={"bf": "0", "sc_threshold": "0"})
    assert survey(default_storage(), joined(tmp_path / "b.mkv", [source], 40), gpu=True).end == 2
    with pytest.raises(ReaderRefusal, match="disagree with the declared rate"):
        survey(default_storage(), joined(tmp_path / "c.mkv", [source], 41), gpu=True)


@pytest.mark.parametrize("refs", ["1", "4"])
def test_the_gpus_reader_takes_a_header_that_is_repeated_but_not_a_new_one(tmp_path, refs):
    options = {"bf": "0", "g": "10", "x264-params": "repeat-headers=1"}
    parts = [
        write_video(tmp_path / f"{n}.mp4", 20, options={**options, "refs": each})
        for n, each in enumerate(["1", refs])
    ]
    place = joined(tmp_path / "a.mp4", parts, 40)
    if refs == "1":
        assert len(survey(default_storage(), place, gpu=True).times) == 40
    else:
        with pytest.raises(ReaderRefusal, match="codec header that change"):
            survey(default_storage(), place, gpu=True)


def test_the_reader_takes_only_one_coded_size(tmp_path, monkeypatch):
    monkeypatch.setattr("python_ops.video.obstacles._CPU_CODECS", ("h264",))
    paths = write_video(tmp_path / "a.mp4", size=(80, 64)), tmp_path / "b.mp4"
    write_video(paths[1], **WIDE_MARGIN)
    loader = loader_of(tmp_path, [row(p, 1) for p in paths], decoder="dali_reader", batch_size=2)
    with pytest.raises(DataError, match=r"b.mp4.*coded size \(96, 64\), while .* \(80, 64\)"):
        clips(loader)


def test_auto_keeps_a_short_clip_that_needs_a_new_decoder_on_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr("python_ops.video.decoders.NVDEC_FROM_SIDE", 64)
    path = write_video(tmp_path / "a.mp4", 110, size=(72, 64), **VP9)
    for duration, decoder in (3.6, "pyav"), (4.4, "dali_decoder"):
        loader = loader_of(tmp_path, [row(path, duration)], rehearse=True)
        assert numbers(clips(loader)[0]) == list(range(round(duration * 25)))
        assert (loader.stats.decoded_by, loader.stats.fallback_reasons) == ({decoder: 1}, {})


def test_auto_chooses_for_each_clip_and_opens_no_file_early(tmp_path, painted, monkeypatch):
    hd = write_video(tmp_path / "hd.mp4", 3, size=(720, 736), **VP9)
    other = write_video(tmp_path / "h264.mp4", 3, size=(736, 720))
    lower = write_video(tmp_path / "lower.mp4", 3, size=(704, 1280), **VP9)
    rows = [row(path, 0.1) for path in (hd, painted[0], other, lower)]
    options = {"batch_size": 4, "transform": VideoTransform(resize=64)}
    on_cpu, loader = (loader_of(tmp_path, rows, rehearse, **options) for rehearse in (False, True))
    with pytest.warns(UserWarning, match="PyAV.*codec h264"):
        assert list(map(numbers, clips(loader))) == [[0, 1, 2]] * 4
    assert loader.stats.decoded_by == {"dali_decoder": 1, "pyav": 3}
    assert loader.stats.fallback_reasons == {"codec h264 on DALI's CPU backend": 1}
    assert len(clips(on_cpu)) == on_cpu.stats.decoded_by["pyav"] == 4

    names = [f"{n}.mp4" for n in range(40)]
    for name in names:
        (tmp_path / name).symlink_to(painted[0])
    loader = loader_of(tmp_path, [row(name, 0.1) for name in names], True, num_workers=1)
    opened, plain_open = [], Storage.open
    monkeypatch.setattr(Storage, "open", lambda *args: opened.append(args[1]) or plain_open(*args))
    with loader:
        next(iter(loader))
    assert {Path(path).name for path in opened} <= set(names[:3]) and opened


@pytest.mark.parametrize("options", [{"batch_size": 2}, {"max_batch_duration": 0.2}])
def test_auto_stays_with_pyav_after_a_mismatch(tmp_path, monkeypatch, options):
    # Without the correcting matrix, DALI really does give other colours for these BT.709 clips.
    monkeypatch.setattr(
        graphs, "colour_matrix", lambda *_: (np.eye(3, dtype="f"), np.zeros(3, "f"))
    )
    images = [np.full((720, 720, 3), (200, 40, 60), np.uint8)] * 3
    rows = [
        row(write_video(tmp_path / "a.mp4", images=images, colorspace="ITU709", **VP9), 0.1)
    ] * 7
    loader = loader_of(tmp_path, rows, rehearse=True, **options)
    with pytest.warns(UserWarning, match="differ from PyAV's for .*a.mp4.*colours") as warned:
        got = clips(loader)
    np.testing.assert_array_equal(got, clips(loader_of(tmp_path, rows)))
    assert loader.stats.decoded_by == {"pyav": 7} and len(warned) == 1
    assert sum(loader.stats.fallback_reasons.values()) == 7


def test_where_dali_fails_pyav_decodes_those_clips_alone_and_it_is_said(tmp_path, monkeypatch):
    # With the codec check off, DALI's CPU backend really does fail on H.264.
    monkeypatch.setattr("python_ops.video.obstacles._CPU_CODECS", ("h264",))
    paths = write_video(tmp_path / "a.mp4"), write_video(tmp_path / "b.mp4", first=100, **VP9)
    rows = [row(path, 0.1) for path in paths] * 3
    loader = loader_of(tmp_path, rows, decoder="dali_decoder", batch_size=2)
    with pytest.warns(UserWarning) as warned:
        assert list(map(numbers, clips(loader))) == [[0, 1, 2], [100, 101, 102]] * 3
    (said,) = [str(each.message) for each in warned if "dali_decoder failed" in str(each.message)]
    assert "DALI says" in said and "Failed to create video decoder" in said
    assert loader.stats.fallback_reasons == {
        "dali_decoder failed": 3,
        "codec vp9 on DALI's CPU backend": 3,
    }


def test_the_reader_says_what_it_cannot_take(tmp_path, painted):
    with pytest.raises(ValueError, match="dali_reader.*max_batch_duration"):
        loader_of(tmp_path, [row(painted[0], 1)], decoder="dali_reader", max_batch_duration=9)
    for name, kind, reason in [
        ("vfr.mp4", {**VP9, "ticks": [0, 1, 5, *range(9, 40)]}, "variable frame rate"),
        ("vp8.webm", {"codec": "libvpx"}, "codec vp8"),
    ]:
        rows = [row(painted[0], 1), row(write_video(tmp_path / name, **kind), 1)]
        with pytest.raises(DataError, match=f"{name}.*{reason}"):
            clips(loader_of(tmp_path, rows, decoder="dali_reader", on_error="skip"))


def test_the_reader_keeps_its_place_around_bad_rows(tmp_path, painted):
    rows = [row("gone.mp4" if n in (1, 2, 3) else painted[0], 0.04, n * 0.04) for n in range(7)]
    options = {"decoder": "dali_reader", "batch_size": 2}
    loader = loader_of(tmp_path, rows, on_error="skip", even_steps=True, **options)
    got = [numbers(clip)[0] for clip in clips(loader)]
    assert (got[0], got[2:], loader.stats.substituted) == (0, [4, 5, 6], 1)
    batches = iter(loader_of(tmp_path, rows, **options))
    for _ in range(2):
        with pytest.raises(DataError, match="gone.mp4"):
            next(batches)
    assert numbers(next(batches)[0][:, 0]) == [4, 5]


@pytest.mark.parametrize("decoder", ["pyav", "dali_decoder"])
@pytest.mark.parametrize("name", ["none", "lips", "everything"])
def test_batches_are_identical_from_the_decoded_cache(tmp_path, discs, name, decoder):
    options = {"transform": TRANSFORMS[name], "train": True, "batch_size": 2, "decoder": decoder}
    plain = loader_of(tmp_path, discs, **options)
    cached = loader_of(tmp_path, discs, cache_decoded=True, **options)
    for _ in range(3):
        for ours, theirs in zip(cached, plain, strict=True):
            assert all(map(torch.equal, ours, theirs))
    assert cached.stats.decoded_by == {"cache": 5}


def test_the_decoded_cache_notices_changes_and_keeps_its_limit(tmp_path):
    def run(rows, **options):
        loader = loader_of(tmp_path, rows, cache_decoded=True, cache_dir=tmp_path / "c", **options)
        return clips(loader), loader.stats.decoded_by["cache"]

    rows = [row(write_video(tmp_path / "a.mp4"), 1)]
    run(rows)
    assert run(rows)[1] == 1
    assert len(run(rows, include_end_frame=True)[0][0]) == 26
    assert run(rows, transform=VideoTransform(grayscale=True))[0][0].shape[-1] == 1
    write_video(tmp_path / "a.mp4", first=500)
    assert numbers(run(rows)[0][0])[0] == 500
    for entry in (tmp_path / "c").rglob("decoded-*"):
        entry.write_bytes(entry.read_bytes()[:1000])
    assert numbers(run(rows)[0][0]) == list(range(500, 525))
    got, _ = run([row("a.mp4", 1, n / 25) for n in range(20)], cache_max_bytes=10**6)
    assert [numbers(clip)[0] for clip in got] == list(range(500, 520))
    assert sum(p.stat().st_size for p in (tmp_path / "c").rglob("decoded-*")) <= 10**6
