"""The video loader's data arguments as a catalog of rows."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from dali_pipelines.engine.source import Source, as_sources, build_catalog
from python_ops import arguments
from python_ops.errors import Mismatch
from python_ops.plan.catalog import Catalog
from python_ops.storage.files import Storage
from python_ops.storage.paths import expand
from python_ops.video.catalog import VideoRows, index_video
from python_ops.video.manifest import form_of

_DATA = "manifest_filepath"


def video_sources(data: Any, tar_filepaths: Any) -> list[Source]:
    """Each source that is used has as its `path` a list of files, a list of dicts, or None."""
    sources = as_sources(_DATA, data, tar_filepaths)
    return [source if source.weight == 0 else _spelled_out(source) for source in sources]


def _spelled_out(source: Source) -> Source:
    data = source.path
    if data is None:
        return source
    if isinstance(data, Mapping) or hasattr(data, "columns"):  # Iterating would give its keys.
        wanted = "paths or a list of dicts, such as a DataFrame's to_dict('records')"
        arguments.refuse(_DATA, f"a {type(data).__name__}", wanted)
    if isinstance(data, Iterable) and not isinstance(data, str | bytes | os.PathLike):
        data = list(data)
        if any(isinstance(item, Mapping) for item in data):
            return dataclasses.replace(source, path=data)
    paths = expand(_DATA, data)
    if form_of(paths) != "shards":
        return dataclasses.replace(source, path=paths)
    if source.tar_filepaths is not None:
        arguments.refuse("tar_filepaths", source.tar_filepaths, "None when the data is shards")
    return dataclasses.replace(source, path=None, tar_filepaths=paths)


def video_catalog(
    sources: list[Source],
    storage: Storage,
    bounds: tuple[float | None, float | None],
    max_utts: int,
    has_budget: bool,
    text_field: str,
) -> Catalog[VideoRows]:
    if not isinstance(text_field, str) or not text_field:
        arguments.refuse("text_field", text_field, "the name of a field")
    taken = 0

    def index(source: Source) -> VideoRows:
        nonlocal taken
        part = index_video(
            storage,
            source.path or [],
            [] if source.tar_filepaths is None else expand("tar_filepaths", source.tar_filepaths),
            dict(source.tags or {}),
            bounds=bounds,
            most=max_utts - taken if max_utts else None,
            needs_durations=has_budget,
            text_field=text_field,
        )
        if source.weight is None:  # In a mix, each source has its own limit.
            taken += part.count
        return part

    catalog = build_catalog(sources, index)
    if text_field != "text":
        _check_text_field([part for part in catalog.sources if part.count], text_field)
    return catalog


def _check_text_field(parts: list[VideoRows], name: str) -> None:
    """A mistyped name would leave every transcript empty."""
    lacking = [part for part in parts if part.lacks_text_field()]
    for part in lacking:
        cause = f"no row has text_field={name!r}; the fields are {part.field_names()}"
        error = Mismatch((part.manifests or part.tars)[0], "", cause)
        if len(lacking) == len(parts):
            raise error
        warnings.warn(str(error), stacklevel=4)
