"""`map`, `fields`, `pad` and `sample` on the three built-in loaders."""

import numpy as np
import pytest
import torch

from dali_pipelines import DataError, LidarLoader, Source, VideoTransform
from tests.support import duplex
from tests.support.compare import epoch
from tests.support.lidar import expected_sample, small_clip
from tests.support.video import loader_of, numbers, row, straight_decode, write_video

BOTH_WAYS = pytest.mark.parametrize("rehearse", [False, True])


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = write_video(tmp_path_factory.mktemp("video") / "a.mp4", size=(64, 96))
    return [
        row(path, 0.2, text="ab", speaker="ann", score=1, phones=[7, 8, 9]),
        row(path, 0.4, 1, text="c", speaker="bob", score=0.5, phones=[]),
    ]


@BOTH_WAYS
def test_video_as_a_dict_with_manifest_fields(tmp_path, rows, rehearse):
    options = {"fields": ["speaker", "score", "phones"], "pad": {"phones": -100}}
    (batch,) = loader_of(tmp_path, rows, rehearse, return_dict=True, batch_size=2, **options)
    (plain,) = loader_of(tmp_path, rows, return_sample_id=True, batch_size=2)
    for key, tensor in zip(
        ("video", "video_lens", "tokens", "token_lens", "sample_id"), plain, strict=True
    ):
        torch.testing.assert_close(batch.pop(key), tensor, rtol=0, atol=0)
    assert (batch["phones"].dtype, batch["phones_lens"].dtype) == (torch.int64, torch.int64)
    assert {k: v if isinstance(v, list) else v.tolist() for k, v in batch.items()} == {
        "text": ["ab", "c"],
        "speaker": ["ann", "bob"],
        "score": [1, 0.5],
        "phones": [[7, 8, 9], [-100] * 3],
        "phones_lens": [3, 0],
    }


@BOTH_WAYS
def test_map_sees_small_uint8_frames_and_lengths_are_taken_after_it(tmp_path, rows, rehearse):
    def thin(sample, rng):
        assert (sample["video"].dtype, sample["video"].shape[1:]) == (np.uint8, (32, 32, 1))
        return sample | {"video": sample["video"][::2], "tokens": [*sample["tokens"], 5]}

    transform = VideoTransform(resize=32, grayscale=True, mean=0.5, dtype="float32", layout="BCTHW")
    loader = loader_of(tmp_path, rows, rehearse, transform=transform, map=thin, batch_size=2)
    ((video, lengths, tokens, token_lens),) = loader
    frames = (video.movedim(1, -1) + 0.5) * 255
    assert [numbers(clip[:n]) for clip, n in zip(frames, lengths, strict=True)] == [
        [0, 2, 4],
        [25, 27, 29, 31, 33],
    ]
    assert (tokens.tolist(), token_lens.tolist()) == ([[0, 1, 5], [2, 5, 0]], [3, 2])
    assert not video[0, :, 3:].any() and (loader.stats.filled, loader.stats.padded) == (8, 2)


def test_masks_follow_map(tmp_path, rows):
    def halve(sample, rng):
        return sample | {
            "video": np.full((3, 40, 40, 3), 200, "u1") * (np.arange(40) % 2).astype("u1")[:, None]
        }

    transform = VideoTransform(spatial_masking=True)
    loader = loader_of(tmp_path, rows, transform=transform, map=halve, train=True, batch_size=2)
    assert next(iter(loader))[0].unique().tolist() == [0, 100, 200]


@pytest.mark.parametrize("gray", [False, True])
@pytest.mark.parametrize("size", [(30, 45), (100, 130)])
def test_resizing_is_antialiased_bilinear(tmp_path, gray, size):
    images = np.random.default_rng(0).integers(60, 200, (3, 72, 80, 3), dtype=np.uint8)
    path = write_video(tmp_path / "a.mp4", 3, images=list(images), rotation=90)
    whole = torch.from_numpy(straight_decode(path)[0]).float()
    whole = whole @ torch.tensor([[0.299], [0.587], [0.114]]) if gray else whole
    expected = torch.nn.functional.interpolate(
        whole.movedim(-1, 1), size, mode="bilinear", antialias=True
    )
    transform = VideoTransform(resize=size, grayscale=gray)
    ((video, *_),) = loader_of(tmp_path, [row(path, 0.12)], transform=transform)
    assert (video[0].movedim(-1, 1) - expected).abs().mean() < (2 if gray else 1)


def test_mistakes_with_video_fields_are_named(tmp_path, rows):
    for options, said in [
        ({"fields": ["speaker"]}, "return_dict=False"),
        ({"pad": {"phones": 0}}, "return_dict=False"),
        ({"fields": ["tokens"], "return_dict": True}, "'tokens', a key that the loader makes"),
        ({"map": lambda s, _: s, "decoder": "dali_decoder"}, "with map"),
    ]:
        with pytest.raises(ValueError, match=said):
            loader_of(tmp_path, rows, **options)
    for function, error, said in [
        (lambda s, _: s | {"x": 1}, ValueError, "needs return_dict=True"),
        (lambda s, _: s | {"video_lens": 1}, ValueError, "makes that key itself"),
        (lambda s, _: s | {"video": s["video"] / 255}, TypeError, "'video' as uint8.*float64"),
        (lambda s, _: s | {"video": s["video"][..., :1]}, ValueError, "3 channels"),
        (lambda s, _: None, TypeError, "map must return a dict"),
    ]:
        with pytest.raises(error, match=f"a.mp4.*line 1.*{said}"):
            list(loader_of(tmp_path, rows, map=function, on_error="skip"))


