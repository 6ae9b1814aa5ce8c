"""One source of video or speech rows, loose or in shards, read row by row."""

import bisect
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
import numpy as np

from python_ops.errors import BadData, DataError, Mismatch, blame
from python_ops.plan.catalog import SourceRows, within
from python_ops.rows.folders import file_rows, folder_rows, is_folder
from python_ops.rows.frames import frame_rows, is_frame
from python_ops.rows.manifest import (
    LIST_NAME,
    Layout,
    Row,
    form_of,
    index_list,
    index_manifests,
    parse_row,
)
from python_ops.rows.records import is_parquet, parse_record
from python_ops.rows.samples import index_samples
from python_ops.rows.shards import MemberRefs, NamedShards, place_rows
from python_ops.rows.webdataset import Measure
from python_ops.storage.files import Storage
from python_ops.storage.lines import decode_text, read_small
from python_ops.storage.paths import is_remote, resolve
from python_ops.storage.tables import Table
from python_ops.storage.tar.lazy import OutlinedTable, digest_by
from python_ops.storage.tar.reading import FileRef

_NO_DURATION = (
    "has no duration, which max_batch_duration, min_duration and max_duration need: give the row "
    "one, or load it without those options"
)
_FIELD_IN_ROOT = re.compile(r"\{([^\W\d]\w*)\}")


@dataclass
class Entry:
    """A row, with its files found."""

    row: Row
    media: FileRef
    text_file: FileRef | None
    location: str
    audio_file: FileRef | str | None = None
    """Or what is wrong with it, which matters only to a loader that wants sound."""
    duration_from_sidecar: bool = False
    """Whether the row's duration is only what another tool has noted of the whole file."""

    @property
    def duration(self) -> float | None:
        """The seconds to cut out of the file. None for all that follows the offset."""
        return None if self.duration_from_sidecar else self.row.duration

    @property
    def audio(self) -> FileRef | None:
        """A video row's `audio_filepath`, or the audio member of a WebDataset sample."""
        if isinstance(self.audio_file, str):
            raise DataError(self.media.path, self.location, self.audio_file)
        return self.audio_file

    def transcript(self, storage: Storage) -> Any:
        """A string, or a list of spans."""
        if self.text_file is None:
            text = (self.row.normalized_text or "") if self.row.text is None else self.row.text
            if "\0" in text:  # JSON can spell one as \u0000.
                raise DataError(self.media.path, self.location, "the text holds a NUL character")
            return text
        with blame(self.text_file.path, self.location), self.text_file.open(storage) as extent:
            return " ".join(decode_text(read_small(extent), storage.encoding).splitlines()).strip()


