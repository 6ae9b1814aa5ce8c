"""What the two NVDEC routes do beyond plain decoding, on DALI's CPU backend with VP9."""

from contextlib import closing
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from scipy import ndimage

from dali_pipelines import DataError, VideoTransform
from dali_pipelines.engine.pipeline import Pipeline
from dali_pipelines.video import graphs
from dali_pipelines.video.nvdec.comparison import compare
from dali_pipelines.video.transform import resolved
from python_ops.video.decoders import fragment as fragments
from tests.support.compare import epoch
from tests.support.video import clips, loader_of, numbers, rgb, row, write_video

VP9 = {"codec": "libvpx-vp9", "options": {"g": "20"}}
ROUTES = ["dali_decoder", "dali_reader"]
RED = (200, 40, 60)


def scene(number):
    """Drifting colours, with a patch of one red."""
    down, across = np.mgrid[:96, :128] + number
    waves = [np.sin(down / 9), np.sin(across / 11), np.sin((down + across) / 15)]
    image = (128 + 80 * np.stack(waves, -1)).astype(np.uint8)
    image[:32, :32] = RED
    return image


@pytest.fixture(scope="module")
def colourful(tmp_path_factory):
    folder, images = tmp_path_factory.mktemp("colourful"), list(map(scene, range(6)))
    return [
        write_video(folder / f"{matrix}.mp4", images=images, colorspace=matrix, **VP9)
        for matrix in ("ITU709", "ITU601")
    ]


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("painted") / "a.mp4", 150, **VP9)


@pytest.mark.parametrize("gray", [False, True])
@pytest.mark.parametrize("decoder", ROUTES)
def test_bt709_beside_bt601(tmp_path, colourful, decoder, gray):
    rows = [row(path, 0.24) for path in colourful]
    options = {"batch_size": 2, "transform": VideoTransform(grayscale=gray)}
    loader = loader_of(tmp_path, rows, decoder=decoder, **options)
    red = np.dot(RED, [0.299, 0.587, 0.114]) if gray else np.array(RED)
    for ours, theirs in zip(
        clips(loader), clips(loader_of(tmp_path, rows, **options)), strict=True
    ):
        assert np.abs(ours.astype(int) - theirs).mean() <= 3
        assert np.abs(ours[:, 8:24, 8:24].mean((0, 1, 2)) - red).max() <= 4
    assert loader.stats.decoded_by == {decoder: 2}


@pytest.mark.parametrize("gray", [False, True])
def test_the_decoder_is_off_on_pure_green_as_the_manual_says(tmp_path, gray):
    images = [np.full((64, 64, 3), (0, 255, 0), np.uint8)]
    rows = [row(write_video(tmp_path / "a.mp4", images=images, colorspace="ITU709", **VP9), 0.04)]
    transform = VideoTransform(grayscale=gray)
    loader = loader_of(tmp_path, rows, decoder="dali_decoder", transform=transform)
    assert np.abs(clips(loader)[0] - np.array(128 if gray else (0, 218, 0))).max() <= 3
    assert loader.stats.decoded_by == {"dali_decoder": 1}


def test_a_dali_that_may_apply_the_matrix_itself_gets_only_bt601(tmp_path, colourful, monkeypatch):
    monkeypatch.setattr("nvidia.dali.__version__", "2.5.0")
    loader = loader_of(tmp_path, [row(path, 0.2) for path in colourful], decoder="dali_decoder")
    with pytest.warns(UserWarning, match="DALI other than 2.4"):
        clips(loader)
    assert loader.stats.decoded_by == {"pyav": 1, "dali_decoder": 1}


def planes_of(frame):
    """(H, W, 3) YCbCr, with the colour planes interpolated as DALI's GPU kernels do."""
    luma, *colours = (
        np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width].astype(float)
        for plane in frame.planes
    )
    doubled = (ndimage.zoom(each, 2, order=1, mode="nearest", grid_mode=True) for each in colours)
    return np.stack([luma, *doubled], -1)


