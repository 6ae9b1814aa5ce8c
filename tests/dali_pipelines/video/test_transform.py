import numpy as np
import pytest
import torch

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


@pytest.mark.parametrize("rehearse", [False, True])
def test_frames_before_channels_in_bfloat16(tmp_path, noise, rehearse):
    transform = VideoTransform(mean=(0.4, 0.5, 0.6), std=0.25, dtype="bfloat16", layout="BTCHW")
    rows = [row(noise[0], 0.2), row(noise[0], 0.12)]
    loader = loader_of(tmp_path, rows, rehearse, transform=transform, batch_size=2)
    exact = torch.from_numpy((noise[1][:5] / 255 - (0.4, 0.5, 0.6)) / 0.25).permute(0, 3, 1, 2)
    expected = torch.stack([exact, exact * (torch.arange(5) < 3).view(5, 1, 1, 1)]).bfloat16()
    video = next(iter(loader))[0]
    torch.testing.assert_close(video, expected, rtol=2**-7, atol=1e-6)
    assert (video == expected).float().mean() > 0.99  # Only a near tie may round the other way.


@pytest.mark.parametrize("layout", ["BTHWC", "BTCHW", "BCTHW"])
@pytest.mark.parametrize(
    ("crop", "dtype"), [((5, 7), "uint8"), ((5, 7), "float16"), ((6, 6), "uint8"), (4, "float32")]
)
def test_the_graph_pads_frames_of_any_size_in_bytes(tmp_path, noise, crop, dtype, layout):
    transform = VideoTransform(crop=crop, dtype=dtype, layout=layout)
    rows, lengths = [row(noise[0], 0.08), row(noise[0], 0.2), row(noise[0], 0.04)], [2, 5, 1]
    with loader_of(tmp_path, rows, True, transform=transform, batch_size=3) as loader:
        video = next(iter(loader))[0]
    assert video.dtype == getattr(torch, dtype) and video.is_contiguous()
    height, width = transform.crop
    frames = noise[1][:5, (72 - height) // 2 :, (80 - width) // 2 :][:, :height, :width]
    expected = np.stack([frames * (np.arange(5) < n).reshape(5, 1, 1, 1) for n in lengths])
    levels = video.numpy() if dtype == "uint8" else (video.float() * 255).round().numpy()
    np.testing.assert_array_equal(levels, expected.transpose([*map("BTHWC".index, layout)]))


def scaled_by_torch(frames, size):
    planes = torch.from_numpy(frames.copy()).permute(0, 3, 1, 2).float()
    scaled = torch.nn.functional.interpolate(planes, size, mode="bilinear", antialias=True)
    return scaled.permute(0, 2, 3, 1).numpy()


def assert_scaled_as_by_torch(folder, path, seconds):
    frames = straight_decode(path)[0]
    (luma,) = clips(
        loader_of(folder, [row(path, seconds)], transform=VideoTransform(grayscale=True))
    )
    height, width = frames.shape[1:3]
    for options, size in [
        ({"resize": (224, 224)}, (224, 224)),
        ({"resize": (60, 81)}, (60, 81)),
        ({"short_side": 100}, tuple(100 * side // min(height, width) for side in (height, width))),
    ]:
        for gray in False, True:
            transform = VideoTransform(grayscale=gray, **options)
            (clip,) = clips(loader_of(folder, [row(path, seconds)], transform=transform))
            expected = scaled_by_torch(luma if gray else frames[: len(clip)], size)
            assert clip.shape == expected.shape
            assert np.abs(clip - expected).mean() <= 2, (options, gray)


@pytest.mark.parametrize(
    "name", ["grid/bbaf2n.mpg", "video/nasa_13013_rotated.mp4", "video/test_non_zero_start.mp4"]
)
def test_real_footage_is_scaled_as_by_torch(tmp_path, real_data, name):
    assert_scaled_as_by_torch(tmp_path, real_data / name, 0.4)


def waves(size):
    """Smooth colours under fine stripes of light and dark, which would alias."""
    down, across = np.mgrid[: size[0], : size[1]]
    colours = np.stack([np.sin(down / 19), np.sin(across / 23), np.sin((down + across) / 31)], -1)
    return (128 + 60 * colours + 30 * np.sin(2.1 * across + 2.4 * down)[..., None]).astype(np.uint8)


@pytest.mark.parametrize(
    "kind",
    [
        {"colorspace": "ITU709"},
        {"color_range": 2, "rotation": 90},
        {"pix_fmt": "yuv422p10le", "rotation": 180},
        {"options": {"flags": "+ildct"}},
        {"codec": "libx264rgb", "pix_fmt": "rgb24", "rotation": 270},
    ],
    ids=str,
)
def test_any_kind_of_frame_is_scaled_as_by_torch(tmp_path, kind):
    path = write_video(tmp_path / "a.mp4", images=[waves((240, 416))] * 2, **kind)
    assert_scaled_as_by_torch(tmp_path, path, 0.08)


@pytest.mark.parametrize(
    "kind",
    [
        {"colorspace": "ITU709"},
        {"pix_fmt": "yuv444p", "rotation": 90},
        {"pix_fmt": "yuv422p", "color_range": 2, "rotation": 180},
        {"rotation": 270},
    ],
    ids=str,
)
def test_a_crop_of_a_large_frame_has_the_pixels_of_the_whole(tmp_path, kind):
    image = np.random.default_rng(0).integers(256, size=(298, 442, 3), dtype=np.uint8)
    path = write_video(tmp_path / "a.mp4", images=[image], **kind)
    (whole,) = straight_decode(path)[0]
    transform = VideoTransform(crop=(51, 70), horizontal_flip=True)
    loader = loader_of(tmp_path, [row(path, 0.04)] * 24, transform=transform, train=True)
    corners = np.lib.stride_tricks.sliding_window_view(whole, (1, 4, 3))[:, :, 0, 0]
    for (frame,) in clips(loader):
        found = [
            np.array_equal(view, whole[top : top + 51, left : left + 70])
            for view in (frame, frame[:, ::-1])
            for top, left in np.argwhere((corners == view[0, :4]).all((2, 3)))
        ]
        assert any(found)


@pytest.fixture(scope="module", params=[(None, 1), (90, 1), (None, 2), (90, 2)], ids=str)
def ramps(request, tmp_path_factory):
    """Upright it is 144x240, with the row in red and the column in green.

    At twice the size, each level takes two pixels, and frames are scaled before they become RGB.
    """
    rotation, zoom = request.param
    down, across = np.mgrid[: 144 * zoom, : 240 * zoom] // zoom
    image = np.stack([down + 8, across + 8, 0 * down + 128], -1).astype(np.uint8)
    images = [np.rot90(image, -1).copy() if rotation else image] * 2
    path = tmp_path_factory.mktemp("ramps") / "a.mp4"
    return write_video(path, images=images, rotation=rotation, options={"crf": "1"})


def region_of(frame):
    """(top, left, height, width) of the ramps, from a straight line through each."""
    sides = []
    for levels in frame[..., 0].mean(1), frame[..., 1].mean(0):
        length, start = np.polyfit((np.arange(len(levels)) + 0.5) / len(levels), levels, 1)
        sides.append((start - 7.5, length))
    return np.array(sides).T.flatten()


def test_a_random_resized_crop_keeps_to_its_area_and_shape(tmp_path, ramps):
    def regions(area, count=40, **options):
        transform = VideoTransform(crop=32, random_resized_crop=area, **options.pop("more", {}))
        got = clips(loader_of(tmp_path, [row(ramps, 0.08)] * count, transform=transform, **options))
        assert {clip.shape for clip in got} == {(2, 32, 32, 3)}
        assert all(np.abs(clip[0].astype(int) - clip[1]).max() <= 2 for clip in got)
        return np.array([region_of(clip[0]) for clip in got]).T

    top, left, height, width = drawn = regions((0.2, 0.6), train=True)
    areas, shapes = height * width / (144 * 240), width / height
    assert 0.19 < areas.min() < 0.25 and 0.55 < areas.max() < 0.61
    assert 0.73 < shapes.min() < 0.85 and 1.2 < shapes.max() < 1.36
    assert top.min() > -2 and (top + height).max() < 146 and np.ptp(left) > 100
    np.testing.assert_allclose(regions((1, 1), 1, train=True).T, [[0, 0, 144, 240]], atol=2)
    np.testing.assert_allclose(regions((0.2, 0.6), 1).T, [[0, 48, 144, 144]], atol=2)
    centre = regions((0.2, 0.6), 1, more={"short_side": 48})
    np.testing.assert_allclose(centre.T, [[24, 72, 96, 96]], atol=2)
    for _ in range(2):
        cached = regions((0.2, 0.6), train=True, cache_decoded=True)
        np.testing.assert_allclose(cached, drawn, atol=3)


@pytest.mark.parametrize(
    ("options", "train", "size"),
    [
        ({"short_side": 48, "crop": 32}, True, 48 * 80),
        ({"short_side": 48, "crop": 32}, False, 32 * 32),
        # A quarter of the area is at least 80.5 pixels high and wide, which must give 32.
        ({"random_resized_crop": (0.25, 1), "crop": 32}, True, 58 * 96),
    ],
)
def test_the_decoded_cache_keeps_what_augmentation_needs(tmp_path, ramps, options, train, size):
    options = {"transform": VideoTransform(**options), "train": train, "cache_decoded": True}
    rows, folder = [row(ramps, 0.08)], tmp_path / "cache"
    first, again = (clips(loader_of(tmp_path, rows, cache_dir=folder, **options)) for _ in "ab")
    (entry,) = folder.rglob("decoded-*")
    assert 0 < entry.stat().st_size - 2 * size * 3 < 200
    no_room = clips(loader_of(tmp_path, rows, cache_max_bytes=0, **options))
    assert np.array_equal(first, again) and np.array_equal(first, no_room)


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
            assert clip.dtype == np.uint8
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
        {"layout": "BHWCT"},
        {"short_side": 0},
        {"short_side": 8, "resize": 8},
        {"crop": 9, "short_side": 8},
        {"random_resized_crop": (0.5, 1)},
        {"random_resized_crop": (0.9, 0.5), "crop": 8},
        {"random_resized_crop": 0.5, "crop": 8},
        {"dtype": "float64"},
        {"grayscale": "yes"},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}="):
        VideoTransform(**options)
