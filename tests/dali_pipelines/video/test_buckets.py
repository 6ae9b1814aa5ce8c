"""Batches of one bucket each, and `cover`."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from dali_pipelines import Bucket, DataError, Source, VideoTextLoader, VideoTransform
from python_ops.plan.catalog import Catalog, SourceRows
from python_ops.plan.planner import Planner, PlanOptions
from tests.support.compare import epoch
from tests.support.video import numbers, paint, straight_frames, write_image, write_video

BUCKETS = {
    "image": Bucket(num_frames=1, size=(32, 32), batch_size=4),
    "wide": Bucket(num_frames=5, size=[24, 40], batch_size=2),
    "slow": Bucket(num_frames=3, size=16, batch_size=3, fps=5),
    "unwanted": None,
}
SHAPES = {"image": (1, 32, 32), "wide": (5, 24, 40), "slow": (3, 16, 16)}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buckets")
    image = write_image(folder / "a.png", paint(7, (50, 50)), "png", "rgb24")
    film, kinds = write_video(folder / "a.mp4", 25), [*BUCKETS, "image", "wide"] * 4
    return [{"path": image if kind == "image" else film, "kind": kind} for kind in kinds]


def loader(data, **options):
    usual = {"bucket": lambda row: BUCKETS[row["kind"]], "fields": ["kind"], "num_workers": 1}
    return VideoTextLoader(data, device="cpu", return_dict=True, **usual | options)


@pytest.mark.parametrize("options", [{}, {"cache_decoded": True}, {"rehearse": True}])
def test_a_batch_holds_one_bucket(rows, options):
    transform = VideoTransform(horizontal_flip=True, dtype="float32")
    ours = loader(rows, transform=transform, cache_decoded="cache_decoded" in options)
    ours._rehearse = "rehearse" in options
    for _ in range(2):
        batches = list(ours)
        for batch in batches:
            (kind,) = set(batch["kind"])
            assert batch["video"].shape[1:4] == SHAPES[kind]
        sizes = Counter((batch["kind"][0], len(batch["kind"])) for batch in batches)
        assert sizes == {("image", 4): 2, ("wide", 2): 4, ("slow", 3): 1, ("slow", 1): 1}
        assert sorted(torch.cat([b["sample_id"] for b in batches]).tolist()) == [*range(20)]
    assert len(ours) == 8 and ours.get_manifest_sample(3)["kind"] == "image"


def test_a_buckets_frames_are_those_of_the_loaders_options(rows):
    def frames(**options):
        ours = loader(rows, train=False, bucket=lambda row: square(row["kind"]), **options)
        return {batch["kind"][0]: numbers(batch["video"][0]) for batch in ours}

    def square(kind):
        return BUCKETS[kind] and BUCKETS[kind]._replace(size=32)

    assert frames() == {"image": [7], "wide": [2, 7, 12, 17, 22], "slow": [5, 10, 15]}
    assert frames(frame_stride=1) == {
        "image": [7],
        "wide": [10, 11, 12, 13, 14],
        "slow": [5, 10, 15],
    }


@pytest.mark.parametrize("decoder", ["dali_decoder", "dali_reader"])
def test_dalis_decoders_give_each_bucket_its_size(tmp_path, decoder):
    def bucket(row):
        return Bucket(num_frames=4, size=row["kind"], batch_size=2)

    film = write_video(tmp_path / "a.mp4", 20, codec="libvpx-vp9", size=(64, 96))
    rows = [{"path": film, "kind": size} for size in [(32, 32), (24, 48), (48, 16)] * 2]
    options = {"bucket": bucket, "frame_stride": 2}
    ours = loader(rows, decoder=decoder, **options)
    for got, wanted in zip(ours, loader(rows, **options), strict=True):
        assert (got["video"].float() - wanted["video"]).abs().mean() < 3
    assert ours.stats.decoded_by == {decoder: 6}


def mix(rows):
    return [Source(rows[:9], weight=3), Source(rows[9:], weight=1)]


@pytest.mark.parametrize("mixed", [False, True])
def test_ranks_take_equal_steps_and_resume_at_another_world_size(rows, mixed):
    def ranks(size):
        data = mix(rows) if mixed else rows
        return [loader(data, global_rank=rank, world_size=size) for rank in range(size)]

    def ids(batches):
        return sorted(n for batch in batches for n in batch["sample_id"].tolist())

    (alone,), before, after = ranks(1), ranks(2), ranks(3)
    early = [next(iter(each)) for each in before]
    for each in after:
        each.load_state_dict(before[0].state_dict())
    late = [list(each) for each in after]
    assert len(set(map(len, late))) == 1
    late = [batch for batches in late for batch in batches]
    everything, got = ids(alone), ids([*early, *late])
    repeats = sum(int(b["is_repeat"].sum()) for b in late if "is_repeat" in b)
    assert not Counter(everything) - Counter(got) and len(got) == len(everything) + repeats
    assert not mixed or sum(n < 8 for n in everything) == 15


def test_a_state_for_other_buckets_is_refused(rows):
    state = loader(rows).state_dict()
    for change in {"wide": BUCKETS["wide"]._replace(batch_size=3)}, {"slow": BUCKETS["wide"]}:
        with pytest.raises(ValueError, match="bucket was"):
            loader(rows, bucket=lambda row, c=change: (BUCKETS | c)[row["kind"]]).load_state_dict(
                state
            )


def test_a_broken_row_is_reported_and_a_failing_function_names_its_row(rows):
    with pytest.raises(DataError, match="row 0.*a dict is needed"):
        list(loader([5, *rows]))
    with pytest.raises(ValueError, match=r"a.mp4 \(row 1\): bucket failed .* KeyError: 'kind'"):
        loader([rows[0], {"path": rows[1]["path"]}])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch_size": 2}, "left out with bucket"),
        ({"num_frames": 2}, "left out with bucket"),
        ({"transform": VideoTransform(crop=8)}, "crop.* left out with bucket"),
        ({"bucket": lambda _: (1, 8, 1)}, "a Bucket or None is needed"),
        ({"bucket": lambda _: Bucket(1, (8, 0), 1)}, "size="),
        ({"bucket": lambda _: Bucket(1, 8, 0)}, "batch_size=0"),
        ({"bucket": lambda _: None}, "has no samples"),
    ],
)
def test_what_does_not_fit_buckets_is_refused(rows, options, cause):
    with pytest.raises(ValueError, match=cause):
        loader(rows, **options)


@pytest.mark.parametrize(("size", "scaled"), [((32, 32), (32, 53)), ((20, 100), (60, 100))])
def test_cover_scales_and_crops_at_the_centre_in_training_too(tmp_path, size, scaled):
    path = write_video(tmp_path / "a.mp4", 3, size=(48, 80), first=1234)
    frames = torch.from_numpy(np.stack(straight_frames(path))).permute(0, 3, 1, 2).float()
    frames = interpolate(frames, scaled, mode="bilinear", antialias=True).permute(0, 2, 3, 1)
    top, left = ((whole - part) // 2 for whole, part in zip(scaled, size, strict=True))
    ours = VideoTextLoader(path, transform=VideoTransform(cover=size), device="cpu")
    ((video, *_),) = ours
    assert (video[0] - frames[:, top : top + size[0], left : left + size[1]]).abs().mean() < 2
    assert epoch(ours) == epoch(ours)


@settings(max_examples=150)
@given(
    sources=st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=40), min_size=1, max_size=3),
    sizes=st.tuples(*[st.integers(1, 9)] * 4),
    length=st.none() | st.integers(1, 150),
    flags=st.tuples(*[st.booleans()] * 3),
)
def test_every_epoch_fits_len_with_each_draw_once(sources, sizes, length, flags):
    (weighted, shuffle, drop_last), groups = flags, np.concatenate(sources)
    parts = [SourceRows(count=len(each), digest="", groups=np.array(each)) for each in sources]
    catalog = Catalog(parts, [1, 2, 4][: len(parts)] if weighted else None)
    options = {"shuffle": shuffle, "drop_last": drop_last, "samples_per_epoch": length}
    planner = Planner(catalog, PlanOptions(batch_size=None, group_sizes=sizes, **options))
    for number in range(6):
        draws, starts, lengths = planner.batches(number)
        batches = [draws[start:][:size] for start, size in zip(starts, lengths, strict=True)]
        assert len(batches) == planner.count
        for batch in batches:
            (group,) = set(groups[batch % len(groups)])
            assert len(batch) == sizes[group] if drop_last else 0 < len(batch) <= sizes[group]
        every = [draw for batch in batches for draw in batch.tolist()]
        assert len(set(every)) == len(every) and (drop_last or len(every) == planner.order.length)


def test_a_mix_splits_few_batches_even_where_the_rows_lie_sorted():
    groups, sizes = np.repeat([0, 1, 2], [60_000, 30_000, 10_000]), (64, 8, 1)
    catalog = Catalog([SourceRows(count=len(groups), digest="", groups=groups)])
    options = PlanOptions(group_sizes=sizes, samples_per_epoch=10_000, shuffle=False)
    assert Planner(catalog, options).count <= 6000 / 64 + 3000 / 8 + 1000 + 4