def test_an_absent_field_is_a_bad_sample(tmp_path, rows):
    mixed = [rows[0], {k: v for k, v in rows[1].items() if k != "speaker"}]
    loader = loader_of(tmp_path, mixed, fields=["speaker"], return_dict=True, on_error="skip")
    assert [batch["speaker"] for batch in loader] == [["ann"]]
    assert "line 2): has no field 'speaker'" in str(loader.stats.skipped[0])


@BOTH_WAYS
def test_duplex_puts_added_keys_beside_the_audio(tmp_path, rehearse):
    cuts = [
        duplex.make_cut(
            tmp_path / f"{n}.wav", duplex.speechlike(n), voice=np.full(3, n, "f4"), lang="en"
        )
        for n in (2, 3)
    ]
    (tmp_path / "t.txt").write_text("11 12\n")

    def shorten(sample, rng):
        return sample | {
            "source_audio": sample["source_audio"][:-100] * np.float64(2),
            "peaks": np.ones(len(sample["source_tokens"])),
        }

    sources = [Source(duplex.CutSet.from_cuts(cuts)), Source(tmp_path / "t.txt")]
    options = {"fields": ["voice", "lang"], "pad": {"peaks": np.nan}, "map": shorten}
    loader = duplex.loader_of(sources, batch_size=3, **options)
    loader._rehearse = rehearse
    (batch,), (plain,) = loader, duplex.loader_of(cuts, batch_size=2)
    data, before = batch["audio_data"], plain["audio_data"]
    assert data.keys() - before.keys() == {"voice", "lang", "peaks", "peaks_lens"}
    assert (data["voice"].tolist(), data["lang"]) == ([[2] * 3, [3] * 3], ["en", "en"])
    assert data["source_audio_lens"].tolist() == [31900, 47900]
    assert torch.equal(data["source_audio"][1], before["source_audio"][1, :-100] * 2)
    assert data["peaks"].isnan().sum(1).tolist() == [13, 0]
    assert {k: v.tolist() for k, v in batch["text_data"].items()} == {
        "text_tokens": [[11, 12]],
        "text_token_lens": [2],
    }
    with pytest.raises(DataError, match="cut .*has no field 'accent'"):
        list(duplex.loader_of(cuts, fields=["accent"]))


@BOTH_WAYS
@pytest.mark.parametrize("cache_decoded", [False, True])
def test_lidar_is_mapped_in_metres_and_takes_npz_members(tmp_path, rehearse, cache_decoded):
    clip = small_clip(sweeps=5)
    added = {
        "intensity": clip["hdmap"].astype("u2") + np.arange(5, dtype="u2")[:, None, None],
        "city": "Oslo",
        "stamps": np.arange(5.0),
        "lane": np.int32(2),
    }
    np.savez_compressed(tmp_path / "a.npz", **clip, **added)

    def near(sample, rng):
        sample["valid_mask"] &= sample["range_m"] < 20
        return sample | {"t5_text_mask": np.ones(512, "f4")}

    options = {"frames": 2, "fields": list(added), "map": near, "cache_decoded": cache_decoded}
    loader = LidarLoader([Source(tmp_path, tags={"year": 2020})], device="cpu", seed=1, **options)
    loader._rehearse = rehearse
    (batch,) = loader
    start = int(batch["window_start"])
    expected = expected_sample(
        clip | {"valid_mask": clip["valid_mask"] & (clip["range_m"] < 20)}, start, 2
    )
    np.testing.assert_allclose(batch["video"][0], expected["video"], atol=1e-6)
    np.testing.assert_array_equal(
        batch["intensity"][0].numpy(), added["intensity"][start:][:2], strict=True
    )
    assert start and (batch["city"], batch["year"]) == (["Oslo"], [2020])
    assert (batch["lane"].tolist(), batch["lane"].dtype) == ([2], torch.int32)
    assert batch["stamps"].tolist() == [[0, 1, 2, 3, 4]] and batch["t5_text_mask"].all()
    with pytest.raises(DataError, match="a.npz.*has no member weather"):
        list(LidarLoader(tmp_path, frames=2, fields=["weather"]))


def test_a_map_that_changes_nothing_changes_no_batch(kind, eleven):
    options = {"batch_size": 4, "pad": {}}
    same = kind.open(eleven, map=lambda sample, rng: sample, **options)
    assert epoch(same) == epoch(kind.open(eleven, map=None, **options))


def test_sample_is_what_epoch_0_loads(kind, eleven):
    loader = kind.open(eleven, seed=3)
    state = loader.state_dict()
    samples = [loader.sample(index) for index in range(11)]
    assert loader.state_dict() == state and kind.number(loader.sample(-1)) == 10
    for batch in loader:
        data, sample = kind.data(batch), samples[kind.ids(batch)[0]]
        assert data["shift"].tolist() == [sample["shift"]]
        key = "window_start" if str(kind) == "lidar" else kind.main
        np.testing.assert_array_equal(data[key][0], sample[key])
    assert len({sample["shift"] for sample in samples}) > 2
    with pytest.raises(IndexError, match="no sample 11"):
        loader.sample(11)
