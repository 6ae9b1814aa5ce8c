"""A loader's data arguments as rows of video or speech."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from dali_pipelines.engine.source import Source, as_sources
from python_ops import arguments
from python_ops.errors import Mismatch
from python_ops.plan.catalog import P
from python_ops.rows.catalog import MediaRows, index_rows
from python_ops.rows.columns import Schema
from python_ops.rows.frames import is_frame
from python_ops.rows.manifest import Layout, form_of
from python_ops.rows.webdataset import Measure
from python_ops.storage.files import Storage
from python_ops.storage.paths import expand

DATA = "manifest_filepath"


def row_sources(data: Any, tar_filepaths: Any, schema: Schema) -> list[Source]:
    """The sources that are used, each `spelled_out`."""
    sources = as_sources(DATA, data, tar_filepaths)
    return [spelled_out(source, schema) for source in sources if source.weight != 0]


def spelled_out(source: Source, schema: Schema) -> Source:
    """The source, with a list of files or dicts, a frame, or None as its `path`."""
    data = source.path
    if data is None or is_frame(data):
        return source
    if isinstance(data, Mapping) or hasattr(data, "columns"):  # Iterating would give its keys.
        wanted = "paths, a list of dicts, a pandas DataFrame or one split of a Hugging Face Dataset"
        arguments.refuse(DATA, f"a {type(data).__name__}", wanted)
    if isinstance(data, Iterable) and not isinstance(data, str | bytes | os.PathLike):
        data = list(data)
        if any(isinstance(item, Mapping) for item in data):
            return dataclasses.replace(source, path=data)
    paths = expand(DATA, data)
    if form_of(paths, schema) != "shards":
        return dataclasses.replace(source, path=paths)
    if source.tar_filepaths is not None:
        arguments.refuse("tar_filepaths", source.tar_filepaths, "None when the data is shards")
    return dataclasses.replace(source, path=None, tar_filepaths=paths)


def index_source(
    source: Source,
    storage: Storage,
    layout: Layout,
    bounds: tuple[float | None, float | None],
    has_budget: bool,
    measure: Measure,
) -> MediaRows:
    return index_rows(
        storage,
        [] if source.path is None else source.path,
        [] if source.tar_filepaths is None else expand("tar_filepaths", source.tar_filepaths),
        dict(source.tags or {}),
        layout,
        bounds=bounds,
        needs_durations=has_budget,
        measure=measure,
    )


def first_rows(index: Callable[[Source], P], max_utts: int) -> Callable[[Source], P]:
    """As `index`, but with only the first `max_utts` rows of all sources. 0 keeps all."""
    taken = 0

    def limited(source: Source) -> P:
        nonlocal taken
        part = index(source)
        if max_utts:
            part.keep(np.arange(min(part.count, max_utts - taken)))
        if source.weight is None:  # In a mix, each source has its own limit.
            taken += part.count
        return part

    return limited


def check_text_field(parts: Iterable[MediaRows]) -> None:
    """A mistyped name would leave every transcript empty."""
    named = [part for part in parts if part.count and part.layout.text_field != "text"]
    lacking = [part for part in named if part.lacks_text_field()]
    for part in lacking:
        name = part.layout.text_field
        cause = f"no row has text_field={name!r}; the fields are {part.field_names()}"
        error = Mismatch(part.name, "", cause)
        if len(lacking) == len(named):
            raise error
        warnings.warn(str(error), stacklevel=4)
