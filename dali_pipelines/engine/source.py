"""One of several data sets that a loader joins or mixes."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dali_pipelines.engine.signatures import suggests_options
from python_ops import arguments
from python_ops.errors import Mismatch, redact
from python_ops.plan.catalog import Catalog, P


@suggests_options
@dataclass(frozen=True)
class Source:
    """A data set, for a list of them given to a loader in place of its data.

    Args:
        path: What the loader takes as its data: a manifest, a list of rows, cuts, a folder, a
            data set.
        weight: This source's share of the samples, relative to the others. Give it for all sources
            or for none; without weights the sources are joined.
        tar_filepaths: The shards that hold this source's files.
        tags: Fields to set on every sample, such as `task`, `lang` or `system_prompt`.
    """

    path: Any
    weight: float | None = None
    tar_filepaths: Any = None
    tags: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.weight is not None and arguments.number("weight", self.weight, 0):
            arguments.positive("weight", self.weight)
        if self.path is None and self.tar_filepaths is None:
            arguments.refuse("path", None, "given, unless tar_filepaths is")
        if self.tags is not None and not isinstance(self.tags, Mapping):
            arguments.refuse("tags", self.tags, "a mapping of field to value")

    @property
    def label(self) -> str:
        """What errors call it."""
        data = self.tar_filepaths if self.path is None else self.path
        data = data.get("cuts", data) if isinstance(data, dict) else data  # a Shar by its fields
        first = data[0] if isinstance(data, list | tuple) and data else data
        return os.fspath(first) if isinstance(first, str | os.PathLike) else type(data).__name__

    def __repr__(self) -> str:
        return redact(f"Source({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})")


Data = str | os.PathLike[str] | Source | Sequence[str | os.PathLike[str] | Source]
"""Paths, URLs, brace patterns and globs, or sources."""


def as_sources(name: str, data: Any, tar_filepaths: Any = None) -> list[Source]:
    """The loader's data argument as a list of sources."""
    items = [data] if isinstance(data, Source) else data
    if not (isinstance(items, list | tuple) and any(isinstance(item, Source) for item in items)):
        if data is None and tar_filepaths is None:
            arguments.refuse(name, data, "the data to load")
        return [Source(data, tar_filepaths=tar_filepaths)]
    if tar_filepaths is not None:
        arguments.refuse("tar_filepaths", tar_filepaths, "given on each Source, not on the loader")
    sources = [item if isinstance(item, Source) else Source(item) for item in items]
    weights = [source.weight for source in sources]
    if set(weights) != {None} and (None in weights or not any(weights)):
        arguments.refuse("weight", weights, "given for every Source or none, and not all 0")
    return sources


def build_catalog(sources: Iterable[Source], index: Callable[[Source], P]) -> Catalog[P]:
    """Index each source. One that is needed and has no rows is an error."""
    sources = [source for source in sources if source.weight != 0]
    parts = [index(source) for source in sources]
    weights = [source.weight for source in sources if source.weight]
    for source, part in zip(sources, parts, strict=True):
        if not part.count and (weights or not any(other.count for other in parts)):
            raise Mismatch(source.label, "", "has no samples, or none that pass the filters")
    return Catalog(parts, weights or None)
