"""One source of video rows, loose or in shards, read row by row."""

import bisect
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from python_ops.errors import DataError, blame
from python_ops.plan.catalog import SourceRows, within
from python_ops.rows.records import parse_record
from python_ops.storage.files import Storage
from python_ops.storage.lines import decode_text, read_small
from python_ops.storage.paths import is_remote, resolve
from python_ops.storage.tables import Table
from python_ops.storage.tars import FileRef
from python_ops.video.manifest import (
    LIST_NAME,
    Row,
    form_of,
    index_list,
    index_manifests,
    parse_row,
    video_rows,
)
from python_ops.video.shards import MemberRefs, index_samples, match_members

_NO_DURATION = (
    "has no duration, which max_batch_duration, min_duration and max_duration need: give the row "
    "one, or load it without those options"
)


@dataclass
class Entry:
    """A row, with its files found."""

    row: Row
    video: FileRef
    text_file: FileRef | None
    location: str
    audio_file: FileRef | str | None = None
    """Or what is wrong with it, which matters only to a loader that wants sound."""
    duration_from_sidecar: bool = False
    """Whether the row's duration is only what another tool has noted of the whole video."""

    @property
    def duration(self) -> float | None:
        """The seconds to cut out of the video. None for all that follows the offset."""
        return None if self.duration_from_sidecar else self.row.duration

    @property
    def audio(self) -> FileRef | None:
        """The row's `audio_filepath`, or the audio member of a WebDataset sample."""
        if isinstance(self.audio_file, str):
            raise DataError(self.video.path, self.location, self.audio_file)
        return self.audio_file

    def transcript(self, storage: Storage) -> Any:
        """A string, or a list of spans."""
        if self.text_file is None:
            text = (self.row.normalized_text or "") if self.row.text is None else self.row.text
            if "\0" in text:  # JSON can spell one as \u0000.
                raise DataError(self.video.path, self.location, "the text holds a NUL character")
            return text
        with blame(self.text_file.path, self.location), self.text_file.open(storage) as extent:
            return " ".join(decode_text(read_small(extent), storage.encoding).splitlines()).strip()


