"""The options that every loader takes."""

import dataclasses
import inspect
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
import torch

from dali_pipelines.engine.signatures import ClassT
from python_ops import arguments
from python_ops.plan.planner import PlanOptions
from python_ops.samples.loading import CollateFn, Map
from python_ops.storage.cache import DEFAULT_MAX_BYTES, Cache, default_folder
from python_ops.storage.files import Storage
from python_ops.storage.paths import absolute, is_remote
from python_ops.storage.remote import PATIENCE_SECONDS

Device = str | torch.device
WorkerType = Literal["auto", "thread", "process"]
OnError = Literal["raise", "skip"]
ShardStrategy = Literal["scatter", "replicate"]
Path = str | os.PathLike[str]
DEFAULT_SAMPLE_BYTES = 2 * 2**30
_MOST = {"prefetch": 10_000, "num_workers": 1024}  # Each takes memory before the first batch.


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options that every loader takes, checked. Each loader's signature spells them out.

    Args:
        batch_size: The most samples in one rank's batch. None is 1, or no limit under
            `max_batch_duration`.
        max_batch_duration: The most padded seconds (longest sample x count) in a batch. Samples of
            similar length are put together.
        train: False turns augmentation off, and gives the same batches every epoch.
        shuffle: None is as `train`.
        even_steps: Give every rank the same number of steps. None is as `train`.
        seed: With the epoch, it decides the order and all augmentation.
        drop_last: Drop the last step if a rank's batch would be short or missing.
        samples_per_epoch: An epoch's length, summed over ranks. None is all samples. At most
            100 million, or the number of samples if that is more.
        map: `map(sample, rng) -> sample`, the last step in the worker. `sample` is a dict of
            unpadded NumPy arrays and plain values, and `rng` a seeded `numpy.random.Generator`.
        collate_fn: `collate_fn(samples) -> batch`, in place of the loader's own collating. It runs
            in a worker, and the tensors in what it returns are moved to the device.
        fields: Further fields of the data to put into each sample. An absent one is a bad sample.
        pad: For added arrays that differ in length, the value to pad their first axis with. Each
            also gives `<name>_lens`.
        device: "cpu", "cuda", "cuda:N", or "auto" for this rank's GPU if there is one.
        num_workers: None is this rank's share of the cores. 0 counts as 1, but your own code then
            runs on the calling thread, as in a `DataLoader`.
        worker_type: "auto" is "process" for your own data set, `map` or `collate_fn`, and from 2
            workers and 64 samples on. Else it is "thread".
        prefetch: The batches to make ahead.
        timeout: The seconds to wait for one batch. Then a `TimeoutError` names what is loading.
            Also how long a server that throttles or fails is waited for: with None, ten minutes.
        global_rank: None looks it up in `torch.distributed`, else in the environment.
        world_size: Likewise.
        on_error: "raise" a `DataError` for a bad sample, or "skip" it. A fault of the machine or
            the network is never skipped.
        max_errors: The most samples to skip, for each rank and epoch.
        max_sample_bytes: A sample that would decode to more is a bad sample.
        cache_dir: For indexes, downloads and decoded samples. None is `~/.cache/dali-pipelines`.
        cache_max_bytes: The size of that cache.
        cache_decoded: Keep decoded video and LiDAR samples there.
        index_dir: Where `dali-pipelines index --index-dir` has put the shards' index. One that lies
            beside the shards is found without it.
    """

    batch_size: int | None = None
    max_batch_duration: float | None = None
    train: bool = True
    shuffle: bool | None = None
    even_steps: bool | None = None
    seed: int = 0
    drop_last: bool = False
    samples_per_epoch: int | None = None
    map: Map | None = None
    collate_fn: CollateFn | None = None
    fields: tuple[str, ...] = ()
    pad: Mapping[str, float] = dataclasses.field(default_factory=dict)
    device: str = "auto"
    num_workers: int | None = None
    worker_type: WorkerType = "auto"
    prefetch: int = 2
    timeout: float | None = None
    global_rank: int | None = None
    world_size: int | None = None
    on_error: OnError = "raise"
    max_errors: int = 100
    max_sample_bytes: int = DEFAULT_SAMPLE_BYTES
    cache_dir: str | None = None
    cache_max_bytes: int = DEFAULT_MAX_BYTES
    cache_decoded: bool = False
    index_dir: str | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        """From all the arguments of a loader's constructor."""
        return cls(**{field.name: given[field.name] for field in dataclasses.fields(cls)})

    def __post_init__(self) -> None:
        keep = partial(object.__setattr__, self)
        for name in "train", "shuffle", "even_steps", "drop_last", "cache_decoded":
            as_train = name in ("shuffle", "even_steps") and getattr(self, name) is None
            keep(name, self.train if as_train else arguments.flag(name, getattr(self, name)))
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
                keep(name, arguments.integer(name, getattr(self, name), least, _MOST.get(name)))
        keep("seed", arguments.integer("seed", self.seed, None))
        for name in "max_batch_duration", "timeout":
            if getattr(self, name) is not None:
                keep(name, arguments.positive(name, getattr(self, name)))
        if self.max_batch_duration is None and self.batch_size is None:
            keep("batch_size", 1)
        if self.world_size and (self.global_rank or 0) >= self.world_size:
            arguments.refuse("global_rank", self.global_rank, f"below world_size={self.world_size}")
        keep("device", checked_device("device", self.device))
        arguments.choice("on_error", self.on_error, get_args(OnError))
        arguments.choice("worker_type", self.worker_type, get_args(WorkerType))
        folder = default_folder() if self.cache_dir is None else self.cache_dir
        keep("cache_dir", os.path.abspath(os.path.expanduser(arguments.path("cache_dir", folder))))
        if self.index_dir is not None:
            keep("index_dir", absolute(given := arguments.path("index_dir", self.index_dir)))
            if not (is_remote(given) or os.path.isdir(str(self.index_dir))):
                arguments.refuse("index_dir", given, "a folder that exists")
        if not (self.map is None or callable(self.map)):
            arguments.refuse("map", self.map, "a function of a sample and a random generator")
        keep("fields", _names(self.fields))
        keep("pad", _fills(self.pad))
        if not (self.collate_fn is None or callable(self.collate_fn)):
            arguments.refuse("collate_fn", self.collate_fn, "a function of a list of samples")
        if self.collate_fn and self.pad:
            arguments.refuse("pad", self.pad, "None with collate_fn, which does its own padding")

    def plan(self, shuffle_n: int | None = None, shard_strategy: str = "scatter") -> PlanOptions:
        arguments.choice("shard_strategy", shard_strategy, get_args(ShardStrategy))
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

    def storage(self, encoding: str = "utf-8") -> Storage:
        patience = PATIENCE_SECONDS
        if self.timeout:  # A little less, so that the error with the server's reason comes first.
            patience = self.timeout - min(self.timeout / 10, 5)
        cache = Cache(str(self.cache_dir), self.cache_max_bytes)
        return Storage(cache, patience, encoding=encoding, index_dir=self.index_dir)


