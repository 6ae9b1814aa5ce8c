"""The clips under a folder or in tar shards."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np

from python_ops.errors import DataError, blame
from python_ops.plan.catalog import SourceRows
from python_ops.storage.files import Storage, each_file
from python_ops.storage.paths import base_name, is_remote
from python_ops.storage.tables import Table, TableWriter, cached_table
from python_ops.storage.tar.index import index_versions, stored_outlines
from python_ops.storage.tar.lazy import OutlinedTable, ShardTables, digest_by, shard_digest
from python_ops.storage.tar.members import TAR_SUFFIXES, Listing, Member
from python_ops.storage.tar.reading import FileRef, list_shard

OUTLINE = "clip"
"""What a stored index calls the outline of a shard's clips."""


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
    table: Table | OutlinedTable
    tags: Mapping[str, Any]
    clips: np.ndarray | None = None
    """After a survey, each row's clip in the table; else the row's own number."""
    starts: np.ndarray | None = None
    """With `hop`, each row's first sweep."""
    grids: np.ndarray | None = None
    """After a survey, the height and width of each row's sweeps."""

    @property
    def is_outlined(self) -> bool:
        return isinstance(self.table, OutlinedTable)

    def digest_by(self, shards: bool) -> str:
        return digest_by(self.table, self.digest, shards)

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
    storage.versions([root for root in roots if base_name(root).lower().endswith(".npz")])
    read = partial(_table, storage, files)
    table: Table | OutlinedTable
    if len(shards) == len(files) and (outlines := stored_outlines(storage, shards, OUTLINE)):
        table = OutlinedTable(ShardTables(shards, read), outlines, read)
        table.columns["shapes"] = np.frombuffer(b"".join(o.numbers for o in outlines), "<i8")
    else:
        table = read()
    digest = f"{table.notes['digest']} {sorted(tags.items())}"
    return LidarRows(
        count=len(table), digest=digest, shards=table.columns["shard"], table=table, tags=tags
    )


def clips_in(shard: str, listing: Listing) -> list[ClipFile]:
    """Damage counts as one more clip, so that its error is seen."""
    raw = os.fsencode(shard)
    members = [member for member in listing.members if member.name.lower().endswith(".npz")]
    clips = [ClipFile(raw, member.name.encode(), member) for member in members]
    return clips + [ClipFile(raw, b"", None, listing.damage)] * bool(listing.damage)


def fingerprint(clips: list[ClipFile]) -> str:
    facts = (b"%b %d\0" % (c.raw_name, c.member.size if c.member else 0) for c in clips)
    return hashlib.sha1(b"".join(facts), usedforsecurity=False).hexdigest()


def _table(storage: Storage, files: list[tuple[str, str | None]], only: int | None = None) -> Table:
    """Of all the files, or of the one with the number `only`."""
    files = files if only is None else [files[only]]
    shards = [path for path, name in files if name is None]

    def fill(table: TableWriter) -> None:
        listings = each_file(lambda number: list_shard(storage, shards[number]), shards)
        digest, fingerprints = hashlib.sha1(usedforsecurity=False), []
        numbers = table.column("shard", "i")
        with closing(listings):
            for number, (path, name) in enumerate(files):
                if name is None:
                    fingerprints.append(fingerprint(clips := clips_in(path, next(listings))))
                else:
                    clips = [ClipFile(os.fsencode(path), os.fsencode(name))]
                table.add([msgspec.msgpack.encode(clip) for clip in clips])
                numbers.extend([number] * len(clips))
                digest.update(b"".join(clip.raw_name + b"\0" for clip in clips))
        table.notes["digest"] = digest.hexdigest()
        if len(shards) == len(files):
            table.notes["shard_digest"] = shard_digest(fingerprints)

    key = files, storage.versions(shards), index_versions(storage, shards)
    return cached_table(storage.cache, "lidar-rows", key, fill)


def _files(storage: Storage, root: str) -> Iterator[tuple[str, str | None]]:
    """Paths with their clip's name, or with None for a shard."""
    name = base_name(root).lower()
    if not os.path.isdir(root) and name.endswith((".npz", *TAR_SUFFIXES)):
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
