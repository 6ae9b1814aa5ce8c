"""Reading every sample, reporting the bad ones, and writing a manifest of the rest."""

import codecs
import csv
import io
import itertools
import json
import os
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dali_pipelines.cli.check.summary import TEXT_FACTS, Summary, Transcripts
from dali_pipelines.cli.common.output import (
    progress,
    refuse_overwriting,
    say,
    show_facts,
    show_json,
    write_lines,
    write_manifest,
)
from dali_pipelines.cli.common.user_data import UserData
from dali_pipelines.engine.base import BaseLoader
from python_ops.cuts.index.catalog import CutRows
from python_ops.cuts.lhotse.inputs import manifest_items
from python_ops.cuts.lhotse.moshi import audio_path, is_moshi_row
from python_ops.cuts.lhotse.recordings import with_absolute_paths
from python_ops.errors import DataError, bare
from python_ops.rows.records import is_table, separator_of
from python_ops.storage.tar.reading import FileRef
from python_ops.storage.text import UTF8


def run(data: UserData, clean_path: Path | None, as_json: bool) -> bool:
    loader = data.open(cache_decoded=False, device="cpu")
    loader._kind.dataset.thorough = True
    clean = CleanManifest(loader, clean_path) if clean_path else None
    summary, problems = Summary(loader._kind.dataset), []
    transcripts = Transcripts(loader._kind.dataset)
    with loader:
        for row, outcome in enumerate(progress(loader._outcomes(), "Reading", len(loader.dataset))):
            if isinstance(outcome, DataError):
                problems.append(bare(outcome))
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                summary.add(outcome)
                transcripts.add(outcome)
            if clean:
                clean.add(row, outcome)
    if clean:
        clean.write()
    facts = {"kind": loader._identity["loader"], "samples": len(loader.dataset), **summary.result()}
    facts |= transcripts.result()
    if not transcripts.has_text:
        facts = {name: value for name, value in facts.items() if name not in TEXT_FACTS}
    if as_json:
        listed = [{"path": e.path, "location": e.location, "cause": e.cause} for e in problems]
        show_json({**facts, "warnings": transcripts.warnings(), "problems": listed})
    else:
        _show(facts, transcripts.warnings(), problems, data.tokenizer is None)
        if clean:
            say(f"Wrote the other rows to {clean_path}.")
    return not problems


def _show(
    facts: dict[str, Any], warnings: list[str], problems: list[DataError], by_words: bool
) -> None:
    refused = facts.pop("nvdec_would_refuse", None)
    rows = list(facts.items())
    for why, files in (refused or {}).items():
        rows.append(("NVDEC would refuse", f"{len(files)} files, {why}: " + ", ".join(files[:3])))
    show_facts(rows + [("NVDEC would refuse", "none")] * (refused == {}))
    if len(facts.get("sizes", ())) > 1:
        say("The sizes differ, so batches need a VideoTransform with resize or crop.", "yellow")
    if by_words and facts["kind"] == "duplex":
        say("Each word was counted as one token. Give --tokenizer for the true count.")
    for warning in warnings:
        say(f"warning: {warning}", "yellow")
    for problem in problems:
        say(str(problem), "red")
    say(f"{len(problems)} of {facts['samples']} samples have problems.", "bold")


def _table_line(values: Iterable[Any], separator: str) -> bytes:
    cells = (v if v is None or isinstance(v, str) else json.dumps(v) for v in values)
    csv.writer(line := io.StringIO(), delimiter=separator).writerow(cells)
    return line.getvalue().encode()


class CleanManifest:
    """For `--write-clean`: collects the rows that load, and writes them as a manifest."""

    def __init__(self, loader: BaseLoader, path: Path) -> None:
        self._path, self._catalog = path, loader._kind.dataset.catalog
        dataset: Any = loader._kind.dataset
        self._storage = getattr(dataset, "reader", dataset).storage
        rows = self._catalog.sources[0]
        self._inputs: list[str] = getattr(rows, "manifests", [])
        if not self._inputs or len(self._catalog.sources) > 1:
            raise ValueError("--write-clean needs a manifest of rows or of cuts as its DATA")
        refuse_overwriting(path, self._inputs)
        self._is_cuts = isinstance(rows, CutRows)
        self._separator = None if self._is_cuts else separator_of(str(path))
        are_tables = (is_table(self._storage, each, rows.layout.schema) for each in self._inputs)
        if self._separator and not (rows.layout.columns.names or all(are_tables)):
            # Cells are text, so the numbers and lists of JSON would not come back as they were.
            raise ValueError(f"only CSV or TSV can be written to {path}: name a .jsonl file")
        self._good, self._bad_lines = array("q"), set[tuple[str, int]]()

    def add(self, row: int, outcome: Any) -> None:
        if not isinstance(outcome, DataError):
            self._good.append(row)
        elif self._is_cuts:
            self._bad_lines.add(self._catalog.sources[0].line(row))

    def write(self) -> None:
        if self._separator:
            self._write_table(self._separator)
            return
        write_manifest(self._path, self._cuts() if self._is_cuts else self._rows())

    def _write_table(self, separator: str) -> None:
        found = dict.fromkeys(name for row in self._rows() for name in row)
        names = list(found) or [self._catalog.sources[0].layout.path_field]
        rows = itertools.chain([names], (map(row.get, names) for row in self._rows()))
        # The BOM keeps it UTF-8 for a loader that still needs `encoding` for the transcripts.
        bom = [codecs.BOM_UTF8] * (self._storage.encoding != UTF8)
        write_lines(self._path, itertools.chain(bom, (_table_line(r, separator) for r in rows)))

    def _moves(self, manifest: str) -> bool:
        """Whether paths relative to the old manifest would be wrong in the new one."""
        return os.path.realpath(os.path.dirname(manifest)) != os.path.realpath(self._path.parent)

    def _rows(self) -> Iterator[dict[str, Any]]:
        rows = self._catalog.sources[0]
        for row in self._good:
            fields = rows.fields(row)
            if rows.layout.root or self._moves(rows.line(row)[0]):
                entry = rows.entry(row)
                for key, ref in (
                    (rows.layout.path_field, entry.media),
                    ("text_filepath", entry.text_file),
                    ("audio_filepath", entry.audio_file),
                ):
                    if isinstance(ref, FileRef) and ref.member is None:
                        fields[key] = ref.path
            yield fields

    def _cuts(self) -> Iterator[dict[str, Any]]:
        for path in self._inputs:
            for item in manifest_items(self._storage, path):
                if isinstance(item.content, dict) and (path, item.line) not in self._bad_lines:
                    cut = item.content
                    if is_moshi_row(cut) and self._moves(path):
                        cut["path"] = audio_path(cut, path)
                    yield with_absolute_paths(cut, path) if self._moves(path) else cut