def frames_of(path):
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        return list(container.decode(video=0))


@pytest.mark.parametrize("colour", [RED, (0, 255, 0), (0, 0, 255), (255, 255, 255), (0, 0, 0)])
def test_the_gpu_readers_ycbcr_becomes_the_right_colour(tmp_path, colour):
    """DALI's CPU reader gives no YCbCr, so the rest of that graph is fed it here."""
    images, transform = [np.full((32, 32, 3), colour, np.uint8)], VideoTransform()
    transform, frames = resolved(transform, False), []
    for matrix in "ITU709", "ITU601":
        frames += frames_of(write_video(tmp_path / "a.mp4", images=images, colorspace=matrix))

    def graph(inputs):
        return {"video": graphs.shrink(transform, inputs.host("planes", "FHWC"), inputs)}

    videos = [SimpleNamespace(matrix=frame.colorspace) for frame in frames]
    feeds = graphs.shrinking_feeds(transform, videos, is_ycbcr=True)
    feeds["planes"] = [planes_of(frame).round().astype(np.uint8)[None] for frame in frames]
    with closing(Pipeline([graph], torch.device("cpu"), 2, 1)) as pipeline:
        got = pipeline.run(feeds)["video"]
    assert np.abs(got.numpy() - np.array(colour)).max() <= 2


@pytest.mark.parametrize(
    ("decoder", "way"),
    [
        *((decoder, {"fps": 25 / 6}) for decoder in ROUTES),
        *((decoder, {"fps": 60}) for decoder in ROUTES),
        *((decoder, {"fps": 12.5, "num_frames": 5}) for decoder in ROUTES),
        ("dali_decoder", {"num_frames": 3}),
        ("dali_decoder", {"fps": 7}),
    ],
    ids=str,
)
def test_sampled_frames_are_the_hosts(tmp_path, painted, decoder, way):
    rows = [row(painted, 6), row(painted, 1.3, 2.1), row(painted, 0.01, 5), row(painted, 1, 5.3)]
    options = {"train": True, "batch_size": 3, **way}
    loader = loader_of(tmp_path, rows, decoder=decoder, **options)
    expected = clips(loader_of(tmp_path, rows, **options))
    assert list(map(numbers, clips(loader))) == list(map(numbers, expected))
    assert loader.stats.decoded_by == {decoder: 4}


def test_the_reader_refuses_frames_that_are_not_evenly_apart(tmp_path, painted):
    with pytest.raises(DataError, match="a.mp4.*not evenly apart.*use decoder='auto'"):
        clips(loader_of(tmp_path, [row(painted, 2)], decoder="dali_reader", fps=7, on_error="skip"))


def test_the_reader_takes_rows_of_different_strides(tmp_path, painted):
    rows = [row(painted, 2), row(painted, 4)]
    got = clips(loader_of(tmp_path, rows, decoder="dali_reader", num_frames=5, batch_size=2))
    assert list(map(numbers, got)) == [[5, 15, 25, 35, 45], [10, 30, 50, 70, 90]]


@pytest.fixture(scope="module")
def hd(tmp_path_factory):
    options = {"codec": "libvpx-vp9", "options": {"g": "26"}, "colorspace": "ITU709"}
    return write_video(tmp_path_factory.mktemp("hd") / "a.mp4", 30, size=(720, 1280), **options)


@pytest.mark.parametrize("decoder", ROUTES)
def test_the_parts_of_a_budget_join_to_the_batch_of_one_part(tmp_path, hd, decoder, monkeypatch):
    frames, run = [], Pipeline.run

    def counting(pipeline, feeds, *more):
        outputs = run(pipeline, feeds, *more)
        if "matrix" in feeds:
            frames.append(outputs["video"].shape[:2].numel())
        return outputs

    monkeypatch.setattr(Pipeline, "run", counting)
    transform = VideoTransform(short_side=72, crop=64, horizontal_flip=True, time_masking=True)
    rows = [row(hd, 1.2), row(hd, 0.2, 1)]
    options = {"transform": transform, "train": True, "batch_size": 2, "decoder": decoder}
    options |= {"prefetch": 1, "num_workers": 1}
    with loader_of(tmp_path, rows, gpu_decode_bytes=64 * 2**20, **options) as loader:
        in_chunks = epoch(loader)
    assert loader.stats.decoded_by == {decoder: 2}
    assert max(frames) * 720 * 1280 * 3 <= 64 * 2**20
    with loader_of(tmp_path, rows, **options) as loader:
        assert epoch(loader) == in_chunks
    assert max(frames) >= 30


