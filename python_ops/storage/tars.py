"""The member index of tar shards, for video, LiDAR and Shar alike."""

import sys
import tarfile
import unicodedata
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import msgspec

from python_ops.errors import (
    BadData,
    CacheError,
    CacheTooSmall,
    Unreachable,
    raise_machine_fault,
    reading,
)
from python_ops.storage.extents import Extent, HeldExtent, MemoryExtent, RemoteExtent
from python_ops.storage.files import Storage
from python_ops.storage.held import find_held, held_stamp
from python_ops.storage.lines import MOST_LINE_BYTES
from python_ops.storage.remote import Changed, RangesIgnored

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
ONE_REQUEST = 2 * 1024 * 1024  # Larger remote members are read in ranges, as far as needed.
_HEADER_BYTES, _DENSE_BYTES = 16 * 1024, 1024 * 1024  # a request, while a remote tar is listed
_SMALL_MEMBER, _ENOUGH_TO_JUDGE = 256 * 1024, 8

_RULES = 2
"""Raise it when cached indexes are not to be trusted any longer."""


class _Copied(Exception):
    """A remote tar is now in the cache, and is to be listed from there."""


class Sidecar(msgspec.Struct, array_like=True, frozen=True):
    """A member whose content was copied into an index, such as a video's text."""

    name: str
    header: int
    crc: int


class Member(
    msgspec.Struct, array_like=True, frozen=True, omit_defaults=True, repr_omit_defaults=True
):
    name: str
    header: int
    start: int
    size: int
    header_crc: int
    """Tells, at each read, whether the shard still has this member here."""
    sidecars: tuple[Sidecar, ...] = ()
    version: str = ""
    """Of the shard, when the sidecars were read. In any other they must be checked."""


class TarIndex(msgspec.Struct):
    members: list[Member]
    damage: str = ""
    """Why the members after these cannot be listed; empty for a sound shard."""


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


def clean_name(name: str) -> str:
    """A member's name without "./", and with accents composed, as macOS does not write them."""
    name = "/".join(part for part in name.split("/") if part not in ("", "."))
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def tar_index(storage: Storage, path: str) -> TarIndex:
    """A shard's regular files in order. Each version of a shard is scanned once per machine."""
    try:
        return _cached_index(storage, path)
    except (Changed, RangesIgnored):
        storage.refresh(path)
        return _cached_index(storage, path)


def open_member(storage: Storage, path: str, member: Member) -> Extent:
    """A member's bytes. If the shard was rewritten, they are found through a fresh index."""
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


def _cached_index(storage: Storage, path: str) -> TarIndex:
    cache, key = storage.cache, (_RULES, path, storage.version(path))

    def write(out: BinaryIO) -> None:
        index = _scan(storage, path)
        if index.damage and storage.discard_archive(path):  # The damage may be the copy's alone.
            index = _scan(storage, path)
        out.write(msgspec.msgpack.encode(index))

    for _ in range(2):
        with cache.open("tar", key, write) as file, reading(cache.folder):
            try:
                return msgspec.msgpack.decode(file.read(), type=TarIndex)
            except msgspec.DecodeError:  # torn by a power cut
                cache.discard("tar", key)
    raise CacheError.of(cache.folder, OSError("an index cannot be read back from it"))


def _open_moved(storage: Storage, path: str, member: Member) -> Extent:
    storage.refresh(path, is_shard=True)
    index = tar_index(storage, path)
    moved = [found for found in index.members if found.name == member.name]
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
    raise BadData(index.damage or f"the shard has changed, and has no one member {member.name}")


def _check_sidecars(storage: Storage, path: str, member: Member) -> None:
    """A new video must not be given the text of the one that it has replaced."""
    members = tar_index(storage, path).members
    for sidecar in member.sidecars:
        named = [found for found in members if found.name == sidecar.name]
        named = [found for found in named if found.header == sidecar.header] or named
        if len(named) == 1 and named[0].size <= MOST_LINE_BYTES:
            with open_member(storage, path, named[0]) as extent:
                if zlib.crc32(extent.read(0, extent.size)) == sidecar.crc:
                    continue
        raise BadData(
            f"the shard was replaced after it was indexed, and {sidecar.name} is no longer the "
            "same: build the loader again"
        )


def _open_if_unmoved(storage: Storage, path: str, member: Member) -> Extent | None:
    head, stop, found = member.start - member.header, member.start + member.size, None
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
        if zlib.crc32(header) == member.header_crc:
            part.narrow(offset + head, member.size)
            found = part
        return found
    finally:
        if found is not extent:
            extent.close()


def _scan(storage: Storage, path: str) -> TarIndex:
    """The index is stored, so only what the shard's own bytes show may count as its damage."""
    members: dict[int, Member] = {}
    outer = sys.exc_info()[1]
    try:
        try:
            _list_members(storage, path, members, may_copy=True)
        except _Copied:
            _list_members(storage, path, members, may_copy=False)
    except (Unreachable, CacheTooSmall):
        raise
    except (BadData, tarfile.TarError, ValueError, OverflowError, RecursionError, OSError) as error:
        if isinstance(error, OSError) and (error.errno or isinstance(error, CacheError)):
            raise
        raise_machine_fault(error, outer)
        verdict = "" if isinstance(error, BadData) else "is cut off or not a tar: "
        return TarIndex(list(members.values()), f"the shard {verdict}{error}")
    return TarIndex(list(members.values()))


def _list_members(storage: Storage, path: str, members: dict[int, Member], may_copy: bool) -> None:
    with storage.open_archive(path) as extent, extent.file() as file:
        if isinstance(extent, RemoteExtent):
            extent.block_bytes = _HEADER_BYTES
        for count, (header, member) in enumerate(_members(extent, file), 1):
            members[header] = member
            if isinstance(extent, RemoteExtent) and count >= _ENOUGH_TO_JUDGE:
                # Among small members, fetching everything is quicker than asking for each header.
                is_dense = header < count * _SMALL_MEMBER
                extent.block_bytes = _DENSE_BYTES if is_dense else _HEADER_BYTES
                if is_dense and may_copy and extent.size - header > _DENSE_BYTES:
                    if storage.keep_archive(path):
                        raise _Copied
                    may_copy = False


def _members(extent: Extent, file: BinaryIO) -> Iterator[tuple[int, Member]]:
    """Each with the place of its header. A hard link is its target under another name."""
    by_name: dict[str, Member] = {}
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="replace") as archive:
        while info := archive.next():
            if archive.offset <= info.offset or info.size < 0:
                raise BadData(f"has a damaged header at byte {info.offset}")
            name = clean_name(info.name)
            if name.rpartition("/")[2].startswith("._") or name.startswith("__MACOSX/"):
                continue
            if info.islnk() and (target := by_name.get(clean_name(info.linkname))):
                yield info.offset, msgspec.structs.replace(target, name=name)
            elif info.isreg() and not info.issparse():
                if info.offset_data + info.size > extent.size:
                    raise BadData(f"is cut off in the middle of {name}")
                crc = zlib.crc32(extent.read(info.offset, info.offset_data - info.offset))
                by_name[name] = Member(name, info.offset, info.offset_data, info.size, crc)
                yield info.offset, by_name[name]
        # tarfile takes a missing or damaged header for the end of the archive.
        if archive.offset + 512 > extent.size or any(extent.read(archive.offset, 512)):
            raise BadData(f"is cut off or damaged at byte {archive.offset}")
