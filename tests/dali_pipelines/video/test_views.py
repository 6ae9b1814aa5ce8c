"""Frames by count and by `pick`, and several views of one row."""

from fractions import Fraction

import numpy as np
import pytest
import soundfile
import torch

from dali_pipelines import DataError, VideoTextLoader, VideoTransform
from python_ops.media.video import decode
from tests.support.compare import epoch
from tests.support.video import numbers, row, straight_frames, write_video

WINDOW = {"num_frames": 4, "frame_stride": 3}


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("film") / "a.mp4", 50, options={"g": "10"})


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Noise, so that any shift of a crop shows."""
    images = np.random.default_rng(0).integers(0, 255, (30, 48, 80, 3), np.uint8)
    return write_video(tmp_path_factory.mktemp("wide") / "a.mp4", 30, images=list(images))


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """150 s at 5 fps."""
    path = tmp_path_factory.mktemp("long") / "a.mp4"
    return write_video(path, 750, rate=5, size=(16, 16), options={"g": "30"})


def loader(rows, **options):
    usual = {"batch_size": 99, "train": False, "device": "cpu", "return_dict": True}
    return VideoTextLoader(rows, **usual | options)


def batch_of(rows, **options):
    (batch,) = loader(rows, **options)
    return batch


def taken(rows, **options):
    batch = batch_of(rows, **options)
    return [numbers(c[:n]) for c, n in zip(batch["video"], batch["video_lens"], strict=True)]


@pytest.mark.parametrize("cached", [False, True])
def test_a_stride_counts_in_frames(film, cached):
    rows, options = [row(film, 2), row(film, 0.4, 1), row(film, 0.2, 1)], {"cache_decoded": cached}
    for _ in range(1 + cached):
        got = taken(rows, **WINDOW, **options)
        assert got == [[20, 23, 26, 29], [25, 28, 31, 34], [25, 28, 29, 29]]
    drawn = taken([row(film, 0.48, 1)] * 40, train=True, **WINDOW, **options)
    assert {tuple(each) for each in drawn} == {(n, n + 3, n + 6, n + 9) for n in (25, 26, 27)}


def test_max_frames_spreads_them_only_where_there_would_be_more(film):
    rows = [row(film, 2), row(film, 0.8), row(film, 0.12)]
    for train in False, True:
        got = taken(rows, fps=5, max_frames=4, train=train, shuffle=False)
        assert got == [[6, 18, 31, 43], [0, 5, 10, 15], [0]]
    assert taken(rows, max_frames=4) == [[6, 18, 31, 43], [2, 7, 12, 17], [0, 1, 2]]


@pytest.mark.parametrize("options", [{}, {"cache_decoded": True}, {"worker_type": "thread"}])
def test_pick_takes_any_frames_in_any_order(film, options):
    def pick(clip, _):
        assert (clip.fps, clip.size, clip.fields["folder"]) == (25, (64, 64), film.parent.name)
        np.testing.assert_allclose(clip.times, np.arange(10, 40) / 25)
        return torch.tensor(clip.fields["wanted"])

    wanted = [[29, 0, 7, 7, 3], [1, 1, 20], [5]]
    rows = [row(film, 1.2, 0.4, wanted=each) for each in wanted]
    for _ in range(2):
        assert taken(rows, pick=pick, **options) == [[10 + n for n in each] for each in wanted]
        batch = batch_of(rows, pick=pick, fields=["frame_times", "source_fps"], **options)
        assert batch["frame_times"][1].tolist() == pytest.approx([0.44, 0.44, 1.2, 0, 0])
        assert batch["frame_times_lens"].tolist() == [5, 3, 1]
        assert batch["source_fps"].tolist() == [25] * 3


def test_pick_draws_from_the_seed_and_the_epoch(film):
    options = {"pick": lambda clip, rng: rng.permutation(len(clip.times))[:6], "train": True}
    ours, same = (loader([row(film, 2)] * 3, **options) for _ in range(2))
    first, second = epoch(ours), epoch(ours)
    assert first != second and [epoch(same), epoch(same)] == [first, second]


@pytest.mark.parametrize("wrong", [[], [50], [-1], [0.5], 3, [[1]], None, ["1"], [True]])
def test_a_wrong_pick_is_a_bug_and_never_skipped(film, wrong):
    with pytest.raises(ValueError, match=r"a.mp4.*pick must return .* from 0 to 49"):
        batch_of([row(film, 2)], pick=lambda *_: wrong, on_error="skip", num_workers=0)


def test_dalis_decoder_leaves_frames_out_of_order_to_the_host(tmp_path):
    rows = [row(write_video(tmp_path / "a.webm", 20, codec="libvpx-vp9"), 0.8, wanted=[2, 9, 9])]
    rows.append(rows[0] | {"wanted": [9, 2, 4]})
    ours = loader(rows, pick=lambda clip, _: clip.fields["wanted"], decoder="dali_decoder")
    with pytest.warns(UserWarning, match="picked frames that are out of order"):
        (batch,) = ours
    assert list(map(numbers, batch["video"])) == [[2, 9, 9], [9, 2, 4]]
    assert ours.stats.decoded_by == {"dali_decoder": 1, "pyav": 1}


def test_a_long_row_is_counted_in_pieces(long):
    def ends(clip, _):
        np.testing.assert_allclose(clip.times, np.arange(50, 750) / 5)
        return [699, 0, 300, 299, 300]

    assert taken([row(long, None, 10)], pick=ends) == [[749, 50, 350, 349, 350]]
    assert taken([row(long, 130)], views=3, **WINDOW) == [
        [n, n + 3, n + 6, n + 9] for n in (0, 320, 640)
    ]
    got = taken([row(long, 150)], views=2, num_frames=3, fps=10)
    assert got == [[0, 0, 1], [748, 749, 749]]
    batch = batch_of([row(long, 150)], fps=1, max_frames=3, fields=["frame_times", "source_fps"])
    assert batch["frame_times"].tolist() == [[25, 75, 125]] and batch["source_fps"] == 5


@pytest.mark.parametrize(("name", "rate"), [("a.mkv", 30000 / 1001), ("a.mp4", 12.5)])
def test_the_sources_rate_and_size(tmp_path, name, rate):
    path = write_video(
        tmp_path / name, 9, rate=Fraction(rate).limit_denominator(1001), size=(48, 64)
    )
    options = {"transform": VideoTransform(resize=16), "fields": ["source_fps", "source_size"]}
    batch = batch_of(path, num_frames=2, **options)
    assert batch["source_fps"].item() == pytest.approx(rate)
    assert batch["source_size"].tolist() == [[48, 64]]


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_five_windows_of_three_crops(wide, worker_type):
    options = {"transform": VideoTransform(crop=(40, 48)), "worker_type": worker_type}
    batch = batch_of([row(wide, 1.2, text="a")] * 2, views=(5, 3), **WINDOW, **options)
    frames = np.stack(straight_frames(wide))
    expected = [
        frames[t : t + 10 : 3, 4:44, x : x + 48] for t in range(0, 21, 5) for x in (0, 16, 32)
    ]
    np.testing.assert_array_equal(batch["video"], expected * 2)
    assert batch["sample_id"].tolist() == [0] * 15 + [1] * 15
    assert (batch["view"].tolist(), batch["text"]) == ([*range(15)] * 2, ["a"] * 30)


def test_views_share_one_decode(wide, monkeypatch):
    opened, real = [], decode._open_decoder
    monkeypatch.setattr(decode, "_open_decoder", lambda packet: opened.append(1) or real(packet))
    regions = VideoTransform(crop=32, random_resized_crop=(0.2, 1))
    loader(wide, views=6, train=True, transform=regions, **WINDOW).sample(0)
    assert len(opened) == 1


@pytest.mark.parametrize(
    "shape",
    [
        {"short_side": 32, "crop": 32},
        {"cover": (40, 20)},
        {"crop": 32, "random_resized_crop": (0.5, 1)},
    ],
)
def test_the_middle_view_is_the_plain_sample(wide, shape):
    options = {"transform": VideoTransform(**shape), **WINDOW}
    views = batch_of(wide, views=(3, 3), **options)["video"]
    assert torch.equal(views[4], batch_of(wide, **options)["video"][0])
    assert len(views.flatten(1).unique(dim=0)) == 9


def test_training_views_are_independent_draws(wide):
    options = {"transform": VideoTransform(crop=32, horizontal_flip=True), "train": True, **WINDOW}
    rows, frames = [row(wide, 1.2)] * 8, np.stack(straight_frames(wide))
    batch, drawn = batch_of(rows, views=2, fields=["frame_times"], **options), set()
    assert torch.equal(batch["video"][::2], batch_of(rows, **options)["video"])
    for clip, times in zip(batch["video"].numpy(), batch["frame_times"], strict=True):
        source = frames[(times * 25).round().long()]
        (found,) = [
            (y, x, step)
            for y, x, step in np.ndindex(17, 49, 2)
            if np.array_equal(source[:, y : y + 32, x : x + 32][:, :, :: 1 - 2 * step], clip)
        ]
        drawn.add((times[0].item(), *found))
    assert len(drawn) == 16 and {each[-1] for each in drawn} == {0, 1}


@pytest.mark.parametrize("rehearse", [False, True])
def test_map_and_collate_fn_see_each_view(film, rehearse):
    def mark(sample, rng):
        return sample | {"seen": 10 * sample["view"] + len(sample["video"]), "draw": rng.random()}

    ours = loader([row(film, 2)] * 2, views=3, map=mark, **WINDOW)
    ours._rehearse = rehearse
    (batch,) = ours
    assert batch["seen"].tolist() == [4, 14, 24] * 2 and len(batch["draw"].unique()) == 6
    ours = loader(
        film, views=3, collate_fn=lambda each: [numbers(s["video"])[0] for s in each], **WINDOW
    )
    assert list(ours) == [[0, 20, 40]] and ours.stats.samples == 3


def test_a_bad_row_leaves_with_all_its_views(film):
    rows = [row(film, 2), row("gone.mp4", 2), row(film, 2)]
    with pytest.warns(UserWarning, match="bad sample"):
        batch = batch_of(rows, views=2, on_error="skip", worker_type="process", **WINDOW)
    assert batch["sample_id"].tolist() == [0, 0, 2, 2]
    with pytest.raises(DataError, match="12 frames .* max_sample_bytes"):
        batch_of(film, views=3, max_sample_bytes=5 * 64 * 64 * 3, **WINDOW)


def test_each_view_has_the_sound_of_its_frames(film, tmp_path):
    soundfile.write(tmp_path / "a.wav", ramp := np.arange(32000) / 32768, 16000)
    rows = [row(film, 2, audio_filepath=tmp_path / "a.wav")]
    audio = batch_of(rows, views=2, audio=True, **WINDOW)["audio"]
    np.testing.assert_allclose(audio, [ramp[:6400], ramp[-6400:]], atol=1e-6)


def test_evaluation_in_noise_is_the_same_in_every_epoch(film, tmp_path):
    for name, seed in ("a.wav", 0), ("babble.wav", 1):
        soundfile.write(tmp_path / name, np.random.default_rng(seed).normal(0, 0.1, 32000), 16000)
    cfg = {"use_noise_aug": True, "noise_aug_path": tmp_path / "babble.wav", "noise_prob": 1}
    cfg |= {"noise_min_snr": 0, "noise_max_snr": 0, "noise_prob_low_pass": 0}
    rows, options = [row(film, 1, audio_filepath=tmp_path / "a.wav")], {"audio": True}
    clean = batch_of(rows, audio_cfg=cfg, **options)["audio"]
    noisy = loader(rows, audio_cfg=cfg, augment=True, **options)
    (first,), (second,) = noisy, noisy
    assert torch.equal(first["audio"], second["audio"])
    assert (first["audio"] - clean).std() / clean.std() == pytest.approx(1, abs=0.1)
    quiet = batch_of(rows, audio_cfg=cfg, augment=False, train=True, **options)["audio"]
    assert torch.equal(quiet, clean)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"frame_stride": 2}, "given with num_frames"),
        (WINDOW | {"fps": 5}, "without fps"),
        ({"num_frames": 2, "max_frames": 4}, "None with num_frames"),
        ({"pick": max, "fps": 2}, "fps=2 .* left out with pick"),
        ({"pick": [1]}, "a function"),
        ({"views": 2}, "without num_frames"),
        ({"views": (1, 3)}, "has crop or cover"),
        ({"views": (2, 1), "train": True}, "one number in training"),
        ({"views": 0}, "at least 1"),
        (WINDOW | {"views": 2, "cache_decoded": True}, "False with views"),
        (WINDOW | {"views": 2, "decoder": "dali_reader"}, "with views"),
        ({"augment": True}, "without audio_cfg"),
    ],
)
def test_options_that_cannot_work_together_are_refused(film, options, cause):
    with pytest.raises(ValueError, match=cause):
        loader(film, **options)
