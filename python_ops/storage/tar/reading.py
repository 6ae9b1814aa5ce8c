"""Listing a shard, and reading its members. No listing is trusted further than it is checked."""

import zlib
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from python_ops.errors import BadData
from python_ops.storage.extents import Extent, HeldExtent, MemoryExtent, RemoteExtent
from python_ops.storage.files import Storage
from python_ops.storage.held import find_held, held_stamp
from python_ops.storage.lines import MOST_LINE_BYTES
from python_ops.storage.remote import Changed, RangesIgnored
from python_ops.storage.tar import wds2idx
from python_ops.storage.tar.index import ShardIndex, index_versions, stored_index, warn_of_change
from python_ops.storage.tar.members import Listing, Member
from python_ops.storage.tar.scan import scan

T = TypeVar("T")

ONE_REQUEST = 2 * 1024 * 1024  # Larger remote members are read in ranges, as far as needed.

_RULES = 3
"""Raise it when cached listings are not to be trusted any longer."""


class FileRef(NamedTuple):
    """A loose file, or a member of the shard at `path`."""

    path: str
    member: Member | None = None

    def open(self, storage: Storage) -> Extent:
        if self.member is None:
            return storage.open(self.path)
        return open_member(storage, self.path, self.member)

    def identity(self, storage: Storage) -> tuple[str, str, Member | None]:
        """A cache key that changes with the content, found without reading any."""
        return self.path, storage.version(self.path), self.member


def list_shard(storage: Storage, path: str) -> Listing:
    """From the shard's index, if it has one. Each version of a shard is listed once per machine."""

    def make() -> Listing:
        if index := stored_index(storage, path):
            return index.listing
        return wds2idx.listing_of(storage, path) or _scanned(storage, path)

    return _cached(storage, "listing", path, make, index_versions(storage, [path]))


def shard_index(storage: Storage, path: str) -> ShardIndex | None:
    return _while_unchanged(storage, path, lambda: stored_index(storage, path))


def open_member(storage: Storage, path: str, member: Member) -> Extent:
    """A member's bytes. If the shard was rewritten, they are found through a fresh listing."""
    try:
        extent = _open_if_unmoved(storage, path, member)
    except (Changed, RangesIgnored):
        extent = None
    extent = extent or _open_moved(storage, path, member)
    try:
        if member.sidecars and storage.version(path) != member.version:
            _check_sidecars(storage, path, member)
    except BaseException:
        extent.close()
        raise
    return extent


def _scanned(storage: Storage, path: str) -> Listing:
    return _cached(storage, "tar", path, lambda: scan(storage, path))


def _cached(
    storage: Storage, kind: str, path: str, make: Callable[[], Listing], *key: object
) -> Listing:
    def load() -> Listing:
        whole_key = _RULES, path, storage.version(path), *key
        return storage.cache.load_value(kind, whole_key, Listing, make)

    return _while_unchanged(storage, path, load)


def _while_unchanged(storage: Storage, path: str, work: Callable[[], T]) -> T:
    try:
        return work()
    except (Changed, RangesIgnored):
        storage.refresh(path)
        return work()


def _open_moved(storage: Storage, path: str, member: Member) -> Extent:
    storage.refresh(path, is_shard=True)
    listing = _scanned(storage, path)
    if member.header_crc is None or list_shard(storage, path) != listing:
        warn_of_change(storage, path)
    moved = [found for found in listing.members if found.name == member.name]
    moved = [
        found
        for found in moved
        if found.header == member.header and found.header_crc == member.header_crc
    ] or moved
    if len(moved) == 1:
        if extent := _open_if_unmoved(storage, path, moved[0]):
            return extent
        storage.discard_archive(path)  # It may be torn. Another worker may have dropped it already.
        if extent := _open_if_unmoved(storage, path, moved[0]):
            return extent
    raise BadData(listing.damage or f"the shard has changed, and has no one member {member.name}")


def _check_sidecars(storage: Storage, path: str, member: Member) -> None:
    """A new video must not be given the text of the one that it has replaced."""
    for sidecar in member.sidecars:
        was = sidecar.member
        if not (extent := _open_if_unmoved(storage, path, was)):
            named = [found for found in _scanned(storage, path).members if found.name == was.name]
            named = [found for found in named if found.header == was.header] or named
            extent = open_member(storage, path, named[0]) if len(named) == 1 else None
        if extent:
            with extent:
                size = extent.size
                if size <= MOST_LINE_BYTES and zlib.crc32(extent.read(0, size)) == sidecar.crc:
                    continue
        raise BadData(
            f"the shard was replaced after it was indexed, and {was.name} is no longer the same: "
            "build the loader again, after `dali-pipelines index` if the shard has an index"
        )


def _open_if_unmoved(storage: Storage, path: str, member: Member) -> Extent | None:
    head, stop, found = member.start - member.header, member.stop, None
    held = held_stamp(path) and find_held(path, storage.stamp(path), member.header, stop)
    extent = HeldExtent(*held, stop - member.header) if held else storage.open_archive(path)
    try:
        part, offset = extent, 0 if held else member.header
        if offset + head + member.size > extent.size:
            return None
        if isinstance(extent, RemoteExtent):
            whole = member.size <= ONE_REQUEST
            data = extent.read_exactly(member.header, head + member.size * whole)
            header = data[:head]
            if whole:
                part, offset = MemoryExtent(data), 0
        else:
            header = extent.read(offset, head)
        if _is_header_of(header, member):
            part.narrow(offset + head, member.size)
            found = part
        return found
    finally:
        if found is not extent:
            extent.close()


def _is_header_of(header: bytes, member: Member) -> bool:
    if member.header_crc is None:
        return wds2idx.is_header_of(header, member)
    return zlib.crc32(header) == member.header_crc
