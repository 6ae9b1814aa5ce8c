"""One source of video rows, loose or in shards, read row by row."""

import bisect
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from python_ops.errors import DataError, blame
from python_ops.plan.catalog import Part, within
from python_ops.storage.files import Storage
from python_ops.storage.lines import decode_text, parse_object, read_small
from python_ops.storage.paths import is_remote, resolve
from python_ops.storage.tables import Table
from python_ops.storage.tars import Place
from python_ops.video.manifest import Row, index_manifests, parse_row
from python_ops.video.shards import Placing, index_samples, match_members


@dataclass
class Entry:
    """A row, with its files found."""

    row: Row
    video: Place
    text_file: Place | None
    location: str
    audio_file: Place | str | None = None
    """Or what is wrong with it, which matters only to a loader that wants sound."""
    hearsay: bool = False
    """Whether the duration is only what another tool's sidecar says of the whole video."""

    @property
    def audio(self) -> Place | None:
        """The row's `audio_filepath`, or the audio member of a WebDataset sample."""
        if isinstance(self.audio_file, str):
            raise DataError(self.video.path, self.location, self.audio_file)
        return self.audio_file

    def transcript(self, storage: Storage) -> Any:
        """A string, or a list of spans."""
        if self.text_file is None:
            return (self.row.normalized_text or "") if self.row.text is None else self.row.text
        with blame(self.text_file.path, self.location), self.text_file.open(storage) as extent:
            return " ".join(decode_text(read_small(extent)).splitlines()).strip()


@dataclass(kw_only=True)
class VideoPart(Part):
    manifests: list[str]
    tars: list[str]
    lines: Table | None
    placings: Table | None
    kept: np.ndarray | None
    tags: Mapping[str, Any]
    working_dir: str

    def line(self, index: int) -> tuple[str, int]:
        """The manifest and line number of a row."""
        assert self.lines is not None
        record = self._record(index)
        manifest = self.manifests[bisect.bisect_right(self.lines.notes["starts"], record) - 1]
        return manifest, int(self.lines.columns["line"][record])

    def fields(self, index: int) -> dict[str, Any]:
        """A row as its manifest has it, with the source's tags."""
        if self.lines is not None:
            manifest, number = self.line(index)
            with blame(manifest, f"line {number}"):
                return {**parse_object(self.lines.record(self._record(index))), **self.tags}
        placing = self._placing(index)
        if placing.fields is None:
            name = placing.member.name if placing.member else ""
            raise DataError(self.tars[placing.shard], name, placing.problem)
        return {**placing.fields, **self.tags}

    def entry(self, index: int) -> Entry:
        fields = self.fields(index)
        if self.lines is None:
            placing = self._placing(index)
            place = Place(self.tars[placing.shard], placing.member)
            with blame(place.path, fields["video_filepath"]):
                row = parse_row(fields, needs_duration=False)
            audio = self._audio(fields, placing, place.path)
            return Entry(row, place, None, row.video_filepath, audio)
        manifest, number = self.line(index)
        with blame(manifest, f"line {number}"):
            row = parse_row(fields)
        location, text_file = f"{manifest} line {number}", None
        if row.text is None and row.token_labels is None and row.text_filepath:
            text_file = Place(resolve(row.text_filepath, manifest, self.working_dir))
        if self.placings is None:
            place = Place(resolve(row.video_filepath, manifest, self.working_dir))
            return Entry(row, place, text_file, location, self._audio(fields, None, manifest))
        placing = self._placing(index)
        if placing.member is None:
            raise DataError(row.video_filepath, location, placing.problem)
        if text_file and placing.text:
            text_file = Place(self.tars[placing.text[0]], placing.text[1])
        place = Place(self.tars[placing.shard], placing.member)
        audio = self._audio(fields, placing, manifest)
        return Entry(row, place, text_file, f"{placing.member.name}, {location}", audio)

    def _audio(
        self, fields: dict[str, Any], placing: Placing | None, beside: str
    ) -> Place | str | None:
        if placing and isinstance(placing.audio, tuple):
            return Place(self.tars[placing.audio[0]], placing.audio[1])
        path = fields.get("audio_filepath")
        if path is None or path == "":
            return placing.audio if placing and isinstance(placing.audio, str) else None
        if not isinstance(path, str):
            return f"audio_filepath is {path!r}, but a path is needed"
        loose = resolve(path, beside, self.working_dir)
        if placing and placing.audio and not (is_remote(loose) or os.path.exists(loose)):
            return f"audio_filepath {path} is no loose file, and {placing.audio}"
        return Place(loose)

    def _record(self, index: int) -> int:
        return index if self.kept is None else int(self.kept[index])

    def _placing(self, index: int) -> Placing:
        assert self.placings is not None
        return msgspec.msgpack.decode(self.placings.record(self._record(index)), type=Placing)


def index_video(
    storage: Storage,
    manifests: list[str],
    tars: list[str],
    tags: Mapping[str, Any],
    *,
    bounds: tuple[float | None, float | None] = (None, None),
    most: int | None = None,
    needs_durations: bool = False,
) -> VideoPart:
    lines = placings = None
    if manifests:
        lines, key = index_manifests(storage, manifests)
        table = lines
        if tars and len(lines):
            placings = match_members(storage, lines, key, tars)
    else:
        table = placings = index_samples(storage, tars, needs_durations or bounds != (None, None))
    durations = table.columns["duration"]
    shards = None if placings is None else placings.columns["shard"]
    chosen = np.flatnonzero(within(durations, bounds))[:most]
    kept = chosen if len(chosen) < len(durations) else None
    if kept is not None:
        durations, shards = durations[kept], None if shards is None else shards[kept]
    return VideoPart(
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
    )
