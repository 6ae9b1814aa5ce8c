"""The member index of tar shards, for video, LiDAR and Shar alike."""

import tarfile
import unicodedata
import zlib
from typing import BinaryIO, NamedTuple

import msgspec

from python_ops.errors import BadData, Unreachable
from python_ops.storage.extents import Extent, MemoryExtent, RemoteExtent
from python_ops.storage.files import Storage

_ONE_REQUEST = 2 * 1024 * 1024  # Larger remote members are read in ranges, as far as needed.


class Member(msgspec.Struct, array_like=True, frozen=True):
    name: str
    header: int
    start: int
    size: int
    header_crc: int
    """Tells, at each read, whether the shard still has this member here."""


class TarIndex(msgspec.Struct):
    members: list[Member]
    damage: str = ""
    """Why the members after these cannot be listed; empty for a sound shard."""


class Place(NamedTuple):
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
    key = (path, storage.version(path))

    def write(out: BinaryIO) -> None:
        out.write(msgspec.msgpack.encode(_scan(storage, path)))

    for _ in range(2):
        with storage.cache.open("tar", key, write) as file:
            try:
                return msgspec.msgpack.decode(file.read(), type=TarIndex)
            except msgspec.DecodeError:  # torn by a power cut
                storage.cache.discard("tar", key)
    raise OSError(f"the index of {path} cannot be read back from cache_dir")


def open_member(storage: Storage, path: str, member: Member) -> Extent:
    """A member's bytes. If the shard was rewritten, they are found through a fresh index."""
    try:
        if extent := _open_if_unmoved(storage, path, member):
            return extent
    except Unreachable:
        before = storage.version(path)
        storage.forget(path)
        if storage.version(path) == before:
            raise
    storage.forget(path)
    index = tar_index(storage, path)
    moved = [found for found in index.members if found.name == member.name]
    if len(moved) == 1 and (extent := _open_if_unmoved(storage, path, moved[0])):
        return extent
    raise BadData(index.damage or f"the shard has changed, and has no one member {member.name}")


def _open_if_unmoved(storage: Storage, path: str, member: Member) -> Extent | None:
    extent = storage.open_archive(path)
    head, found = member.start - member.header, None
    try:
        if member.start + member.size > extent.size:
            return None
        part, offset = extent, member.header
        if isinstance(extent, RemoteExtent):
            whole = member.size <= _ONE_REQUEST
            data = extent.read_exactly(member.header, head + member.size * whole)
            header = data[:head]
            if whole:
                part, offset = MemoryExtent(data), 0
        else:
            header = extent.read(member.header, head)
        if zlib.crc32(header) == member.header_crc:
            part.narrow(offset + head, member.size)
            found = part
        return found
    finally:
        if found is not extent:
            extent.close()


def _scan(storage: Storage, path: str) -> TarIndex:
    members: dict[int, Member] = {}
    try:
        with storage.open_archive(path) as extent, extent.file() as file:
            _list_members(extent, file, members)
    except Unreachable:
        raise
    except BadData as error:
        return TarIndex(list(members.values()), f"the shard {error}")
    except (tarfile.TarError, ValueError, OverflowError, RecursionError, OSError) as error:
        return TarIndex(list(members.values()), f"the shard is cut off or not a tar: {error}")
    return TarIndex(list(members.values()))


def _list_members(extent: Extent, file: BinaryIO, members: dict[int, Member]) -> None:
    by_name: dict[str, Member] = {}
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="replace") as archive:
        while info := archive.next():
            if archive.offset <= info.offset or info.size < 0:
                raise BadData(f"has a damaged header at byte {info.offset}")
            name = clean_name(info.name)
            if name.rpartition("/")[2].startswith("._") or name.startswith("__MACOSX/"):
                continue
            if info.islnk() and (target := by_name.get(clean_name(info.linkname))):
                members[info.offset] = msgspec.structs.replace(target, name=name)
            elif info.isreg() and not info.issparse():
                if info.offset_data + info.size > extent.size:
                    raise BadData(f"is cut off in the middle of {name}")
                crc = zlib.crc32(extent.read(info.offset, info.offset_data - info.offset))
                member = Member(name, info.offset, info.offset_data, info.size, crc)
                members[info.offset] = by_name[name] = member
        # tarfile takes a missing or damaged header for the end of the archive.
        if archive.offset + 512 > extent.size or any(extent.read(archive.offset, 512)):
            raise BadData(f"is cut off or damaged at byte {archive.offset}")
