"""Writing videos, their rows and their sound files as WebDataset shards, with a manifest."""

import json
import os
import posixpath
import sys
import tarfile
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote, urlsplit

from python_ops.errors import blame
from python_ops.media.audio.track_demuxer import hold_last_frame
from python_ops.media.video.container import open_video
from python_ops.media.video.demux import open_index
from python_ops.media.video.timing import Segment
from python_ops.rows.catalog import MediaRows
from python_ops.storage.extents import Extent
from python_ops.storage.files import Storage
from python_ops.storage.paths import absolute, base_name, is_remote
from python_ops.storage.tar.reading import FileRef
from python_ops.video.schema import VIDEO_SUFFIXES

FORMAT_VERSION = 1
_REPLACED = ("video_filename", "text_filepath", "shard_id")


class PackedRow(NamedTuple):
    """A row with its transcript in it, and the files that it needs."""

    number: int
    fields: dict[str, Any]
    audio: FileRef | None
    location: str


def read_row(storage: Storage, rows: MediaRows, index: int, source_name: str) -> PackedRow:
    """Read a row for packing. A file that cannot be opened raises before anything is written."""
    fields, entry = rows.fields(index), rows.entry(index)
    if entry.text_file:
        fields["text"] = entry.transcript(storage)
    if entry.audio:
        with blame(entry.audio.path, entry.location):
            entry.audio.open(storage).close()
    kept = {name: value for name, value in fields.items() if name not in _REPLACED}
    kept.setdefault("source_filename", source_name)  # A row that was packed before has its own.
    if entry.duration_from_sidecar:  # In a manifest it would cut the video.
        with blame(entry.media.path, entry.location), entry.media.open(storage) as extent:
            kept["duration"] = _whole_seconds(extent)
    return PackedRow(index, kept, entry.audio, entry.location)


def _whole_seconds(extent: Extent) -> float | None:
    """The duration of a row that has all of a video. None if that depends on `audio=True`."""
    with open_video(extent) as stream:
        tail = Segment(max(0.0, (stream.declared_seconds or 0) - 1))
    with open_index(extent, tail, sys.maxsize) as index:
        return index.end if hold_last_frame(index).end == index.end else None


class ShardWriter:
    """Writes `shard-000000.tar` and on into `folder`."""

    def __init__(self, storage: Storage, folder: Path, shard_bytes: int) -> None:
        import webdataset  # It imports torch, which takes seconds.

        self._storage, self._folder, self._lines = storage, folder, dict[int, str]()
        self._file = ExitStack()
        self._writer = webdataset.ShardWriter(
            str(folder).replace("%", "%%") + "/shard-%06d.tar",
            maxcount=2**62,
            maxsize=shard_bytes,
            verbose=0,
            encoder=False,
            opener=self._open,
        )
        self.videos = self.shards = 0

    @property
    def rows(self) -> int:
        return len(self._lines)

    def add(self, video: FileRef, rows: Sequence[PackedRow]) -> None:
        """Write one sample: a video, and all its rows."""
        key = f"{self.videos:09}"  # WebDataset needs a key without dots.
        members = {key + _video_suffix(video): (video, rows[0].location)}
        named = [row.fields | {"video_filepath": key + _video_suffix(video)} for row in rows]
        sounds: dict[FileRef, str] = {}
        for row, fields in zip(rows, named, strict=True):
            if row.audio:
                stem = f"{key}.{len(sounds)}" if sounds else key
                name = sounds.setdefault(row.audio, stem + _audio_suffix(row.audio))
                fields["audio_filepath"] = name
                members.setdefault(name, (row.audio, row.location))
        notes = named[0] if len(named) == 1 else {"manifest_rows": named}
        sample = {"json": json.dumps({**notes, "pack_version": FORMAT_VERSION}).encode()}
        if len(named) == 1 and isinstance(named[0].get("text"), str):
            sample["txt"] = named[0]["text"].encode()
        self._writer.write({"__key__": key, **sample})
        for name, (ref, location) in members.items():
            self._copy(name, ref, location)
        self.videos, self.shards = self.videos + 1, self._writer.shard
        for row, fields in zip(rows, named, strict=True):
            self._lines[row.number] = json.dumps({**fields, "shard_id": self.shards - 1}) + "\n"

    def write_manifest(self) -> None:
        """Write the rows in their original order."""
        with open(self._folder / "manifest.jsonl", "w") as file:
            file.writelines(self._lines[index] for index in sorted(self._lines))

    def close(self) -> None:
        with self._file:
            self._writer.close()

    def _open(self, name: str) -> BinaryIO:
        """Open the next shard and close the last. WebDataset does not, and so hides a full
        disk."""
        self._file.close()
        return self._file.enter_context(open(name, "wb"))

    def _copy(self, name: str, ref: FileRef, location: str) -> None:
        """Stream a file into the current shard. WebDataset would want it all in memory."""
        with blame(ref.path, location), ref.open(self._storage) as extent:
            member = tarfile.TarInfo(name)
            member.size, member.mode, member.mtime = extent.size, 0o444, int(time.time())
            self._writer.tarstream.tarstream.addfile(member, extent.file())
            self._writer.size += extent.size


def _suffix(ref: FileRef) -> str:
    name = base_name(ref.member.name if ref.member else ref.path)
    return os.path.splitext(name)[1].lower()


def _video_suffix(ref: FileRef) -> str:
    """The loader goes by a file's content, so its suffix only has to mark it as a video."""
    return _suffix(ref) if _suffix(ref) in VIDEO_SUFFIXES else ".mp4"


def _audio_suffix(ref: FileRef) -> str:
    """A suffix that is not mistaken for another video, or for the sample's row or transcript."""
    suffix = _suffix(ref)
    return ".audio" if suffix in (*VIDEO_SUFFIXES, ".json", ".txt", "") else suffix


def source_names(
    videos: Iterable[FileRef], manifests: list[str], pattern: str = ""
) -> dict[FileRef, str]:
    """Each video's `source_filename`. It keeps folder names, which are often class labels, but is
    relative, as shards get shared: no home folder, host or signature comes along.

    A member keeps its name. A file below the manifests' folder is named from there. Other files are
    named from the folder that they have in common, but keep their own folder at least, and all that
    the `pattern` which found them has matched with a wildcard.
    """
    home = _common(_parts(manifest)[:-1] for manifest in manifests)
    names, outside = {}, {}
    for video in videos:
        parts = _parts(video.path)
        if video.member:
            names[video] = video.member.name
        elif manifests and parts[: len(home)] == home:
            names[video] = "/".join(parts[len(home) :])
        else:
            outside[video] = parts
    root = _common(parts[:-2] for parts in outside.values())
    pattern_parts = _parts(absolute(pattern))
    fixed = list(takewhile(lambda part: "*" not in part, pattern_parts))
    if fixed != pattern_parts and root[: len(fixed)] == fixed:
        root = fixed
    return names | {video: "/".join(parts[len(root) :]) for video, parts in outside.items()}


def _parts(path: str) -> list[str]:
    if is_remote(path):
        is_quoted, path = path.startswith("http"), urlsplit(path, allow_fragments=False).path
        path = unquote(path) if is_quoted else path
    return posixpath.normpath(path).lstrip("/").split("/")


def _common(folders: Iterable[list[str]]) -> list[str]:
    return list(posixpath.commonprefix(list(folders)))
