"""HDR, and pixels that are not square, come out as a player shows them."""

from fractions import Fraction

import av
import numpy as np
import pytest

from dali_pipelines import DataError, VideoTextLoader, VideoTransform
from python_ops.media.ffmpeg import PYAV_MAJOR
from python_ops.media.video import hdr
from tests.support.cli import command
from tests.support.video import (
    ONE_THREAD,
    QUIET,
    clips,
    loader_of,
    rotate,
    row,
    write_manifest,
    write_video,
)

HDR10 = "master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L({}0000,50)"
# 10-bit Y, Cb and Cr, and what the ffmpeg program, 9.0, makes of them when mastered on P3 at 1,000
# nits, with -vf scale=out_transfer=bt709:out_primaries=bt709:intent=perceptual,format=rgba64le
SHOWN = {
    (64, 512, 512): (0, 0, 0),
    (300, 512, 512): (53, 53, 53),
    (573, 512, 512): (172, 172, 172),
    (700, 512, 512): (240, 240, 240),
    (470, 490, 530): (152, 118, 99),
    (500, 540, 490): (93, 142, 174),
}


def write_hdr(path, transfer=hdr.PQ, nits=1000, count=70, tagged=True):
    """A stripe of each colour of `SHOWN`."""
    params = f"{QUIET['libx265']['x265-params']}:keyint=20:qp=4:{HDR10.format(nits)}"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx265", 25, QUIET["libx265"] | {"x265-params": params})
        stream.width, stream.height, stream.pix_fmt = 16 * len(SHOWN), 32, "yuv420p10le"
        if tagged:
            stream.colorspace, stream.color_primaries, stream.color_trc = 9, 9, transfer
        for number in range(count):
            frame = av.VideoFrame(stream.width, stream.height, "yuv420p10le")
            for plane, levels in zip(frame.planes, zip(*SHOWN, strict=True), strict=True):
                pixels = np.ndarray(
                    (plane.height, plane.width), "u2", plane, 0, (plane.line_size, 2)
                )
                pixels[:] = np.repeat(levels, plane.width // len(SHOWN))
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def tag_container(source, path):
    """Copy the packets, and call them PQ."""
    with av.open(str(source)) as plain, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(plain.streams.video[0], opaque=True)
        stream.colorspace, stream.color_primaries, stream.color_trc = 9, 9, hdr.PQ
        for packet in plain.demux():
            if packet.size:
                packet.stream = stream
                container.mux(packet)
    return path


def stripes(clip):
    return clip[-1, 4, (2 * np.arange(len(SHOWN)) + 1) * clip.shape[2] // (2 * len(SHOWN))]


@pytest.mark.skipif(PYAV_MAJOR < 17, reason="PyAV 16 cannot write such a file")
@pytest.mark.parametrize("name", ["b.mp4", "b.mkv"])
def test_hdr_that_only_the_container_declares(tmp_path, name):
    path = tag_container(write_hdr(tmp_path / "a.mp4", tagged=False), tmp_path / name)
    rows = [row(path, 0.1), row(path, 0.1, 2.5)]
    for clip in clips(loader_of(tmp_path, rows, worker_type="thread")):
        np.testing.assert_allclose(stripes(clip), list(SHOWN.values()), atol=3)


def test_hdr_is_tone_mapped_and_set_up_once(tmp_path, monkeypatch):
    path, wanted = write_hdr(tmp_path / "a.mp4"), np.array(list(SHOWN.values()))
    options = {"worker_type": "thread"}
    (clip,) = clips(loader_of(tmp_path, [row(path, 0.1)], **options))
    np.testing.assert_allclose(stripes(clip), wanted, atol=3)

    monkeypatch.delattr(hdr, "_mapped")  # Other loaders, files and sizes find its table.
    rows = [row(write_hdr(tmp_path / "b.mkv", nits=1100), 0.1, 2.5)]
    for transform in None, VideoTransform(short_side=16), VideoTransform(crop=(8, 96)):
        (clip,) = clips(loader_of(tmp_path, rows, transform=transform, **options))
        np.testing.assert_allclose(stripes(clip), wanted, atol=3)
    (gray,) = clips(loader_of(tmp_path, rows, transform=VideoTransform(grayscale=True), **options))
    np.testing.assert_allclose(stripes(gray)[:, 0], wanted @ [0.299, 0.587, 0.114], atol=3)
    made = command("pack", "video", tmp_path / "rows.jsonl", tmp_path / "out", "--gop", 8, "--json")
    (clip,) = clips(VideoTextLoader(made["tar_filepaths"], device="cpu", **options))
    np.testing.assert_allclose(stripes(clip), wanted, atol=6)


def test_each_kind_of_hdr_has_its_own_table(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        hdr, "_table", lambda kind, _: asked.append(kind) or np.zeros((2**24, 3), "u1")
    )
    kinds = (hdr.HLG, 1000), (hdr.PQ, 4000), (1, 1000)
    rows = [row(write_hdr(tmp_path / f"{n}.mp4", *kind, 5), 0.04) for n, kind in enumerate(kinds)]
    clips(loader_of(tmp_path, rows, worker_type="thread", num_workers=1))
    assert list(dict.fromkeys(asked)) == [(hdr.HLG, 9, None), (hdr.PQ, 9, (4000, True))]


def write_disc(path, size, aspect, codec="libx264", **tags):
    """A white disc on black, which is round on screen."""
    y, x = np.ogrid[: size[0], : size[1]]
    radius = np.hypot(y + 0.5 - size[0] / 2, (x + 0.5 - size[1] / 2) * float(aspect))
    image = np.repeat(255 * (radius < size[0] / 5)[..., None], 3, 2).astype(np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, QUIET.get(codec), height=size[0], width=size[1])
        stream.codec_context.sample_aspect_ratio, stream.thread_count = aspect, 1
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for number in range(10):
            frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(
                format="yuv420p", **ONE_THREAD
            )
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def disc_shape(clip):
    """Its width over its height."""
    white = clip[0, ..., 0] > 128
    return white.any(0).sum() / white.any(1).sum()


def test_dali_is_not_given_hdr(tmp_path):
    path = write_disc(tmp_path / "a.webm", (64, 64), 1, "libvpx-vp9", color_trc=hdr.HLG)
    with pytest.raises(DataError, match=r"dali_reader.*\(HDR\)"):
        clips(loader_of(tmp_path, [row(path, 0.2)], decoder="dali_reader"))


@pytest.mark.parametrize(
    ("name", "codec", "decoder"),
    [
        ("a.mp4", "libx264", "pyav"),
        ("a.mkv", "libx264", "pyav"),
        ("a.ts", "libx264", "pyav"),
        ("a.avi", "mpeg4", "pyav"),
        ("a.mp4", "libvpx-vp9", "dali_decoder"),
    ],
)
@pytest.mark.filterwarnings("error:decoding some clips")
def test_short_side_goes_by_the_shape_shown(tmp_path, name, codec, decoder):
    aspects = Fraction(64, 45), Fraction(1, 2)
    paths = [
        write_disc(tmp_path / f"{n}{name}", (144, 180), a, codec) for n, a in enumerate(aspects)
    ]
    options = {"transform": VideoTransform(short_side=72), "decoder": decoder}
    got = clips(loader_of(tmp_path, [row(path, 0.2) for path in paths], **options))
    assert [clip.shape[1:3] for clip in got] == [(72, 128), (115, 72)]
    assert [disc_shape(clip) for clip in got] == pytest.approx([1, 1], abs=0.06)


def test_a_turned_video_has_its_pixels_turned_too(tmp_path):
    path = write_disc(tmp_path / "a.mp4", (144, 180), Fraction(64, 45))
    rotate(path, 90, False)
    (clip,) = clips(loader_of(tmp_path, [row(path, 0.2)], transform=VideoTransform(short_side=72)))
    assert clip.shape[1:3] == (128, 72) and disc_shape(clip) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("cached", [False, True])
def test_a_random_region_is_that_of_the_picture_shown(tmp_path, train, cached):
    transform = VideoTransform(crop=64, random_resized_crop=(0.3, 0.6))
    options = {"transform": transform, "train": train, "cache_decoded": cached}
    got = []
    for size, aspect in ((128, 96), 2), ((128, 192), 1):
        rows = [row(write_disc(tmp_path / f"{aspect}.mp4", size, aspect), 0.04)] * 3
        got += [clips(loader_of(tmp_path, rows, **options)) for _ in range(2)]
    assert abs(np.array(got, int) - got[-1]).mean((1, 2, 3, 4, 5)).max() < 5


@pytest.mark.parametrize(("option", "size"), [("--gop", (144, 180)), ("--short-side", (72, 128))])
def test_packing_keeps_the_shape(tmp_path, option, size):
    path = write_disc(tmp_path / "a.mp4", (144, 180), Fraction(64, 45))
    manifest = write_manifest(tmp_path / "m.jsonl", [row(path, 0.2)])
    shards = command("pack", "video", manifest, tmp_path / "out", option, 72, "--json")[
        "tar_filepaths"
    ]
    stored, shown = (
        clips(VideoTextLoader(shards, transform=transform, device="cpu"))[0]
        for transform in (None, VideoTransform(short_side=36))
    )
    assert (stored.shape[1:3], shown.shape[1:3]) == (size, (36, 64))


def test_a_crop_that_does_not_fit_is_never_skipped(tmp_path):
    rows = [row(write_video(tmp_path / "a.mp4", 1), 0.04)]
    options = {"transform": VideoTransform(short_side=48, crop=(48, 72)), "on_error": "skip"}
    with pytest.raises(DataError, match="scaled to 48x48, smaller than crop=48x72"):
        clips(loader_of(tmp_path, rows, **options))
