"""From the loader's sources to their indexes."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from dali_pipelines.engine.options import Options
from dali_pipelines.engine.placement import resolve_workers
from dali_pipelines.engine.source import Source
from python_ops import arguments
from python_ops.cuts.index.catalog import index_cuts
from python_ops.cuts.index.records import RecordMaker
from python_ops.cuts.lhotse.conversions import Conversion, SpeechRows
from python_ops.cuts.lhotse.inputs import is_endless
from python_ops.duplex.tokens.tokenizing import TokenRules
from python_ops.errors import Mismatch
from python_ops.storage.files import Storage
from python_ops.storage.paths import expand
from python_ops.storage.tables import Table


@dataclass(frozen=True, repr=False)
class ConvertedSource(Source):
    """A `Source` with the options that only `from_config` can set."""

    conversion: Conversion | None = None
    channel_field: str | None = None
    """The custom field in which each cut names the channel to take."""


def indexing_cores(settings: Options) -> int:
    """How many processes may index: as many as there are workers, or 1 with threads only."""
    if settings.worker_type == "thread":
        return 1
    workers = resolve_workers(settings.num_workers, settings.world_size or 1)
    return min(workers, len(os.sched_getaffinity(0)))


def index_source(source: Source, storage: Storage, common: RecordMaker, cores: int) -> Table:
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
    tags, field = dict(source.tags or {}), getattr(source, "channel_field", None)
    maker = replace(common, tags=tags, tars=tars, conversion=conversion, channel_field=field)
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


def check_contents(
    indexed: list[tuple[Source, Table]], maker: RecordMaker, rules: TokenRules
) -> None:
    """Raise or warn where the data and the options do not go together."""
    for source, table in indexed:
        if rules.s2s and table.columns["is_text"].any():
            raise Mismatch(source.label, "", "has texts, for which batch_format='s2s' has no place")
    if not maker.word_alignments:
        return
    if not any(table.notes.get("has_alignments") for _, table in indexed):
        warnings.warn("use_word_alignments is set, but no turn has a word alignment", stacklevel=4)
    elif not rules.places_words and not maker.windowing:
        warnings.warn(
            "use_word_alignments places no word without predict_user_text or window", stacklevel=4
        )
