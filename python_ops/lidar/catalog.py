"""The clips under a folder or in tar shards."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from python_ops.errors import DataError, blame
from python_ops.plan.catalog import SourceRows
from python_ops.storage.files import Storage, for_each_file
from python_ops.storage.paths import base_name, is_remote
from python_ops.storage.tables import Table, TableWriter, cached_table
from python_ops.storage.tars import TAR_SUFFIXES, FileRef, Member, tar_index


class ClipFile(msgspec.Struct, array_like=True):
    raw_path: bytes
    raw_name: bytes
    """As bytes, because a file's name need not be UTF-8."""
    member: Member | None = None
    damage: str = ""

    @property
    def name(self) -> str:
        """Relative to the root, or to the shard."""
        return os.fsdecode(self.raw_name)

    @property
    def place(self) -> FileRef:
        return FileRef(os.fsdecode(self.raw_path), self.member)

    @property
    def origin(self) -> tuple[str, str]:
        """Its path and location in an error."""
        return self.place.path, self.name if self.member else ""


@dataclass(kw_only=True)
class LidarRows(SourceRows):
    table: Table
    tags: Mapping[str, Any]
    clips: np.ndarray | None = None
    """After a survey, each row's clip in the table; else the row's own number."""
    starts: np.ndarray | None = None
    """With `hop`, each row's first sweep."""
    grids: np.ndarray | None = None
    """After a survey, the height and width of each row's sweeps."""

    def record(self, index: int) -> ClipFile:
        index = index if self.clips is None else int(self.clips[index])
        return msgspec.msgpack.decode(self.table.record(index), type=ClipFile)

    def clip(self, index: int) -> ClipFile:
        clip = self.record(index)
        if clip.damage:
            raise DataError(*clip.origin, clip.damage)
        return clip


def index_clips(storage: Storage, roots: list[str], tags: Mapping[str, Any]) -> LidarRows:
    """Each root is a folder, a shard or a clip. A folder with no clips stands for its shards."""
    files = [found for root in roots for found in _files(storage, root)]
    shards = [path for path, name in files if name is None]

    def fill(table: TableWriter) -> None:
        indexes = dict(
            zip(shards, for_each_file(lambda s: tar_index(storage, s), shards), strict=True)
        )
        digest, numbers = hashlib.sha1(usedforsecurity=False), table.column("shard", "i")
        for number, (path, name) in enumerate(files):
            raw = os.fsencode(path)
            if name is None:
                members = [m for m in indexes[path].members if m.name.lower().endswith(".npz")]
                clips = [ClipFile(raw, member.name.encode(), member) for member in members]
                clips += [ClipFile(raw, b"", None, indexes[path].damage)] * bool(
                    indexes[path].damage
                )
            else:
                clips = [ClipFile(raw, os.fsencode(name))]
            table.add([msgspec.msgpack.encode(clip) for clip in clips])
            numbers.extend([number] * len(clips))
            digest.update(b"".join(clip.raw_name + b"\0" for clip in clips))
        table.notes["digest"] = digest.hexdigest()

    table = cached_table(storage.cache, "lidar-rows", (files, storage.versions(shards)), fill)
    digest = f"{table.notes['digest']} {sorted(tags.items())}"
    return LidarRows(
        count=len(table), digest=digest, shards=table.columns["shard"], table=table, tags=tags
    )


def _files(storage: Storage, root: str) -> Iterator[tuple[str, str | None]]:
    """Paths with their clip's name, or with None for a shard."""
    name = base_name(root).lower()
    if not os.path.isdir(root) and name.endswith((".npz", *TAR_SUFFIXES)):
        with blame(root):
            storage.version(root)
        yield root, base_name(root) if name.endswith(".npz") else None
        return
    if not is_remote(root) and not os.path.isdir(root):
        found = (
            "is not a folder, a tar shard or an NPZ file"
            if os.path.exists(root)
            else "does not exist"
        )
        raise DataError(root, "", found)
    with blame(root):
        paths = storage.list_files(root)
    start = len(root.rstrip("/")) + 1
    clips = [(path, path[start:].lstrip("/")) for path in paths if path.lower().endswith(".npz")]
    yield from clips or ((path, None) for path in paths if path.lower().endswith(TAR_SUFFIXES))
