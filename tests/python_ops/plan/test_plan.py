"""Properties of the plan, for any rows, options and world sizes."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from python_ops.plan.catalog import Catalog, SourceRows
from python_ops.plan.planner import Planner, PlanOptions
from python_ops.plan.steps import Steps, step_count

worlds = st.integers(1, 7)


def catalog_of(*durations, weights=None):
    parts = [SourceRows(count=len(d), digest="", durations=np.array(d, float)) for d in durations]
    return Catalog(parts, weights)


@st.composite
def planners(draw, **fixed):
    rng, grouped = np.random.default_rng(draw(st.integers(0, 999))), draw(st.booleans())
    parts = [
        SourceRows(
            count=count,
            digest="",
            durations=rng.uniform(0.5, 12, count),
            groups=rng.integers(2, size=count) if grouped else None,
            shards=np.arange(count) // 5,
        )
        for count in draw(st.lists(st.integers(1, 30), min_size=1, max_size=3))
    ]
    weights = rng.uniform(0.1, 1, len(parts)).tolist() if draw(st.booleans()) else None
    budget = draw(st.none() | st.floats(4, 40))
    options = {
        "max_batch_duration": budget,
        "batch_size": draw(st.integers(1, 6) | (st.none() if budget else st.nothing())),
        "samples_per_epoch": draw(st.none() | st.integers(1, 70)),
        "shuffle_n": draw(st.none() | st.integers(0, 9)),
        "seed": draw(st.integers(0, 9)),
        **{name: draw(st.booleans()) for name in ("train", "shuffle", "even_steps")},
    }
    planner = Planner(catalog := Catalog(parts, weights), PlanOptions(**options | fixed))
    planner.catalog = catalog
    return planner


def by_rank(planner, world, epoch=0, position=0):
    ranks = [Steps(planner, epoch, position, rank, world) for rank in range(world)]
    return [[steps.draws(step) for step in range(len(steps))] for steps in ranks]


def all_draws(ranks):
    return Counter(draw for batches in ranks for batch in batches for draw in batch)


@settings(max_examples=200)
@given(planners(), worlds, st.integers(0, 3))
def test_every_draw_comes_once_in_as_many_steps_as_len_says(planner, world, epoch):
    options, planned = planner.options, all_draws(by_rank(planner, 1, epoch))
    assert set(planned.values()) == {1}
    assert len(planned) == (options.samples_per_epoch or planner.rows)
    if not planner.order.mixed:
        assert sorted(draw.row for draw in planned) == list(range(planner.rows))
    ranks = by_rank(planner, world, epoch)
    steps, got = [len(batches) for batches in ranks], all_draws(ranks)
    assert steps == [step_count(planner, rank, world) for rank in range(world)]
    assert max(steps) - min(steps) <= (not options.even_steps)
    assert not planned - got
    if repeats := (got - planned).total():
        assert options.even_steps and repeats < world
        assert all(len(batches[-1]) == 1 for batches in ranks)


@settings(max_examples=200)
@given(planners(), worlds, st.integers(0, 3))
def test_batches_keep_their_limits_and_groups(planner, world, epoch):
    options, catalog = planner.options, planner.catalog
    for batch in (batch for batches in by_rank(planner, world, epoch) for batch in batches):
        rows = [draw.row for draw in batch]
        assert 1 <= len(rows) <= (options.batch_size or len(rows))
        if options.max_batch_duration and len(rows) > 1:
            padded = catalog.column("durations")[rows].max() * len(rows)
            assert padded <= options.max_batch_duration + 1e-6
        if (groups := catalog.column("groups")) is not None:
            assert len(set(groups[rows])) == 1


@given(planners(drop_last=True), worlds)
def test_drop_last_leaves_equal_steps_of_full_batches(planner, world):
    ranks, options = by_rank(planner, world), planner.options
    assert {len(batches) for batches in ranks} == {step_count(planner, 0, world)}
    assert not all_draws(ranks) - all_draws(by_rank(planner, 1))
    if not options.max_batch_duration:
        assert {len(batch) for batches in ranks for batch in batches} <= {options.batch_size}


@settings(max_examples=60)
@given(planners(), worlds, worlds)
def test_any_step_resumes_at_any_world_size(planner, before, after):
    planned, old = all_draws(by_rank(planner, 1, 1)), by_rank(planner, before, 1)
    for step in range(len(old[0])):
        position = Steps(planner, 1, 0, 0, before).position(step)
        assert by_rank(planner, before, 1, position) == [batches[step:] for batches in old]
        done, new = all_draws(b[:step] for b in old), by_rank(planner, after, 1, position)
        rest = all_draws(new)
        assert not done & rest and not planned - (done + rest)
        assert (done + rest - planned).total() <= (after - 1) * planner.options.even_steps
        assert len({len(batches) for batches in new}) == 1 or not planner.options.even_steps


@given(st.lists(st.tuples(st.integers(1, 20), st.floats(0.05, 1)), min_size=2, max_size=4))
def test_a_mix_keeps_its_shares_and_uses_each_source_up_before_repeating(sources):
    counts, weights = zip(*sources, strict=True)
    catalog = catalog_of(*([1] * count for count in counts), weights=weights)
    planner, uses = Planner(catalog, PlanOptions(samples_per_epoch=17)), np.zeros(sum(counts), int)
    for epoch in range(6):
        np.add.at(uses, [draw.row for draw in all_draws(by_rank(planner, 1, epoch))], 1)
        for own, weight in zip(np.split(uses, catalog.starts[1:-1]), weights, strict=True):
            assert np.ptp(own) <= 1
            assert abs(own.sum() - 17 * (epoch + 1) * weight / sum(weights)) < 1.5


def test_shuffle_n_keeps_reads_near_sequential():
    part = SourceRows(count=600, digest="", shards=np.arange(600) // 100)
    for window in 0, 20:
        (batches,) = by_rank(Planner(Catalog([part]), PlanOptions(shuffle_n=window)), 1)
        rows = np.array([batch[0].row for batch in batches])
        shards = [Counter(run // 100).most_common(1)[0][0] for run in rows.reshape(6, 100)]
        places = np.argsort(shards)[rows // 100] * 100 + rows % 100
        assert shards != sorted(shards)
        assert window / 2 <= np.abs(places - np.arange(600)).max() <= window


def test_bucketing_wastes_little_and_varies():
    durations = np.linspace(1, 15, 10_000)
    planner = Planner(catalog_of(durations), PlanOptions(batch_size=None, max_batch_duration=120))
    epochs = [
        [[draw.row for draw in batch] for batch in by_rank(planner, 1, epoch)[0]]
        for epoch in range(2)
    ]
    for batches in epochs:
        assert len(batches) <= 740
        assert durations.sum() / sum(durations[b].max() * len(b) for b in batches) >= 0.95
    first, second = ({frozenset(batch) for batch in batches} for batches in epochs)
    assert len(first & second) < 10


def test_the_order_is_pinned():
    """Stored states are positions in these orders."""

    def rows(**options):
        planner = Planner(catalog_of(range(1, 11)), PlanOptions(seed=3, **options))
        return [[draw.row for draw in batch] for batch in by_rank(planner, 1, 2)[0]]

    assert rows(batch_size=4) == [[1, 3, 7, 2], [5, 9, 8, 0], [4, 6]]
    assert rows(batch_size=None, max_batch_duration=20) == [[9, 8], [5, 4, 3], [7, 6], [2, 1, 0]]


@settings(max_examples=300)
@given(st.integers(1, 90), st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_validation_takes_even_steps_without_repeats_if_there_are_samples_enough(
    count, batch_size, world, even_steps
):
    options = PlanOptions(batch_size=batch_size, train=False, shuffle=False, even_steps=even_steps)
    ranks = by_rank(Planner(catalog_of([1] * count), options), world)
    steps = -(-count // (batch_size * world))
    batches = [own[step] for step in range(steps) for own in ranks if step < len(own)]
    in_turn = [draw.row for batch in batches for draw in batch]
    if count >= steps * world:
        assert [len(batches) for batches in ranks] == [steps] * world
    if count >= steps * world or not even_steps:
        assert in_turn == list(range(count))
    else:
        assert len(in_turn) == steps * world and in_turn[:count] == list(range(count))


SORTED = np.linspace(1, 15, 100_000)
IN_PART = {"batch_size": None, "max_batch_duration": 120, "samples_per_epoch": 1000}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", [{"shuffle": False}, {"shuffle_n": 10}], ids=str)
def test_no_epoch_outgrows_len_where_the_long_rows_come_late(order):
    durations = SORTED if "shuffle" in order else np.repeat([2.0] * 99 + [14.0], 1000)
    part = SourceRows(
        count=100_000, digest="", durations=durations, shards=np.arange(100_000) // 1000
    )
    planner, seen = Planner(Catalog([part]), PlanOptions(seed=0, **IN_PART, **order)), []
    assert planner.count > planner.usual_count
    for epoch in range(100):
        draws, starts, sizes = planner.batches(epoch)
        batches = [draws[start:][:size] for start, size in zip(starts, sizes, strict=True)]
        assert len(batches) == planner.count
        assert max(durations[batch].max() * len(batch) for batch in batches) <= 120
        seen += batches
    assert np.array_equal(np.sort(np.concatenate(seen)), np.arange(100_000))


def test_an_epoch_that_beats_the_odds_stretches_the_budget_and_says_so():
    planner = Planner(catalog_of(SORTED), PlanOptions(**IN_PART))
    planner.count = planner.usual_count = planner.count * 4 // 5
    with pytest.warns(UserWarning, match=r"exceed max_batch_duration by up to \d+%"):
        sizes = planner.batches(0).sizes
    assert (len(sizes), sizes.sum()) == (planner.count, 1000)
