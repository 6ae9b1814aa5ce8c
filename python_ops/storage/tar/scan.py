"""Listing a tar shard by reading its headers."""

import sys
import tarfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from python_ops.errors import BadData, CacheError, CacheTooSmall, Unreachable, raise_machine_fault
from python_ops.storage.extents import Extent, RemoteExtent
from python_ops.storage.files import Storage
from python_ops.storage.lines import MOST_LINE_BYTES
from python_ops.storage.tar.members import BLOCK, Listing, Member, clean_name, is_macos_litter

SMALL_MEMBER = 256 * 1024
"""Among members this small, fetching everything is quicker than asking for each."""
_HEADER_BYTES, _DENSE_BYTES = 16 * 1024, 1024 * 1024  # a request, while a remote tar is listed
_ENOUGH_TO_JUDGE = 8


class _Copied(Exception):
    """A remote tar is now in the cache, and is to be listed from there."""


def scan(storage: Storage, path: str, sidecars: dict[int, bytes] | None = None) -> Listing:
    """`sidecars` gets the content of each .json and .txt, by the place of its header."""
    listing = _scan(storage, path, sidecars)
    if listing.damage and storage.discard_archive(path):  # The damage may be the copy's alone.
        listing = _scan(storage, path, sidecars)
    return listing


def _scan(storage: Storage, path: str, sidecars: dict[int, bytes] | None) -> Listing:
    """The listing is stored, so only what the shard's own bytes show may count as its damage."""
    listing, outer = Listing([]), sys.exc_info()[1]
    try:
        try:
            _fill(listing, storage, path, sidecars, may_copy=True)
        except _Copied:
            _fill(listing := Listing([]), storage, path, sidecars, may_copy=False)
    except (Unreachable, CacheTooSmall):
        raise
    except (BadData, tarfile.TarError, ValueError, OverflowError, RecursionError, OSError) as error:
        if isinstance(error, OSError) and (error.errno or isinstance(error, CacheError)):
            raise
        raise_machine_fault(error, outer)
        verdict = "" if isinstance(error, BadData) else "is cut off or not a tar: "
        listing.damage = f"the shard {verdict}{error}"
    return listing


def _fill(
    listing: Listing, storage: Storage, path: str, sidecars: dict[int, bytes] | None, may_copy: bool
) -> None:
    with storage.open_archive(path) as extent, extent.file() as file:
        if isinstance(extent, RemoteExtent):
            extent.block_bytes = _HEADER_BYTES
        for count, (header, member) in enumerate(_members(listing, extent, file), 1):
            listing.members.append(member)
            is_text = member.name.endswith((".json", ".txt")) and member.size <= MOST_LINE_BYTES
            if is_text and sidecars is not None:
                sidecars[member.header] = extent.read(member.start, member.size)
            if isinstance(extent, RemoteExtent) and count >= _ENOUGH_TO_JUDGE:
                is_dense = header < count * SMALL_MEMBER
                extent.block_bytes = _DENSE_BYTES if is_dense else _HEADER_BYTES
                if is_dense and may_copy and extent.size - header > _DENSE_BYTES:
                    if storage.keep_archive(path):
                        raise _Copied
                    may_copy = False


def _members(listing: Listing, extent: Extent, file: BinaryIO) -> Iterator[tuple[int, Member]]:
    """Each with the place of its header. A hard link is its target under another name."""
    by_name: dict[str, Member] = {}
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="replace") as archive:
        while info := archive.next():
            if archive.offset <= info.offset or info.size < 0:
                raise BadData(f"has a damaged header at byte {info.offset}")
            name = clean_name(info.name)
            if is_macos_litter(name):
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
        if archive.offset + BLOCK > extent.size or any(extent.read(archive.offset, BLOCK)):
            raise BadData(f"is cut off or damaged at byte {archive.offset}")
        listing.end = archive.offset
