"""The loader for the user's own data set."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import IterableDataset

from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.job import Job
from dali_pipelines.engine.kind import Kind
from dali_pipelines.engine.options import (
    DEFAULT_SAMPLE_BYTES,
    Device,
    OnError,
    Options,
    Path,
    WorkerType,
    documents_common_options,
)
from dali_pipelines.engine.signatures import suggests_options
from dali_pipelines.engine.source import Source, as_sources, build_catalog
from dali_pipelines.engine.stats import Stats
from python_ops import arguments
from python_ops.samples.loading import CollateFn, Map
from python_ops.samples.nesting import rebuilt
from python_ops.samples.sample import Sample
from python_ops.samples.user_dataset import UserDataset, UserRows
from python_ops.storage.cache import DEFAULT_MAX_BYTES


class Indexable(Protocol):
    """A data set as PyTorch's are."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class _UserKind(Kind):
    def __init__(self, dataset: UserDataset, measured: str | None) -> None:
        super().__init__(dataset, {}, {})
        self._measured = measured

    def batch(self, job: Job) -> Any:
        return rebuilt(job.samples[0].notes, job.collator.collate(job.samples), is_batch=True)

    def length(self, sample: Sample) -> int | None:
        return len(sample.fields[self._measured]) if self._measured else None


@documents_common_options
@suggests_options
class Loader(BaseLoader[Any, Stats]):
    """Batches of any data set, with bucketing, mixing, and resuming at any world size.

    A batch has the samples' shape, as from PyTorch's `default_collate`. Arrays and tensors are
    stacked, or padded if `pad` names them, and numbers become tensors, all on the device. Anything
    else becomes a list.
    docs/custom.md has the details.

    Args:
        dataset: An object with `__len__` and `__getitem__`. Or `Source`s of several, to join or
            mix.
        durations: One number for each sample, which `max_batch_duration` groups by. With `Source`s,
            a list of such lists.
    """

    def __init__(
        self,
        dataset: Indexable | Source | Sequence[Source],
        *,
        durations: ArrayLike | Sequence[ArrayLike] | None = None,
        batch_size: int | None = None,
        max_batch_duration: float | None = None,
        train: bool = True,
        shuffle: bool | None = None,
        even_steps: bool | None = None,
        seed: int = 0,
        drop_last: bool = False,
        samples_per_epoch: int | None = None,
        map: Map | None = None,
        collate_fn: CollateFn | None = None,
        fields: Sequence[str] | None = None,
        pad: Mapping[str, float] | None = None,
        device: Device = "auto",
        num_workers: int | None = None,
        worker_type: WorkerType = "auto",
        prefetch: int = 2,
        timeout: float | None = None,
        global_rank: int | None = None,
        world_size: int | None = None,
        on_error: OnError = "raise",
        max_errors: int = 100,
        max_sample_bytes: int = DEFAULT_SAMPLE_BYTES,
        cache_dir: Path | None = None,
        cache_max_bytes: int = DEFAULT_MAX_BYTES,
        cache_decoded: bool = False,
        index_dir: Path | None = None,
    ) -> None:
        options = Options.of(locals())
        if options.cache_decoded:
            arguments.refuse("cache_decoded", True, "False: it is for video and LiDAR")
        if options.index_dir:
            arguments.refuse("index_dir", index_dir, "None: it is for loaders of tar shards")
        if options.max_batch_duration and durations is None:
            arguments.refuse("durations", None, "given, as max_batch_duration groups by them")
        sources = as_sources("dataset", dataset)
        listed: Any = [None] * len(sources) if durations is None else durations
        if durations is not None and (isinstance(dataset, Source) or sources[0].path is dataset):
            listed = [durations]
        if not hasattr(listed, "__len__") or len(listed) != len(sources):
            raise ValueError(f"durations must hold one list for each of the {len(sources)} sources")
        parts = {}
        for number, (source, seconds) in enumerate(zip(sources, listed, strict=True)):
            name = source.label + f" of source {number}" * (len(sources) > 1)
            parts[number] = _part(source, name, seconds, options)
        kept = (parts[number] for number, source in enumerate(sources) if source.weight != 0)
        catalog = build_catalog(sources, lambda _: next(kept))
        thread_safe = options.worker_type == "thread"
        untouched = bool(options.collate_fn and not options.map)
        rows = UserDataset(
            catalog, options.fields, options.pad, options.max_sample_bytes, thread_safe, untouched
        )
        self._given = dataset
        super().__init__(_UserKind(rows, next(iter(options.pad), None)), options, options.plan())

    @property
    def dataset(self) -> Any:
        """The object that was given."""
        return self._given


def _part(source: Source, name: str, durations: Any, options: Options) -> UserRows:
    data = source.path
    if isinstance(data, IterableDataset):
        raise ValueError(
            f"dataset must be map-style, but {name} is an IterableDataset. Shuffling, ranks and "
            "resuming all need to load a sample by its number: give it __len__ and __getitem__"
        )
    if isinstance(data, str | bytes) or not (
        hasattr(data, "__len__") and hasattr(data, "__getitem__")
    ):
        raise ValueError(f"dataset must have __len__ and __getitem__, but is {name}")
    if source.tar_filepaths is not None:
        arguments.refuse("tar_filepaths", source.tar_filepaths, "None for a data set of your own")
    seconds = None if durations is None else _seconds(name, durations, len(data))
    # Without a budget they do not bear on the plan, so a saved state need not agree on them.
    planned = seconds if options.max_batch_duration else None
    return UserRows.of(data, name, dict(source.tags or {}), planned)


def _seconds(name: str, durations: Any, count: int) -> np.ndarray:
    try:
        seconds = np.asarray(durations).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"durations of {name} must be numbers: {error}") from None
    if seconds.shape != (count,):
        raise ValueError(f"durations has shape {seconds.shape}, but {name} has {count} samples")
    if len(wrong := np.flatnonzero(~(np.isfinite(seconds) & (seconds >= 0)))):
        place = int(wrong[0])
        arguments.refuse(f"durations[{place}]", seconds[place].item(), "a finite number, 0 or more")
    return seconds