@dataclass(kw_only=True)
class MediaRows(SourceRows):
    manifests: list[str]
    tars: list[str]
    lines: Table | None
    placings: Table | OutlinedTable | NamedShards | None
    tags: Mapping[str, Any]
    working_dir: str
    layout: Layout
    needs_durations: bool

    @property
    def name(self) -> str:
        """What errors call the whole source."""
        return (self.manifests or self.tars)[0]

    @property
    def is_outlined(self) -> bool:
        return isinstance(self._table, OutlinedTable)

    def digest_by(self, shards: bool) -> str:
        return digest_by(self._table, self.digest, shards)

    def origin(self, index: int) -> tuple[str, str]:
        try:
            entry = self.entry(index)
        except DataError as error:
            return error.path, error.location
        return entry.media.path, entry.location

    def line(self, index: int) -> tuple[str, int]:
        """The manifest and line number of a row; or `LIST_NAME` and its index in that list."""
        assert self.lines is not None
        record = self.position(index)
        manifest = self.manifests[bisect.bisect_right(self.lines.notes["starts"], record) - 1]
        return manifest, int(self.lines.columns["line"][record])

    def fields(self, index: int) -> dict[str, Any]:
        """A row as its manifest has it, with the source's tags."""
        if self.lines is not None:
            manifest, number = self.line(index)
            with blame(manifest, _where(manifest, number)):
                return {**parse_record(self.lines.record(self.position(index))), **self.tags}
        placing = self._placing(index)
        if placing.fields is None:
            name = placing.member.name if placing.member else ""
            raise DataError(self.tars[placing.shard], name, placing.problem)
        return {**placing.fields, **self.tags}

    def described(self, index: int) -> dict[str, Any]:
        """The `fields` as the user's code sees them: with `folder`, unless the row has its own."""
        return self._with_folder(self.fields(index), index)

    def all_described(self) -> Iterator[dict[str, Any] | None]:
        """`described` for each row in turn, which is far quicker. None for a broken one."""
        records: Iterator[bytes] = itertools.chain.from_iterable(self._table.records())
        if self.kept is not None:
            records = itertools.compress(records, np.bincount(self.kept).tolist())
        for index, record in enumerate(records):
            try:
                fields = self.fields(index) if self.lines is None else parse_record(record)
                fields.update(self.tags)
                yield self._with_folder(fields, index)
            except Mismatch:
                raise
            except (BadData, DataError):
                yield None

    def unfiltered(self) -> "MediaRows":
        return replace(self, count=len(self._table), kept=None)

    def entry(self, index: int) -> Entry:
        fields = self.fields(index)
        if self.lines is None:
            return self._sample_entry(fields, self._placing(index))
        manifest, number = self.line(index)
        where, listed = _where(manifest, number), manifest == LIST_NAME
        with blame(manifest, where):
            row, find = parse_row(fields, self.layout), self._finder(manifest, fields)
        if row.duration is None and self.needs_durations:
            raise DataError(row.path if listed else manifest, where, _NO_DURATION)
        location = where if listed else f"{manifest} {where}"
        text_file = None
        if row.text is None and row.token_labels is None and row.text_filepath:
            text_file = FileRef(find(row.text_filepath))
        if self.placings is None:
            place = FileRef(find(row.path))
            return Entry(row, place, text_file, location, self._audio(fields, None, find))
        placing = self._placing(index)
        if placing.member is None:
            raise DataError(row.path, location, placing.problem)
        if text_file and placing.text:
            text_file = FileRef(self.tars[placing.text[0]], placing.text[1])
        place = FileRef(self.tars[placing.shard], placing.member)
        audio = self._audio(fields, placing, find)
        return Entry(row, place, text_file, f"{placing.member.name}, {location}", audio)

    def _sample_entry(self, fields: dict[str, Any], placing: MemberRefs) -> Entry:
        place = FileRef(self.tars[placing.shard], placing.member)
        with blame(place.path, fields[self.layout.path_field]):
            row, find = parse_row(fields, self.layout), self._finder(place.path, fields)
        audio = self._audio(fields, placing, find)
        whole = row.duration is not None and row.offset is None and "duration" not in self.tags
        return Entry(row, place, None, row.path, audio, placing.from_other_tool and whole)

    def _finder(self, manifest: str, fields: dict[str, Any]) -> Callable[[str], str]:
        """What turns a path in this row into that of its file."""
        beside, fallback = f"{self.working_dir}/", self.working_dir
        if root := self.layout.root:
            fallback = _filled_in(root, fields) if "{" in root and not os.path.isdir(root) else root
            beside = posixpath.join(fallback, "")
        elif manifest != LIST_NAME:
            beside = manifest
        return lambda path: resolve(path, beside, fallback)

    def _with_folder(self, fields: dict[str, Any], index: int) -> dict[str, Any]:
        packed_from = fields.get("source_filename") if self.tars else None
        usual, other = self.layout.schema.paths
        path = packed_from or fields.get(usual) or fields.get(other)
        if "folder" not in fields and isinstance(path, str):
            if (folder := _parent_name(path)) in ("", ".", "..") or "://" in path:
                manifest = (
                    self.line(index)[0] if self.lines else self.tars[self._placing(index).shard]
                )
                whole = self._finder(manifest, fields)(path)
                whole = unquote(urlsplit(whole).path) if whole.startswith("http") else whole
                folder = _parent_name(posixpath.normpath(whole))
            fields["folder"] = folder
        return fields

    def _audio(
        self, fields: dict[str, Any], placing: MemberRefs | None, find: Callable[[str], str]
    ) -> FileRef | str | None:
        if placing and isinstance(placing.audio, tuple):
            return FileRef(self.tars[placing.audio[0]], placing.audio[1])
        name = self.layout.schema.sound_field
        path = fields.get(name) if name else None
        if path is None or path == "":
            return placing.audio if placing and isinstance(placing.audio, str) else None
        if not isinstance(path, str):
            return f"audio_filepath is {path!r}, but a path is needed"
        loose = find(path)
        if placing and placing.audio and not (is_remote(loose) or os.path.exists(loose)):
            return f"audio_filepath {path} is no loose file, and {placing.audio}"
        return FileRef(loose)

    def lacks_text_field(self) -> bool:
        """Whether there are rows that can be read, and none of them has `text_field`."""
        has_text = self._table.notes["has_text"] or self.layout.text_field in self.tags
        return not has_text and bool(self.field_names())

    def lacks_transcripts(self) -> bool:
        """Likewise for a transcript in any form."""
        return not self._table.notes["has_transcript"] and self.lacks_text_field()

    def field_names(self) -> list[str]:
        """Those of the first rows that load, as a hint in an error."""
        names: dict[str, Any] = {}
        for index in range(min(self.count, 100)):
            with suppress(DataError):
                self.entry(index)
                names |= self.fields(index)
        return list(names)[:30]

    @property
    def _table(self) -> Table | OutlinedTable:
        table = self.placings if self.lines is None else self.lines
        assert isinstance(table, Table | OutlinedTable)
        return table

    def _placing(self, index: int) -> MemberRefs:
        assert self.placings is not None
        return msgspec.msgpack.decode(self.placings.record(self.position(index)), type=MemberRefs)


