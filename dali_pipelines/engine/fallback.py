"""How DALI is found to have gone wrong, and what is then said."""

import torch

from dali_pipelines.engine.graph_steps import Tensors
from python_ops.errors import summary


class DaliFailure(Exception):
    """A pipeline has given other values than it should, or none."""


def check_against_host(got: Tensors, wanted: Tensors, tolerance: float) -> None:
    """Values that were computed may be off by `tolerance`, and by their dtype's rounding."""
    for key, right in wanted.items():
        ours = got[key].cpu()
        if (ours.shape, ours.dtype) != (right.shape, right.dtype):
            found, usual = (f"{each.dtype} {list(each.shape)}" for each in (ours, right))
            raise DaliFailure(f"its {key!r} is {found}, but the CPU's is {usual}")
        # As bytes, NaN equals NaN, and every dtype can be compared.
        if torch.equal(*(each.reshape(-1).view(torch.uint8) for each in (ours, right))):
            continue
        rows = zip(ours, right, strict=True)  # One at a time, as each is compared in float32.
        if not (tolerance and all(_is_close(*pair, tolerance) for pair in rows)):
            raise DaliFailure(f"its {key!r} differs from the CPU's")


def _is_close(ours: torch.Tensor, right: torch.Tensor, tolerance: float) -> bool:
    rounding = 2 * torch.finfo(right.dtype).eps if right.is_floating_point() else 0
    return torch.allclose(ours.float(), right.float(), rounding, tolerance, equal_nan=True)


def cause_of(error: Exception) -> str:
    """DALI begins its messages with the lines of our own code that defined the operator."""
    text = str(error) if isinstance(error, DaliFailure) else summary(error)
    return text.rpartition("encountered:")[2].strip()[:600]
