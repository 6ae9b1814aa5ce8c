import numpy as np
import pytest

from dali_pipelines import DataError, VideoTransform
from tests.support.video import clips, loader_of, row, straight_decode, write_video


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    images = np.random.default_rng(0).integers(60, 200, (75, 72, 80, 3), dtype=np.uint8)
    path = write_video(tmp_path_factory.mktemp("noise") / "a.mp4", 75, images=list(images))
    return path, straight_decode(path)[0]


@pytest.mark.parametrize("rehearse", [False, True])
def test_centre_crop_scaling_and_layout(tmp_path, noise, rehearse):
    mean, std = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.4])
    transform = VideoTransform(
        crop=(40, 50), mean=mean, std=std, dtype="float32", layout="BCTHW", horizontal_flip=True,
        time_masking=True,
    )  # fmt: skip
    loader = loader_of(tmp_path, [row(noise[0], 3)], rehearse, transform=transform, decoder="pyav")
    expected = (noise[1][:, 16:56, 15:65] / 255 - mean) / std
    np.testing.assert_allclose(next(iter(loader))[0][0], expected.transpose(3, 0, 1, 2), atol=1e-5)


def test_crop_and_flip_vary_between_clips_but_not_within_one(tmp_path, noise):
    transform = VideoTransform(crop=(70, 78), horizontal_flip=True)
    loader = loader_of(tmp_path, [row(noise[0], 0.2)] * 60, transform=transform, train=True)
    views = {
        (top, left, step): noise[1][:5, top : top + 70, left : left + 78][:, :, ::step].tobytes()
        for top in range(3)
        for left in range(3)
        for step in (1, -1)
    }
    found = {next(k for k, view in views.items() if view == c.tobytes()) for c in clips(loader)}
    assert [set(values) for values in zip(*found, strict=True)] == [{0, 1, 2}, {0, 1, 2}, {1, -1}]


def test_masks_are_bounded_and_hold_the_clips_mean(tmp_path, noise):
    rows, frames = [row(noise[0], 3), row(noise[0], 1)] * 6, noise[1]
    hidden = 0
    for name in "time_masking", "spatial_masking":
        transform = VideoTransform(**{name: True})
        for clip in clips(loader_of(tmp_path, rows, transform=transform, train=True, batch_size=4)):
            original = frames[: len(clip)]
            flat = (clip == round(original.mean())).all(-1)
            if name == "time_masking":
                masked = flat.all((1, 2))
                assert masked.sum() <= 10 * len(clip) // 25
                np.testing.assert_array_equal(clip[~masked], original[~masked])
            else:
                masked, columns = flat.all((0, 2)), flat.all((0, 1))
                assert masked.sum() <= 30 and columns.sum() <= 30
                kept = np.ix_(range(len(clip)), ~masked, ~columns)
                np.testing.assert_array_equal(clip[kept], original[kept])
            hidden += masked.any()
    assert hidden >= 20


def test_clips_of_different_sizes_need_a_transform(tmp_path, noise):
    rows = [row(noise[0], 1), row(write_video(tmp_path / "small.mp4", size=(48, 64)), 1)]
    with pytest.raises(DataError, match="small.mp4.*48x64.*a.mp4.*72x80.*resize or crop"):
        clips(loader_of(tmp_path, rows, batch_size=2, on_error="skip"))
    for transform in VideoTransform(resize=(32, 40)), VideoTransform(crop=(32, 40)):
        got = clips(loader_of(tmp_path, rows, batch_size=2, transform=transform))
        assert [clip.shape for clip in got] == [(25, 32, 40, 3)] * 2
    with pytest.raises(DataError, match="small.mp4.*smaller than crop"):
        clips(loader_of(tmp_path, rows, transform=VideoTransform(crop=(60, 60))))


@pytest.mark.parametrize(
    "options",
    [
        {"crop": (0, 4)},
        {"resize": (1.5, 4)},
        {"crop": (9, 9), "resize": (8, 8)},
        {"mean": 0.5},
        {"std": 0, "dtype": "float32"},
        {"mean": (1, 2, 3), "grayscale": True, "dtype": "float32"},
        {"layout": "BTCHW"},
        {"dtype": "float64"},
        {"grayscale": "yes"},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}="):
        VideoTransform(**options)