def _where(manifest: str, number: int) -> str:
    return f"row {number}" if manifest == LIST_NAME or is_parquet(manifest) else f"line {number}"


def _parent_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[0].rstrip("/").rpartition("/")[2]


def _filled_in(root: str, fields: dict[str, Any]) -> str:
    try:
        return _FIELD_IN_ROOT.sub(lambda match: str(fields[match[1]]), root)
    except KeyError as error:
        raise BadData(f"has no field {error}, which root names") from None


def index_rows(
    storage: Storage,
    data: Any,
    tars: list[str],
    tags: Mapping[str, Any],
    layout: Layout,
    *,
    bounds: tuple[float | None, float | None] = (None, None),
    needs_durations: bool = False,
    measure: Measure | None = None,
) -> MediaRows:
    """`data` is a data frame, or a list of manifests, of media files, of folders or of dicts. With
    an empty list, the samples of `tars` are the rows, and `measure` finds the durations that they
    lack, if those are needed."""
    needs_durations = needs_durations or bounds != (None, None)
    table: Table | OutlinedTable
    placings: Table | OutlinedTable | NamedShards | None = None
    lines = key = None
    manifests, listed = [LIST_NAME], _listed_rows(storage, data, layout)
    if listed is None and data:
        manifests = data
        lines, key = index_manifests(storage, manifests, layout)
        table = lines
    elif layout.columns.names:
        raise ValueError("a list of columns is for a file with no header: give a mapping")
    elif listed is not None:
        table = lines = index_list(storage, listed, layout)
    else:
        manifests = []
        table = placings = index_samples(
            storage, tars, measure if needs_durations else None, layout
        )
    if tars and lines:
        placings = place_rows(storage, lines, key, tars, layout)
    rows = MediaRows(
        count=len(table),
        digest=f"{table.notes['digest']} {sorted(tags.items())}",
        durations=table.columns["duration"],
        shards=None if placings is None else placings.columns["shard"],
        manifests=manifests,
        tars=tars,
        lines=lines,
        placings=placings,
        tags=tags,
        working_dir=os.getcwd(),
        layout=layout,
        needs_durations=needs_durations,
    )
    rows.keep(np.flatnonzero(within(table.columns["duration"], bounds)))
    return rows


def _listed_rows(storage: Storage, data: Any, layout: Layout) -> Iterable[Any] | None:
    """None for manifests, and for no data at all."""
    if is_frame(data):
        return frame_rows(data)
    if not all(isinstance(item, str) for item in data):
        return data
    if data and all(map(is_folder, data)):
        return (row for folder in data for row in folder_rows(storage, folder, layout))
    are_media = data and form_of(data, layout.schema) == "media files"
    return file_rows(data, layout) if are_media else None
