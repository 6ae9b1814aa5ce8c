"""The saved form of a loader's position.

A position is an index into a plan, so version 1 also fixes how `python_ops.plan` orders batches and
how each catalog digests its rows.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from dali_pipelines.engine import migrations
from python_ops.plan.catalog import Catalog
from python_ops.plan.order import shares_of
from python_ops.plan.planner import Planner, PlanOptions

VERSION = 1


class Cursor(NamedTuple):
    epoch: int = 0
    position: int = 0
    """Batches of this epoch that all ranks together have had."""
    finished: bool = False


class _Saved(msgspec.Struct):
    epoch: int
    position: int
    finished: bool
    plan: dict[str, Any]
    world_size: int | None = None
    split_further: bool | msgspec.UnsetType = msgspec.UNSET
    """Whether the position counts batches that were split beyond `Planner.usual_count`."""


def identity(kind: str, catalog: Catalog, filters: Mapping, options: PlanOptions) -> dict[str, Any]:
    """Everything that decides which rows a position stands for."""
    return {
        "loader": kind,
        "rows": catalog.digest(),
        **filters,
        "weights": catalog.weights and shares_of(catalog.weights),
        "samples_per_epoch": options.samples_per_epoch or len(catalog),
        "seed": options.seed,
        "train": options.train,
        "shuffle": options.shuffle,
        "shuffle_n": options.shuffle_n,
        "shard_strategy": "replicate" if options.replicate else "scatter",
        "batch_size": options.batch_size,
        "max_batch_duration": options.max_batch_duration,
        "drop_last": options.drop_last,
    }


def save(
    cursor: Cursor, plan: dict[str, Any], planner: Planner, world_size: int | None
) -> dict[str, Any]:
    """`world_size` is recorded where the position holds for that size alone."""
    further = (cursor.position > 0 and planner.count > planner.usual_count) or msgspec.UNSET
    return {"version": VERSION, **msgspec.to_builtins(_Saved(*cursor, plan, world_size, further))}


def load(
    state: Any, plan: dict[str, Any], planner: Planner, catalog: Catalog
) -> tuple[Cursor, int | None]:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not a loader's state: pass what state_dict() returned")
    if state["version"] != VERSION:
        raise ValueError(
            f"the state has version {state['version']!r}, but this release reads version "
            f"{VERSION}: upgrade dali-pipelines"
        )
    try:
        saved = msgspec.convert(state, _Saved)
    except msgspec.ValidationError as error:
        raise ValueError(f"the state is damaged: {error}") from None
    if min(saved.epoch, saved.position) < 0:
        raise ValueError("the state is damaged: its epoch or position is negative")
    if (rows := saved.plan.get("rows")) != plan["rows"] and catalog.has_digest(str(rows)):
        plan = plan | {"rows": rows}
    differences = [
        f"{name} was {saved.plan.get(name)!r} and is {plan.get(name)!r}"
        for name in plan | saved.plan
        if saved.plan.get(name) != plan.get(name)
    ]
    if differences:
        raise ValueError("the state was saved by a different loader: " + "; ".join(differences))
    position = saved.position
    if not saved.split_further:
        position = migrations.split_position(planner, saved.epoch, position)
    return Cursor(saved.epoch, position, saved.finished), saved.world_size
