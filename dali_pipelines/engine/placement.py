"""Which rank this process is, and which device and cores are its own."""

import math
import os
from pathlib import Path

import torch

from dali_pipelines.engine.options import Options
from python_ops import arguments


def resolve_ranks(options: Options) -> tuple[int, int]:
    """The rank and the world size: as given, else from the process group, else the environment."""
    rank, world_size = options.global_rank, options.world_size
    if rank is not None and world_size:
        return rank, world_size
    if torch.distributed.is_available() and torch.distributed.is_initialized():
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
    index = torch.device(name).index if name != "auto" else _variable("LOCAL_RANK")
    # A launcher that shows each rank only its own GPU still numbers LOCAL_RANK from 0 up.
    if index is None or (name == "auto" and index >= count):
        index = torch.cuda.current_device()
    if index >= count:
        raise RuntimeError(f"device={name!r}, but PyTorch finds only {count} CUDA GPUs")
    return torch.device("cuda", index)


def resolve_workers(options: Options) -> int:
    if options.num_workers is not None:
        return max(1, options.num_workers)
    ranks = _variable("LOCAL_WORLD_SIZE") or 1
    mine, machine = len(os.sched_getaffinity(0)), os.cpu_count() or 1
    # A rank that its launcher pinned to its share of the cores does not divide them again.
    share = (
        mine if mine * ranks <= machine and _variable("SLURM_PROCID") is not None else mine / ranks
    )
    return max(1, int(min(share, _core_quota() / ranks)))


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
