"""The video loader's data arguments as a catalog of rows."""

from typing import Any

from dali_pipelines.engine.source import Source, as_sources, build_catalog
from python_ops.plan.catalog import Catalog
from python_ops.storage.files import Storage
from python_ops.storage.paths import expand
from python_ops.video.catalog import VideoPart, index_video


def video_sources(data: Any, tar_filepaths: Any) -> list[Source]:
    return as_sources("manifest_filepath", data, tar_filepaths)


def video_catalog(
    sources: list[Source],
    storage: Storage,
    bounds: tuple[float | None, float | None],
    max_utts: int,
    has_budget: bool,
    text_field: str,
) -> Catalog[VideoPart]:
    taken = 0

    def index(source: Source) -> VideoPart:
        nonlocal taken
        part = index_video(
            storage,
            [] if source.path is None else expand("manifest_filepath", source.path),
            [] if source.tar_filepaths is None else expand("tar_filepaths", source.tar_filepaths),
            dict(source.tags or {}),
            bounds=bounds,
            most=max_utts - taken if max_utts else None,
            needs_durations=has_budget,
        )
        if source.weight is None:  # In a mix, each source has its own limit.
            taken += part.count
        return part

    return build_catalog(sources, index)
