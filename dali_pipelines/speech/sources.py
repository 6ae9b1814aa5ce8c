"""The speech loader's data arguments as a catalog, of rows, of cuts or of both."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dali_pipelines.common.cuts import ConvertedSource, index_cut_source, indexing_cores
from dali_pipelines.common.rows import DATA, check_text_field, first_rows, index_source, spelled_out
from dali_pipelines.engine.options import Options
from dali_pipelines.engine.source import Source, as_sources, build_catalog
from python_ops import arguments
from python_ops.cuts.audio import AudioReader
from python_ops.cuts.index.catalog import select_rows
from python_ops.cuts.lhotse.inputs import first_cuts
from python_ops.errors import Mismatch
from python_ops.plan.catalog import Catalog
from python_ops.rows.catalog import MediaRows
from python_ops.rows.manifest import Layout
from python_ops.speech.cuts import UtteranceMaker
from python_ops.speech.dataset import SpeechDataset, SpeechRows, too_long
from python_ops.speech.schema import SCHEMA, audio_seconds
from python_ops.storage.paths import expand


@dataclass(frozen=True)
class Indexer:
    settings: Options
    reader: AudioReader
    layout: Layout
    maker: UtteranceMaker
    bounds: tuple[float | None, float | None]

    def catalog(self, data: Any, tar_filepaths: Any, max_utts: int) -> Catalog[SpeechRows]:
        sources = as_sources(DATA, data, tar_filepaths)
        catalog = build_catalog(sources, first_rows(self._index, max_utts))
        check_text_field(rows := [part for part in catalog.sources if isinstance(part, MediaRows)])
        if not rows and self.layout != Layout(SCHEMA, self.layout.text_field):
            raise ValueError("columns and root are for manifests and tables, but the data is cuts")
        return catalog

    def _index(self, source: Source) -> SpeechRows:
        text_field = getattr(source, "text_field", None) or self.layout.text_field
        reader, storage = self.reader, self.reader.storage
        if self._is_cuts(source):
            maker = replace(self.maker, text_field=text_field)
            table = index_cut_source(source, storage, maker, indexing_cores(self.settings))
            return select_rows(table, self.bounds, None)
        if isinstance(source, ConvertedSource) and source.channel_field:
            arguments.refuse("channel_selector", source.channel_field, "'average' or an index")
        layout = replace(self.layout, text_field=text_field)
        if (lang_field := getattr(source, "lang_field", None) or "lang") != "lang":
            renames = (*layout.columns.renames, ("lang", lang_field))
            layout = replace(layout, columns=replace(layout.columns, renames=renames))
        measure = partial(audio_seconds, reader.compressed, reader.max_bytes)
        has_budget = bool(self.settings.max_batch_duration)
        return index_source(
            spelled_out(source, SCHEMA), storage, layout, self.bounds, has_budget, measure
        )

    def _is_cuts(self, source: Source) -> bool:
        data = source.path
        if isinstance(data, Mapping):  # a Shar by its fields
            return isinstance(source, ConvertedSource)
        first = next(iter(data), None) if isinstance(data, list | tuple) else data
        if isinstance(first, str | os.PathLike):
            return bool(first_cuts(self.reader.storage, expand(DATA, first)[0]))
        is_cut_set = any(cls.__name__ == "CutSet" for cls in type(first).__mro__)
        return is_cut_set or hasattr(type(first), "trim_to_supervisions")


def check_transcripts(catalog: Catalog[SpeechRows]) -> None:
    """Training on transcripts that are all empty would teach a model to say nothing."""
    for part in (part for part in catalog.sources if part.count):
        if isinstance(part, MediaRows) and part.lacks_transcripts():
            cause = f"no row has a transcript: text_field can name it among {part.field_names()}"
            raise Mismatch(part.name, "", cause)
        if not isinstance(part, MediaRows) and part.lacks_transcripts():
            cause = "no cut has a supervision with text: text_field can name a custom field"
            raise Mismatch(part.line(0)[0], "", cause)


def check_lengths(dataset: SpeechDataset) -> None:
    """Refuse now what would otherwise stop training when its batch comes."""
    durations = dataset.catalog.column("durations")
    assert durations is not None
    for row in np.flatnonzero(durations * dataset.rate > dataset.lengths.most + 0.5)[:1].tolist():
        raise too_long(*dataset.origin(row), durations[row], dataset)
