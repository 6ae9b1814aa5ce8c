"""The video loader's data arguments as a catalog of rows, and those rows' labels."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dali_pipelines.engine.source import Source, as_sources, build_catalog
from dali_pipelines.video.buckets import Buckets
from python_ops import arguments
from python_ops.errors import Misfit, Mismatch
from python_ops.plan.catalog import Catalog
from python_ops.rows.frames import is_frame
from python_ops.storage.files import Storage
from python_ops.storage.paths import expand
from python_ops.video.catalog import VideoRows, index_video
from python_ops.video.labels import Labels, label_text
from python_ops.video.manifest import Layout, form_of

_DATA = "manifest_filepath"


def video_sources(data: Any, tar_filepaths: Any) -> list[Source]:
    """Each source that is used has as its `path` a list of files or dicts, a frame, or None."""
    sources = as_sources(_DATA, data, tar_filepaths)
    return [source if source.weight == 0 else _spelled_out(source) for source in sources]


def _spelled_out(source: Source) -> Source:
    data = source.path
    if data is None or is_frame(data):
        return source
    if isinstance(data, Mapping) or hasattr(data, "columns"):  # Iterating would give its keys.
        wanted = "paths, a list of dicts, a pandas DataFrame or one split of a Hugging Face Dataset"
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
    layout: Layout,
    bounds: tuple[float | None, float | None],
    max_utts: int,
    has_budget: bool,
    buckets: Buckets | None,
) -> Catalog[VideoRows]:
    taken = 0

    def index(source: Source) -> VideoRows:
        nonlocal taken
        part = index_video(
            storage,
            [] if source.path is None else source.path,
            [] if source.tar_filepaths is None else expand("tar_filepaths", source.tar_filepaths),
            dict(source.tags or {}),
            layout,
            bounds=bounds,
            needs_durations=has_budget,
        )
        if buckets:
            buckets.assign(part)
        if max_utts:
            part.keep(np.arange(min(part.count, max_utts - taken)))
        if source.weight is None:  # In a mix, each source has its own limit.
            taken += part.count
        return part

    catalog = build_catalog(sources, index)
    if buckets and not buckets.batch_sizes:
        raise Mismatch(sources[0].label, "", "has no sound row for which bucket gives a Bucket")
    if layout.text_field != "text":
        _check_text_field([part for part in catalog.sources if part.count], layout.text_field)
    return catalog


def _check_text_field(parts: list[VideoRows], name: str) -> None:
    """A mistyped name would leave every transcript empty."""
    lacking = [part for part in parts if part.lacks_text_field()]
    for part in lacking:
        cause = f"no row has text_field={name!r}; the fields are {part.field_names()}"
        error = Mismatch(part.name, "", cause)
        if len(lacking) == len(parts):
            raise error
        warnings.warn(str(error), stacklevel=4)


def labels_of(catalog: Catalog[VideoRows], field: Any, classes: Any) -> Labels | None:
    if field is None:
        if classes is not None:
            arguments.refuse("classes", classes, "left out, unless label_field is given")
        return None
    if not isinstance(field, str) or not field:
        arguments.refuse("label_field", field, "the name of a field")
    names, found = None if classes is None else _class_names(classes), set[str]()
    for part in (part for part in catalog.sources if part.count):
        # Rows that are filtered out count too, so that a filter does not renumber the classes.
        rows = part.unfiltered() if names is None else part
        own = {label_text(fields.get(field)) for fields in rows.all_described() if fields}
        if own == {None}:
            cause = f"no row has a whole number or a name in label_field={field!r}"
            raise Mismatch(part.name, "", f"{cause}; the fields are {part.field_names()}")
        found.update(filter(None, own))
    try:
        return Labels.of(field, found, names)
    except Misfit as why:
        raise Mismatch(", ".join(part.name for part in catalog.sources), "", str(why)) from None


def _class_names(classes: Any) -> list[str]:
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, str | set | Mapping)
    names = [label_text(np.asarray(name).tolist()) for name in classes] if is_ordered else []
    if not names or None in names or len(set(names)) < len(names):
        arguments.refuse("classes", classes, "a list of different names")
    return list(filter(None, names))
