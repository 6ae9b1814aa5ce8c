"""`fps` and `num_frames`, against a straight decode and the rule written out by hand."""

import math
from fractions import Fraction

import numpy as np
import pytest

from dali_pipelines import DataError, VideoTransform
from python_ops.media.video import decode, selection
from tests.support.compare import epoch
from tests.support.video import clips, loader_of, numbers, row, write_video

GOP = {"x264-params": "keyint=25:scenecut=0:bframes=3:b-adapt=0"}


@pytest.fixture(scope="module")
def ten(tmp_path_factory):
    """Ten seconds, with a keyframe in each."""
    return write_video(tmp_path_factory.mktemp("ten") / "a.mp4", 250, options=GOP)


def picked(folder, rows, **options):
    return [numbers(clip) for clip in clips(loader_of(folder, rows, **options))]


@pytest.mark.parametrize(
    ("offset", "duration", "options", "expected"),
    [
        (0, 1, {"fps": 5}, [0, 5, 10, 15, 20]),
        (1.02, 0.5, {"fps": 10}, [25, 28, 30, 33, 35]),
        (0, 0.1, {"fps": 50}, [0, 0, 1, 1, 2]),
        (0.3995, 0.01, {"fps": 1}, [10]),
        (9.5, 0.9, {"fps": 5}, [237, 242, 247]),
        (0, 0.4, {"fps": 5, "include_end_frame": True}, [0, 5, 10]),
        (2, 4, {"num_frames": 4}, [62, 87, 112, 137]),
        (0, 0.08, {"num_frames": 4}, [0, 0, 1, 1]),
        (9, 1.4, {"num_frames": 2}, [231, 243]),
        (8, None, {"num_frames": 2}, [212, 237]),
        (2, 4, {"num_frames": 4, "fps": 5}, [90, 95, 100, 105]),
        (2, 0.8, {"num_frames": 4, "fps": 5}, [50, 55, 60, 65]),
        (2, 0.5, {"num_frames": 4, "fps": 5}, [50, 55, 60]),
    ],
)
def test_the_rule(tmp_path, ten, offset, duration, options, expected):
    assert picked(tmp_path, [row(ten, duration, offset)], **options) == [expected]


def test_training_draws_a_point_in_each_part_and_a_start_for_the_window(tmp_path, ten):
    rows = [row(ten, 1.6, 2)] * 60
    parts = np.array(picked(tmp_path, rows, num_frames=4, train=True)) - 50
    for place, column in enumerate(parts.T):
        assert set(range(10)) <= set(column - 10 * place) <= set(range(11))  # 1 ms of slack
    assert len({tuple(np.diff(each)) for each in parts}) > 40
    windows = np.array(picked(tmp_path, rows, num_frames=6, fps=5, train=True))
    assert (np.diff(windows) == 5).all()
    assert set(range(50, 60)) <= set(windows[:, 0]) <= set(range(50, 61))


def test_gops_and_frames_that_are_not_needed_are_not_decoded(tmp_path, ten, monkeypatch):
    seen, plain = [], decode._check_whole

    def decode_again(clip, decoder, *counts):
        plain(clip, decoder, *counts)
        decoder.start(clip.packets, clip.ranks, clip.spare, [], 0)  # It then gives every frame.
        seen.extend(frame.rank for frame in iter(decoder.advance, None))

    monkeypatch.setattr(decode, "_check_whole", decode_again)
    assert picked(tmp_path, [row(ten, 10)], num_frames=2, num_workers=1, prefetch=1) == [[62, 187]]
    # Of each four frames, the last and the middle one are references.
    assert set(seen) == {start + n for start in (50, 175) for n in (0, 2, 4, 6, 8, 12)}


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.mpg"])
def test_a_long_row_is_read_in_pieces_and_gives_the_same(tmp_path, name, monkeypatch):
    path = write_video(tmp_path / name, 250, options=GOP)
    rows = [row(path, 10), row(path, 7.3, 1.01), row(path, None, 3), row(path, 6.4, 4)]
    ways = [{"num_frames": 5}, {"fps": 7}, {"fps": 10, "num_frames": 9}]
    ways = [way | {"train": True, "batch_size": 4} for way in ways]
    whole = [picked(tmp_path, rows, **way) for way in ways]
    monkeypatch.setattr(selection, "LONG_SECONDS", 3)
    monkeypatch.setattr(selection, "_SEEK_SECONDS", 1)
    assert [picked(tmp_path, rows, **way) for way in ways] == whole
    with pytest.raises(DataError, match="row ends at 20 s, but the video ends at 10 s"):
        picked(tmp_path, [row(path, 20)], fps=10, num_frames=2)