@dataclass(kw_only=True)
class VideoRows(SourceRows):
    manifests: list[str]
    tars: list[str]
    lines: Table | None
    placings: Table | None
    kept: np.ndarray | None
    tags: Mapping[str, Any]
    working_dir: str
    text_field: str
    needs_durations: bool

    def line(self, index: int) -> tuple[str, int]:
        """The manifest and line number of a row; or `LIST_NAME` and its index in that list."""
        assert self.lines is not None
        record = self._record(index)
        manifest = self.manifests[bisect.bisect_right(self.lines.notes["starts"], record) - 1]
        return manifest, int(self.lines.columns["line"][record])

    def fields(self, index: int) -> dict[str, Any]:
        """A row as its manifest has it, with the source's tags."""
        if self.lines is not None:
            manifest, number = self.line(index)
            with blame(manifest, _where(manifest, number)):
                return {**parse_record(self.lines.record(self._record(index))), **self.tags}
        placing = self._placing(index)
        if placing.fields is None:
            name = placing.member.name if placing.member else ""
            raise DataError(self.tars[placing.shard], name, placing.problem)
        return {**placing.fields, **self.tags}

    def entry(self, index: int) -> Entry:
        fields = self.fields(index)
        if self.lines is None:
            return self._sample_entry(fields, self._placing(index))
        manifest, number = self.line(index)
        where, listed = _where(manifest, number), manifest == LIST_NAME
        with blame(manifest, where):
            row = parse_row(fields, self.text_field)
        if row.duration is None and self.needs_durations:
            raise DataError(row.video_filepath if listed else manifest, where, _NO_DURATION)
        location = where if listed else f"{manifest} {where}"
        beside, text_file = f"{self.working_dir}/" if listed else manifest, None
        if row.text is None and row.token_labels is None and row.text_filepath:
            text_file = FileRef(resolve(row.text_filepath, beside, self.working_dir))
        if self.placings is None:
            place = FileRef(resolve(row.video_filepath, beside, self.working_dir))
            return Entry(row, place, text_file, location, self._audio(fields, None, beside))
        placing = self._placing(index)
        if placing.member is None:
            raise DataError(row.video_filepath, location, placing.problem)
        if text_file and placing.text:
            text_file = FileRef(self.tars[placing.text[0]], placing.text[1])
        place = FileRef(self.tars[placing.shard], placing.member)
        audio = self._audio(fields, placing, beside)
        return Entry(row, place, text_file, f"{placing.member.name}, {location}", audio)

    def _sample_entry(self, fields: dict[str, Any], placing: MemberRefs) -> Entry:
        place = FileRef(self.tars[placing.shard], placing.member)
        with blame(place.path, fields["video_filepath"]):
            row = parse_row(fields, self.text_field)
        audio = self._audio(fields, placing, place.path)
        whole = row.duration is not None and row.offset is None and "duration" not in self.tags
        return Entry(row, place, None, row.video_filepath, audio, placing.from_other_tool and whole)

    def _audio(
        self, fields: dict[str, Any], placing: MemberRefs | None, beside: str
    ) -> FileRef | str | None:
        if placing and isinstance(placing.audio, tuple):
            return FileRef(self.tars[placing.audio[0]], placing.audio[1])
        path = fields.get("audio_filepath")
        if path is None or path == "":
            return placing.audio if placing and isinstance(placing.audio, str) else None
        if not isinstance(path, str):
            return f"audio_filepath is {path!r}, but a path is needed"
        loose = resolve(path, beside, self.working_dir)
        if placing and placing.audio and not (is_remote(loose) or os.path.exists(loose)):
            return f"audio_filepath {path} is no loose file, and {placing.audio}"
        return FileRef(loose)

    def lacks_text_field(self) -> bool:
        """Whether there are rows that can be read, and none of them has `text_field`."""
        table = self.placings if self.lines is None else self.lines
        assert table is not None
        has_text = table.notes["has_text"] or self.text_field in self.tags
        return not has_text and bool(self.field_names())

    def field_names(self) -> list[str]:
        """Those of the first rows that load, as a hint in an error."""
        names: dict[str, Any] = {}
        for index in range(min(self.count, 100)):
            with suppress(DataError):
                self.entry(index)
                names |= self.fields(index)
        return list(names)[:30]

    def _record(self, index: int) -> int:
        return index if self.kept is None else int(self.kept[index])

    def _placing(self, index: int) -> MemberRefs:
        assert self.placings is not None
        return msgspec.msgpack.decode(self.placings.record(self._record(index)), type=MemberRefs)


def _where(manifest: str, number: int) -> str:
    return f"row {number}" if manifest == LIST_NAME else f"line {number}"


def index_video(
    storage: Storage,
    data: list[Any],
    tars: list[str],
    tags: Mapping[str, Any],
    *,
    bounds: tuple[float | None, float | None] = (None, None),
    most: int | None = None,
    needs_durations: bool = False,
    text_field: str = "text",
) -> VideoRows:
    """`data` is manifests, video files or dicts. With none, the samples of `tars` are the rows."""
    needs_durations = needs_durations or bounds != (None, None)
    lines = placings = key = None
    manifests = [LIST_NAME] if data else []
    if not data:
        table = placings = index_samples(storage, tars, needs_durations, text_field)
    elif not all(isinstance(item, str) for item in data):
        table = lines = index_list(storage, data, text_field)
    elif form_of(data) == "videos":
        table = lines = index_list(storage, video_rows(data), text_field)
    else:
        manifests = data
        lines, key = index_manifests(storage, manifests, text_field)
        table = lines
    if tars and lines:
        placings = match_members(storage, lines, key, tars, text_field)
    durations = table.columns["duration"]
    shards = None if placings is None else placings.columns["shard"]
    chosen = np.flatnonzero(within(durations, bounds))[:most]
    kept = chosen if len(chosen) < len(durations) else None
    if kept is not None:
        durations, shards = durations[kept], None if shards is None else shards[kept]
    return VideoRows(
        count=len(durations),
        digest=f"{table.notes['digest']} {sorted(tags.items())}",
        durations=durations,
        shards=shards,
        manifests=manifests,
        tars=tars,
        lines=lines,
        placings=placings,
        kept=kept,
        tags=tags,
        working_dir=os.getcwd(),
        text_field=text_field,
        needs_durations=needs_durations,
    )
