"""The video loader's data arguments as a catalog of rows, and those rows' labels."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dali_pipelines.common.rows import check_text_field, first_rows, index_source
from dali_pipelines.engine.source import Source, build_catalog
from dali_pipelines.video.buckets import Buckets
from python_ops import arguments
from python_ops.errors import Misfit, Mismatch
from python_ops.plan.catalog import Catalog
from python_ops.rows.catalog import MediaRows
from python_ops.rows.manifest import Layout
from python_ops.storage.files import Storage
from python_ops.video.labels import Labels, label_text
from python_ops.video.schema import video_seconds


def video_catalog(
    sources: list[Source],
    storage: Storage,
    layout: Layout,
    bounds: tuple[float | None, float | None],
    max_utts: int,
    has_budget: bool,
    buckets: Buckets | None,
) -> Catalog[MediaRows]:
    def index(source: Source) -> MediaRows:
        part = index_source(source, storage, layout, bounds, has_budget, video_seconds)
        if buckets:
            buckets.assign(part)
        return part

    catalog = build_catalog(sources, first_rows(index, max_utts))
    if buckets and not buckets.batch_sizes:
        raise Mismatch(sources[0].label, "", "has no sound row for which bucket gives a Bucket")
    check_text_field(catalog.sources)
    return catalog


def labels_of(catalog: Catalog[MediaRows], field: Any, classes: Any) -> Labels | None:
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