def test_a_window_of_a_long_row_reads_little_of_it(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", 600, rate=2, options={"g": "10"})
    sizes, plain = [], selection.cut_clips
    monkeypatch.setattr(
        selection,
        "cut_clips",
        lambda line, some: sizes.append(len(line.times)) or plain(line, some),
    )
    assert picked(tmp_path, [row(path, None)], fps=1, num_frames=4) == [[296, 298, 300, 302]]
    assert max(sizes) < 50


def test_an_hevc_frame_that_a_higher_layer_refers_to_is_decoded(tmp_path):
    options = {"x265-params": "log-level=none:pools=none:temporal-layers=3:keyint=40"}
    path = write_video(tmp_path / "a.mp4", 80, codec="libx265", options=options)
    (whole,) = clips(loader_of(tmp_path, [row(path, 3.2)]))
    (some,) = clips(loader_of(tmp_path, [row(path, 3.2)], fps=Fraction(25, 7)))
    np.testing.assert_array_equal(some, whole[::7])


def test_a_budget_counts_the_window_and_a_state_knows_it(tmp_path, ten):
    rows = [row(ten, 10)] * 6 + [row(ten, 1)] * 6
    options = {"max_batch_duration": 6, "fps": 4}
    loader = loader_of(tmp_path, rows, num_frames=8, **options)
    assert [batch[1].tolist() for batch in loader] == [[8] * 3, [8] * 3, [4] * 6]
    assert len(loader_of(tmp_path, rows, **options)) == 7
    with pytest.raises(ValueError, match="num_frames / fps was 2.0 and is None"):
        loader_of(tmp_path, rows, **options).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("way", [{"num_frames": 5}, {"fps": 10, "num_frames": 4}])
def test_resuming_and_worker_processes_give_the_same_draws(tmp_path, ten, way):
    transform = VideoTransform(crop=32, random_resized_crop=(0.3, 1), horizontal_flip=True)
    rows, options = [row(ten, 3, n) for n in range(6)], {"transform": transform, "train": True}
    first, second = (loader_of(tmp_path, rows, **options, **way) for _ in range(2))
    expected = epoch(first), epoch(first)
    assert expected[0] != expected[1]
    next(iter(second))
    with loader_of(tmp_path, rows, worker_type="process", num_workers=1, **options, **way) as third:
        third.load_state_dict(second.state_dict())
        assert (epoch(third), epoch(third)) == (expected[0][1:], expected[1])


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("way", [{"fps": 7}, {"num_frames": 5}, {"fps": 10, "num_frames": 4}])
def test_the_decoded_cache_does_not_freeze_the_draws(tmp_path, ten, way, train):
    transform = VideoTransform(short_side=48, crop=40, horizontal_flip=True)
    rows = [row(ten, 1.3, 0.51), row(ten, 1.4, 9)]
    options = {"transform": transform, "train": train, **way}
    plain = loader_of(tmp_path, rows, **options)
    cached = loader_of(tmp_path, rows, cache_decoded=True, **options)
    assert [epoch(cached) for _ in range(3)] == [epoch(plain) for _ in range(3)]
    assert cached.stats.decoded_by == {"cache": 2}


def test_max_sample_bytes_bounds_the_frames_that_are_kept(tmp_path, ten):
    options = {"transform": VideoTransform(resize=32), "num_frames": 8}
    for more in {}, {"cache_decoded": True, "train": True}:
        (clip,) = picked(
            tmp_path, [row(ten, 10)], max_sample_bytes=8 * 32 * 32 * 3, **options, **more
        )
        assert len(clip) == 8
    with pytest.raises(DataError, match="8 frames of 32x32.*max_sample_bytes"):
        picked(tmp_path, [row(ten, 10)], max_sample_bytes=8 * 32 * 32 * 3 - 1, **options)


@pytest.mark.parametrize(
    "options",
    [{"fps": 0}, {"fps": math.nan}, {"fps": "25"}, {"num_frames": 0}, {"num_frames": 10**9}],
)
def test_bad_arguments_are_named(tmp_path, ten, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}="):
        loader_of(tmp_path, [row(ten, 1)], **options)


@pytest.mark.parametrize("jitter", [0, 7])
@pytest.mark.parametrize("codec", ["libvpx", "libx264"])
def test_the_last_frame_of_a_file_without_a_rate_lasts_like_the_others(tmp_path, codec, jitter):
    """Browsers record such files. FFmpeg takes their clock for their rate."""
    ticks = [100 * n - jitter * (n % 3 == 1) for n in range(31)]
    path = write_video(tmp_path / "a.mkv", codec=codec, rate=1000, ticks=ticks)
    default_duration, void = b"\x23\xe3\x83\x83\x0f\x42\x40", b"\xec\x85" + bytes(5)
    assert path.read_bytes().count(default_duration) == 1
    path.write_bytes(path.read_bytes().replace(default_duration, void))
    assert picked(tmp_path, [row(path, None, 2.8)], fps=20) == [[28, 28, 29, 29, 30, 30]]
    assert picked(tmp_path, [row(path, 0.05, 3.05)]) == [[30]]
