"""DALI's two decoding routes and the transform graph, on the CPU backend, against PyAV."""

import numpy as np
import pytest
import torch

from dali_pipelines import DataError, VideoTransform
from dali_pipelines.video import graphs
from dali_pipelines.video.nvdec import readers
from python_ops.synthetic.video import write_videos
from tests.support.video import (
    clips,
    loader_of,
    numbers,
    row,
    write_video,
)

VP9 = {"codec": "libvpx-vp9", "options": {"g": "20"}}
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
    monkeypatch.setattr(readers, "MOST_ROWS_AHEAD", 8)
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
    monkeypatch.setattr("python_ops.video.decoders.obstacles._CPU_CODECS", ("h264",))
    paths = write_video(tmp_path / "a.mp4"), write_video(tmp_path / "b.mp4", first=100, **VP9)
    rows = [row(path, 0.1) for path in paths] * 2
    loader = loader_of(tmp_path, rows, decoder="dali_decoder", batch_size=2)
    with pytest.warns(UserWarning) as warned:
        assert list(map(numbers, clips(loader))) == [[0, 1, 2], [100, 101, 102]] * 2
    (said,) = [str(each.message) for each in warned if "dali_decoder failed" in str(each.message)]
    assert "Failed to create video decoder" in said
    assert loader.stats.fallback_reasons == {
        "dali_decoder failed": 2,
        "codec vp9 on DALI's CPU backend": 2,
    }


def test_the_reader_says_what_it_cannot_take(tmp_path, painted):
    with pytest.raises(ValueError, match="dali_reader.*tar shards"):
        loader_of(tmp_path, [row("a.mp4", 1)], decoder="dali_reader", tar_filepaths="a.tar")
    uneven = write_video(tmp_path / "vfr.mp4", ticks=[0, 1, 5, *range(9, 40)], **VP9)
    rows = [row(painted[0], 1), row(uneven, 1)]
    with pytest.raises(DataError, match="vfr.mp4.*variable frame rate"):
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
