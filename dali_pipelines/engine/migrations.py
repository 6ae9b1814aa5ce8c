"""Reading states that release 0.1.0 saved. Each function undoes one difference."""

import math
from collections.abc import Mapping
from typing import Any

from python_ops.plan.order import shares_of
from python_ops.plan.planner import Planner


def split_position(planner: Planner, epoch: int, position: int) -> int:
    """A position that counts batches as they are before the split beyond `Planner.usual_count`."""
    return position and planner.position_after(position, epoch)


def has_old_mix(
    plan: Mapping[str, Any], weights: list[float] | None, joined: list[float] | None
) -> bool:
    """Whether a state of NeMo's `input_cfg` is of its entries without weights being `joined`, and
    not of their getting equal shares, as `weights` has it."""
    saved = plan.get("weights", ())
    return _same_mix(saved, joined) and not _same_mix(saved, weights)


def old_mix_warning(old: list[float] | None, weights: list[float] | None) -> str:
    now = "each cut once" if weights is None else f"the shares {shares_of(weights)}"
    return (
        "the state was saved when input_cfg was read otherwise, so this run keeps its old "
        f"mix ({'by size' if old is None else old}). A new run gives {now}, as NeMo does"
    )


def _same_mix(saved: Any, weights: list[float] | None) -> bool:
    """Whether a state's shares, which are rounded, are these weights."""
    if weights is None or not isinstance(saved, list):
        return saved is weights
    return len(saved) == len(weights) and all(
        isinstance(old, int | float) and math.isclose(old, new, rel_tol=1e-7)
        for old, new in zip(saved, shares_of(weights), strict=True)
    )