def documents_common_options(cls: ClassT) -> ClassT:
    """Continue the "Args" that end a loader's docstring with those that all loaders take."""
    common = inspect.cleandoc(Options.__doc__ or "").partition("Args:\n")[2]
    cls.__doc__ = f"{inspect.cleandoc(cls.__doc__ or '')}\n{common}"
    return cls


def _names(fields: Any) -> tuple[str, ...]:
    listed = [] if fields is None else [fields] if isinstance(fields, str) else fields
    names = list(listed) if isinstance(listed, Iterable) else [listed]
    if not all(isinstance(name, str) for name in names):
        arguments.refuse("fields", fields, "a list of names")
    return tuple(dict.fromkeys(map(str, names)))


def _fills(pad: Any) -> dict[str, Any]:
    fills = {} if pad is None else pad
    if not isinstance(fills, Mapping) or not all(
        isinstance(name, str) and isinstance(fill, numbers.Real | np.bool_)
        for name, fill in fills.items()
    ):
        arguments.refuse("pad", pad, "a mapping of name to the number to pad with")
    return dict(fills)


def checked_device(name: str, device: object) -> str:
    text = str(device) if isinstance(device, torch.device) else device
    if not isinstance(text, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", text):
        arguments.refuse(name, device, "'auto', 'cpu', 'cuda' or 'cuda:N'")
    return text