def as_on_a_gpu(frames):
    """BT.601 with interpolated colour and exact arithmetic, which is brighter than PyAV's."""
    matrix = [[1.164383, 0, 1.596027], [1.164383, -0.391762, -0.812968], [1.164383, 2.017232, 0]]
    pixels = (np.stack(list(map(planes_of, frames))) - (16, 128, 128)) @ np.transpose(matrix)
    return pixels.round().clip(0, 255).astype(np.uint8)


def verdicts(frames):
    """For right frames, and for frames one early and one late, each on its own."""
    host, gpu = np.stack(list(map(rgb, frames))), as_on_a_gpu(frames)
    return {
        shift: [
            compare(gpu[[n + shift]], host[[n]], host[[n - 1]], host[[n + 1]])
            for n in range(1, len(frames) - 1)
        ]
        for shift in (0, -1, 1)
    }


def assert_only_shifts_are_rejected(frames):
    found = verdicts(frames)
    assert set(found[0]) == {(None, True)}
    assert {verdict.fault for verdict in found[-1]} == {"a frame is more like the one before it"}
    assert {verdict.fault for verdict in found[1]} == {"a frame is more like the one after it"}


def test_the_comparison_tells_grid_frames_from_their_neighbours(real_data):
    for path in sorted((real_data / "grid").glob("*.mpg"))[:3]:
        assert_only_shifts_are_rejected(frames_of(path)[20:32])


def test_the_comparison_accepts_a_saturated_pattern_and_rejects_noise(tmp_path):
    bars = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 0], [255, 0, 255]], np.uint8)
    image = np.tile(bars.repeat(8, 0), (64, 3, 1))
    images = [np.roll(image, n, 1) for n in range(6)]
    frames = frames_of(write_video(tmp_path / "a.mp4", images=images))
    host = np.stack(list(map(rgb, frames)))
    assert np.abs(as_on_a_gpu(frames).astype(int) - host).mean() > 3
    assert_only_shifts_are_rejected(frames)
    assert compare(host[:1], host[:1], host[:1], host[:1]) == (None, False)
    assert "luma is off" in compare(host[:1, :, ::-1], host[:1], host[:1], host[:1]).fault


@pytest.mark.parametrize("way", [{}, {"num_frames": 4}])
def test_frames_that_are_shifted_at_a_new_size_never_reach_the_caller(
    tmp_path, painted, way, monkeypatch
):
    plain = fragments.fragments_of

    def one_early(clip, *sizes):
        for part, fragment in plain(clip, *sizes):
            if clip.info.width == 96:
                part.frames = [max(0, number - 1) for number in part.frames]
            yield part, fragment

    monkeypatch.setattr(fragments, "fragments_of", one_early)
    wider = write_video(tmp_path / "wider.mp4", 20, size=(64, 96), **VP9)
    rows = [row(painted, 0.4), row(wider, 0.4, 0.2), row(painted, 0.4, 1)]
    options = {"transform": VideoTransform(resize=48), "cache_decoded": True, **way}
    expected = list(map(numbers, clips(loader_of(tmp_path, rows, **options))))
    for counts in {"dali_decoder": 1, "pyav": 2}, None:  # Nor were they cached.
        loader = loader_of(tmp_path, rows, decoder="dali_decoder", **options)
        with pytest.warns(UserWarning, match="wider.mp4.*like the one before it"):
            assert list(map(numbers, clips(loader))) == expected
        assert counts is None or loader.stats.fallback_reasons.total() == 2
