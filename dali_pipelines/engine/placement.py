"""Which rank this process is, and which device and cores are its own."""

import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dali_pipelines.engine import running_trainer
from dali_pipelines.engine.options import Options
from python_ops import arguments

# What Lightning, Accelerate, DeepSpeed and NeMo call the dimensions of a device mesh.
_DATA_PARALLEL = ("data_parallel", "dp", "dp_replicate", "dp_shard")
_SAME_DATA = ("tensor_parallel", "tp", "cp", "pp")


def process_group_runs() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def data_parallel_ranks(mesh: Any) -> tuple[int, int]:
    """The rank and the world size over a `DeviceMesh`'s data-parallel dimensions."""
    names = mesh.mesh_dim_names or ()
    if not names or not {*names} <= {*_DATA_PARALLEL, *_SAME_DATA}:
        raise ValueError(
            f"the device mesh has the dimensions {names}, but only {_DATA_PARALLEL + _SAME_DATA} "
            "are known: pass the data-parallel global_rank and world_size"
        )
    rank, size = 0, 1
    for name, place, length in zip(names, mesh.get_coordinate(), mesh.shape, strict=True):
        if name in _DATA_PARALLEL:
            rank, size = rank * length + place, size * length
    return rank, size


def resolve_ranks(options: Options) -> tuple[int, int]:
    """The rank and the world size: as given, else from the process group, else the environment."""
    rank, world_size = options.global_rank, options.world_size
    if rank is not None and world_size:
        return rank, world_size
    if process_group_runs():
        found_rank: int | None = torch.distributed.get_rank()
        found_size = torch.distributed.get_world_size()
    else:
        found_rank, found_size = _variable("RANK"), _variable("WORLD_SIZE") or 1
    # NeMo passes global_rank=0 with world_size=0 to mean that neither is known.
    if rank is None or (world_size == 0 and rank == 0):
        rank = 0 if world_size == 1 else found_rank
    world_size = world_size or found_size
    if rank is None and world_size > 1:
        arguments.refuse(
            "global_rank", None, f"given, as nothing tells which of {world_size} this is"
        )
    if (rank or 0) >= world_size:
        arguments.refuse("global_rank", rank, f"below world_size={world_size}")
    return rank or 0, world_size


def resolve_device(name: str) -> torch.device:
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    if not count:
        raise RuntimeError(
            f"device={name!r}, but PyTorch {torch.__version__} finds no CUDA GPU. "
            "Use device='cpu', or run `dali-pipelines doctor` to see why."
        )
    index = torch.device(name).index if name != "auto" else None
    if index is None:
        local_rank = _variable("LOCAL_RANK") if name == "auto" else None
        index = choose_gpu(count, torch.cuda.current_device(), local_rank, _in_use)
    if index >= count:
        raise RuntimeError(f"device={name!r}, but PyTorch finds only {count} CUDA GPUs")
    return torch.device("cuda", index)


def choose_gpu(
    count: int, current: int, local_rank: int | None, in_use: Callable[[int], bool]
) -> int:
    """The current GPU if the program has set it, and else that of the local rank.

    GPU 0 is current until another is set. It counts as chosen if the process is using it, and not
    its local rank's.
    """
    # A launcher that shows each rank only its own GPU still numbers LOCAL_RANK from 0 up.
    if current or not local_rank or local_rank >= count:
        return current
    return 0 if in_use(0) and not in_use(local_rank) else local_rank


def _in_use(index: int) -> bool:
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)  # It has no public name.
    return bool(has_context and has_context(index))


def resolve_workers(asked: int | None, world_size: int) -> int:
    if asked is not None:
        return max(1, asked)
    tasks = _slurm_tasks(world_size)
    ranks = _local_ranks(world_size, tasks)
    mine, machine = len(os.sched_getaffinity(0)), os.cpu_count() or 1
    # A rank that SLURM pinned to its share of the cores does not divide them again.
    pinned = "SLURM_PROCID" in os.environ and (tasks or ranks) >= ranks and mine * ranks <= machine
    return max(1, int(min(mine if pinned else mine / ranks, _core_quota() / ranks)))


def _local_ranks(world_size: int, slurm_tasks: int | None) -> int:
    """How many ranks share this machine."""
    told = _variable("LOCAL_WORLD_SIZE") or _variable("OMPI_COMM_WORLD_LOCAL_SIZE")
    if told := told or running_trainer.devices_per_node():
        return told
    if slurm_tasks and slurm_tasks > 1:
        return slurm_tasks
    if _variable("LOCAL_RANK") is None:
        return 1
    # Lightning Fabric, for one, tells only the world size. No machine has more ranks than GPUs.
    gpus = torch.cuda.device_count()
    return min(_variable("WORLD_SIZE") or world_size, gpus if gpus > 1 else sys.maxsize)


def _slurm_tasks(world_size: int) -> int | None:
    """The tasks on this node, from a list such as "4(x2),3": 4 on two nodes, and 3 on the last."""
    names = ["SLURM_STEP_TASKS_PER_NODE"]
    # These say what was reserved. Without `srun`, one process may have it all to itself.
    if max(world_size, _variable("WORLD_SIZE") or 1) > 1 or _variable("SLURM_PROCID"):
        names += ["SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"]
    listed = next(filter(None, map(os.environ.get, names)), "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return counts[min(_variable("SLURM_NODEID") or 0, len(counts) - 1)] if counts else None


def _core_quota() -> float:
    """The cores that a container may use, which is often fewer than it sees."""
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        try:
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names)
            quota, period = map(int, text.split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return math.inf


def _variable(name: str) -> int | None:
    value = os.environ.get(name, "").strip()
    if value in ("", "-1"):
        return None
    if not value.isdecimal():
        arguments.refuse(f"the environment variable {name}", value, "a whole number")
    return int(value)
