"""The options that every loader takes."""

import os
import re
from dataclasses import dataclass, fields
from typing import Any, TypedDict

import torch

from python_ops import arguments
from python_ops.plan.planner import PlanOptions
from python_ops.storage.cache import DEFAULT_MAX_BYTES, Cache, default_folder
from python_ops.storage.files import Storage


class LoaderOptions(TypedDict, total=False):
    """The keyword arguments as callers give them. docs/loading.md describes each."""

    batch_size: int | None
    max_batch_duration: float | None
    train: bool
    shuffle: bool | None
    even_steps: bool | None
    seed: int
    drop_last: bool
    device: str | torch.device
    num_workers: int | None
    worker_type: str
    prefetch: int
    global_rank: int | None
    world_size: int | None
    on_error: str
    max_errors: int
    max_sample_bytes: int
    cache_dir: str | os.PathLike[str] | None
    cache_max_bytes: int
    cache_decoded: bool
    samples_per_epoch: int | None


@dataclass(kw_only=True)
class Options:
    batch_size: int | None = None
    max_batch_duration: float | None = None
    train: bool = True
    shuffle: bool | None = None
    even_steps: bool | None = None
    seed: int = 0
    drop_last: bool = False
    device: str = "auto"
    num_workers: int | None = None
    worker_type: str = "auto"
    prefetch: int = 2
    global_rank: int | None = None
    world_size: int | None = None
    on_error: str = "raise"
    max_errors: int = 100
    max_sample_bytes: int = 2 * 2**30
    cache_dir: str | None = None
    cache_max_bytes: int = DEFAULT_MAX_BYTES
    cache_decoded: bool = False
    samples_per_epoch: int | None = None

    @classmethod
    def of(cls, loader: str, given: Any) -> "Options":
        if unknown := set(given) - {field.name for field in fields(cls)}:
            raise TypeError(f"{loader}() got an unexpected keyword argument {min(unknown)!r}")
        return cls(**given)

    def __post_init__(self) -> None:
        for name in "shuffle", "even_steps":
            if getattr(self, name) is None:
                setattr(self, name, self.train)
        for name in "train", "shuffle", "even_steps", "drop_last", "cache_decoded":
            setattr(self, name, arguments.flag(name, getattr(self, name)))
        required = {"prefetch": 1, "max_errors": 0, "max_sample_bytes": 1, "cache_max_bytes": 0}
        optional = {
            "batch_size": 1,
            "samples_per_epoch": 1,
            "num_workers": 0,
            "global_rank": 0,
            "world_size": 0,
        }
        for name, least in (required | optional).items():
            if name in required or getattr(self, name) is not None:
                setattr(self, name, arguments.integer(name, getattr(self, name), least))
        self.seed = arguments.integer("seed", self.seed, None)
        if self.max_batch_duration is not None:
            budget = arguments.positive("max_batch_duration", self.max_batch_duration)
            self.max_batch_duration = budget
        elif self.batch_size is None:
            self.batch_size = 1
        if self.world_size and (self.global_rank or 0) >= self.world_size:
            arguments.refuse("global_rank", self.global_rank, f"below world_size={self.world_size}")
        self.device = checked_device("device", self.device)
        arguments.choice("on_error", self.on_error, ("raise", "skip"))
        arguments.choice("worker_type", self.worker_type, ("auto", "thread", "process"))
        folder = default_folder() if self.cache_dir is None else self.cache_dir
        self.cache_dir = os.path.abspath(os.path.expanduser(arguments.path("cache_dir", folder)))

    def plan(self, shuffle_n: int | None = None, shard_strategy: str = "scatter") -> PlanOptions:
        arguments.choice("shard_strategy", shard_strategy, ("scatter", "replicate"))
        return PlanOptions(
            batch_size=self.batch_size,
            max_batch_duration=self.max_batch_duration,
            train=self.train,
            shuffle=bool(self.shuffle),
            even_steps=bool(self.even_steps),
            drop_last=self.drop_last,
            seed=self.seed,
            samples_per_epoch=self.samples_per_epoch,
            shuffle_n=None if shuffle_n is None else arguments.integer("shuffle_n", shuffle_n),
            replicate=shard_strategy == "replicate",
        )

    def storage(self) -> Storage:
        return Storage(Cache(str(self.cache_dir), self.cache_max_bytes))


def checked_device(name: str, device: object) -> str:
    text = str(device) if isinstance(device, torch.device) else device
    if not isinstance(text, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", text):
        arguments.refuse(name, device, "'auto', 'cpu', 'cuda' or 'cuda:N'")
    return text
