"""What the loaders of Lhotse cuts share: indexing their sources, padding arrays, and counting."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from dali_pipelines.engine.columns import Padding
from dali_pipelines.engine.options import Options
from dali_pipelines.engine.placement import resolve_workers
from dali_pipelines.engine.source import Source
from dali_pipelines.engine.stats import Stats
from python_ops import arguments
from python_ops.cuts.index.catalog import index_cuts
from python_ops.cuts.index.records import RecordMaker
from python_ops.cuts.lhotse.conversions import Conversion, SpeechRows
from python_ops.cuts.lhotse.inputs import is_endless
from python_ops.cuts.windows.excerpts import LeftOut
from python_ops.storage.files import Storage
from python_ops.storage.paths import expand
from python_ops.storage.tables import Table


@dataclass(frozen=True, repr=False)
class ConvertedSource(Source):
    """A `Source` with the options that only `from_config` can set."""

    conversion: Conversion | None = None
    channel_field: str | None = None
    """The custom field in which each cut names the channel to take."""
    text_field: str | None = None
    """For speech recognition, in place of the loader's."""
    lang_field: str | None = None
    is_rows: bool = False
    """Whether it is NeMo's manifest of utterances, and no cuts."""


def indexing_cores(settings: Options) -> int:
    """How many processes may index: as many as there are workers, or 1 with threads only."""
    if settings.worker_type == "thread":
        return 1
    workers = resolve_workers(settings.num_workers, settings.world_size or 1)
    return min(workers, len(os.sched_getaffinity(0)))


def index_cut_source(source: Source, storage: Storage, common: RecordMaker, cores: int) -> Table:
    """Index one source. `common` has the settings that all of the loader's sources share."""
    data, conversion = source.path, getattr(source, "conversion", None)
    tars = [] if source.tar_filepaths is None else expand("tar_filepaths", source.tar_filepaths)
    if tars and not isinstance(conversion, SpeechRows):
        arguments.refuse("tar_filepaths", source.tar_filepaths, "None: give cuts as a Shar folder")
    first = next(iter(data), "") if isinstance(data, list | tuple) else data
    if isinstance(source, ConvertedSource) and isinstance(data, Mapping):
        data = _shar_fields(data)
    elif isinstance(first, str | os.PathLike) or not isinstance(data, Iterable):
        data = expand("cuts", data)
    elif is_endless(data):
        raise ValueError("cuts repeats for ever: give a finite CutSet, and mix with Source weights")
    tags, channel = dict(source.tags or {}), getattr(source, "channel_field", None)
    maker = replace(common, tags=tags, tars=tars, conversion=conversion, channel_field=channel)
    return index_cuts(maker, storage, data, cores)


def _shar_fields(patterns: Mapping) -> list[dict[str, str]]:
    """Regroup a Shar's files from lists by field to a dict for each shard."""
    files = {field: expand(f"shar_path's {field}", paths) for field, paths in patterns.items()}
    counts = {field: len(paths) for field, paths in files.items()}
    if "cuts" not in files or len(set(counts.values())) > 1:
        raise ValueError(
            f"shar_path needs the field cuts, and as many files for every field, but has {counts}"
        )
    return [dict(zip(files, shard, strict=True)) for shard in zip(*files.values(), strict=True)]


def array_padding(time_axes: Mapping[str, int], settings: Options) -> dict[str, Padding]:
    """Temporal arrays are padded along time, with what `pad` says or else with 0."""
    for name in time_axes:
        if f"{name}_lens" in settings.fields:
            arguments.refuse("fields", settings.fields, f"without '{name}_lens', which is made")
    return {
        name: Padding(f"{name}_lens", settings.pad.get(name, 0), axis=axis)
        for name, axis in time_axes.items()
    }


@dataclass
class CutStats(Stats):
    """What is counted of the turns that cross the edge of a cut or a window."""

    advice: ClassVar[str]
    turns_left_out: int = 0
    """Turns without timed words that no window or cut holds whole. Their sound is silenced."""
    words_left_out: int = 0
    """The words of those turns."""
    left_out: Counter[LeftOut] = field(default_factory=Counter)
    """Those turns, by name. Two cuts may overlap one turn, which still counts once."""

    def add(self, batch: Stats) -> None:
        """Add a batch's counts, and warn of the epoch's first loss."""
        assert isinstance(batch, CutStats)
        new = [turn for turn in batch.left_out if turn not in self.left_out]
        batch.turns_left_out, batch.words_left_out = len(new), sum(turn.words for turn in new)
        super().add(batch)
        if new and self.turns_left_out == len(new):
            warnings.warn(
                f"{new[0].words} words of {new[0].name} are left out and silenced, and "
                f"stats.words_left_out counts all such words. {self.advice}",
                stacklevel=2,
            )
