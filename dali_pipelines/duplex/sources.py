"""From the loader's sources to their indexes."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from dali_pipelines.engine.source import Source
from python_ops import arguments
from python_ops.duplex.catalog import Indexer
from python_ops.duplex.conversation import Roles
from python_ops.duplex.conversions import Conversion, SpeechRows
from python_ops.duplex.inputs import is_endless
from python_ops.errors import Mismatch
from python_ops.storage.files import Storage
from python_ops.storage.paths import expand
from python_ops.storage.tables import Table


@dataclass(frozen=True, repr=False)
class ConvertedSource(Source):
    """A source with what only `from_config` can ask for."""

    conversion: Conversion | None = None
    channel_field: str | None = None
    """The custom field in which each cut names the channel to take."""


def index_source(source: Source, storage: Storage, common: Indexer) -> Table:
    """`common` has the settings that all of the loader's sources share."""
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
    indexer = replace(common, tags=tags, tars=tars, conversion=conversion, channel_field=field)
    return indexer.index(storage, data)


def _shar_fields(patterns: Mapping) -> list[dict[str, str]]:
    """From the files of each field of a Shar, each shard's file for each field."""
    files = {field: expand(f"shar_path's {field}", paths) for field, paths in patterns.items()}
    counts = {field: len(paths) for field, paths in files.items()}
    if "cuts" not in files or len(set(counts.values())) > 1:
        raise ValueError(
            f"shar_path needs the field cuts, and as many files for every field, but has {counts}"
        )
    return [dict(zip(files, shard, strict=True)) for shard in zip(*files.values(), strict=True)]


def check_roles(roles: Roles, tables: list[Table], first: Source) -> None:
    if not any(table.notes.get("has_cuts") for table in tables):
        return
    speakers = sorted({name for table in tables for name in table.notes["speakers"]}, key=str)
    for name, wanted in ("input_roles", roles.user), ("output_roles", roles.agent):
        if set(wanted).isdisjoint(speakers):
            cause = f"{name}={list(wanted)} matches no speaker; the speakers found are {speakers}"
            raise Mismatch(first.label, "", cause)
    if others := [name for name in speakers if name not in roles.user + roles.agent]:
        warnings.warn(
            f"the turns of the speakers {others[:10]} are left out, as they are in neither "
            f"input_roles={list(roles.user)} nor output_roles={list(roles.agent)}",
            stacklevel=4,
        )
