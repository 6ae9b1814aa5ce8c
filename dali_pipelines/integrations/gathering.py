"""`gather_for_metrics` for batches whose size differs from rank to rank.

Accelerate's own needs equal batches, and drops repeats only from the end of the last one.
"""

from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply

from dali_pipelines.engine.epoch import Epoch
from dali_pipelines.integrations.interface import Handle

_REPEAT = -1


def gather_once(accelerator: Accelerator, data: Any, as_objects: bool, epoch: Epoch) -> Any:
    """All processes' `data` for the newest batch of `epoch`, joined, and each batch's only once."""
    if not as_objects:
        try:
            recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
        except TypeError:
            as_objects = True
    rank = _REPEAT if epoch.repeated else Handle(epoch.loader).ranks[0]
    if not as_objects:
        return recursively_apply(lambda tensor: _rows(accelerator, tensor, rank), data)
    if accelerator.num_processes == 1:
        return [] if epoch.repeated else data
    ranks, lists = zip(*gather_object([(rank, data)]), strict=True)
    return [item for process in _counted(ranks) for item in lists[process]]


def _counted(ranks: Any) -> list[int]:
    """One process for each rank with new samples. Under tensor parallelism several share a rank."""
    return [ranks.index(rank) for rank in sorted(set(ranks) - {_REPEAT})]


def _rows(accelerator: Accelerator, tensor: torch.Tensor, rank: int) -> torch.Tensor:
    rows = torch.atleast_1d(tensor)
    told = accelerator.gather(torch.tensor([[rank, *rows.shape]], device=accelerator.device))
    ranks, shapes = told[:, 0].tolist(), told[:, 1:].tolist()
    if any(shape[1:] != shapes[0][1:] for shape in shapes):
        raise ValueError(
            f"the ranks' tensors have the shapes {shapes}, which may differ only in the first "
            "dimension: pad them with accelerator.pad_across_processes"
        )
    most = max(1, *(shape[0] for shape in shapes))
    padded = rows.new_zeros((most, *rows.shape[1:]))
    padded[: len(rows)] = rows
    pieces = accelerator.gather(padded).split(most)
    return torch.cat([padded[:0], *(pieces[p][: shapes[p][0]] for p in _counted(ranks))])
