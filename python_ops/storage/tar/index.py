"""The stored index of shards: its format, and where it lies.

An index is a folder with a `ShardIndex` for each shard, and a summary that has every shard's
outlines. A loader plans from the summary, and opens a shard's own file when it needs that shard.
Each file is a line with the format's version, and then MessagePack compressed by zlib.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from isal import isal_zlib

from python_ops.errors import CacheError, Outage, StorageError, Unreachable, blame, redact
from python_ops.storage.files import Storage, for_each_file
from python_ops.storage.paths import base_name, beside, is_remote
from python_ops.storage.tar.members import BLOCK, Listing

VERSION = 1
SUMMARY = "summary"
FOLDER, SHAR_FOLDER = ".dali-index", "cuts.dali-index"
"""Hidden, so that "shards/*" does not match it. Lhotse would take a hidden name in a Shar folder
for a field, but passes over one that starts with "cuts."."""
AGAIN = "run `dali-pipelines index` on the shards"

_HEADING = re.compile(rb"dali-pipelines index (\d+)\n")
_SHAR_TAR = re.compile(r".+\.\d+\.tar")


class Outline(msgspec.Struct):
    """What planning needs to know of one kind of samples in a shard."""

    count: int
    fingerprint: str
    """Of the samples' names, sizes and sidecars."""
    numbers: bytes
    """Little-endian: each row's duration as float64, or each clip's shape as three int64."""
    encoding: str = ""
    """In which the sidecars were read."""
    text_fields: list[str] = []
    """The fields that hold nothing but text or whole numbers."""
    other_fields: list[str] = []


class ShardSummary(msgspec.Struct):
    size: int | None
    """Of the shard's file."""
    outlines: dict[str, Outline]
    """By what a loader calls its samples' files."""


class ShardIndex(msgspec.Struct):
    version: str
    """Of the file that was indexed. A copy has another, and is checked as it is read."""
    listing: Listing
    summary: ShardSummary
    sidecars: dict[int, bytes]
    """The content of each .json and .txt, by the place of its header."""
    seconds: dict[str, dict[int, float]] = {}
    """Likewise the lengths of the media files whose sidecars give none, for each outline."""


Summary = dict[str, ShardSummary]
"""By the shards' names."""


def encode(content: ShardIndex | Summary) -> bytes:
    packed = isal_zlib.compress(msgspec.msgpack.encode(content))
    return b"dali-pipelines index %d\n%b" % (VERSION, packed)


def read(storage: Storage, path: str, shape: Any) -> Any:
    """A file of an index, or None. Without one a loader is slower, but just as right."""
    if (content := read_if_there(storage, path)) is None:
        return None
    heading, why = _HEADING.match(content), "is damaged"
    if heading and int(heading[1]) != VERSION:
        why = f"has version {int(heading[1])}, but this release reads version {VERSION}"
    elif heading:
        try:
            unpacked = isal_zlib.decompress(memoryview(content)[heading.end() :])
            return msgspec.msgpack.decode(unpacked, type=shape)
        except (isal_zlib.IsalError, msgspec.DecodeError):  # type: ignore[misc]
            pass
    storage.cache.warn_once(f"the index {redact(path)} {why}, and is not used: {AGAIN}")
    return None


def read_if_there(storage: Storage, path: str) -> bytes | None:
    try:
        return storage.read(path)
    except (CacheError, Outage):
        raise
    except (Unreachable, StorageError):  # A bucket may refuse to say that a file is missing.
        return None


def folder_of(shard: str) -> str:
    """Without any credentials."""
    return redact(beside(shard, ""))


def in_index_dir(index_dir: str, shard: str) -> str:
    """The summary in `index_dir`. Each folder of shards has its own, as their names repeat."""
    folder = folder_of(shard) if is_remote(shard) else os.path.realpath(folder_of(shard))
    name = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    return beside(f"{index_dir.rstrip('/')}/", f"{name}/{SUMMARY}")


def file_of(summary: str, shard: str) -> str:
    """The `ShardIndex` that belongs with a summary."""
    return beside(summary, f"{base_name(shard)}.index")


def is_shar_tar(shard: str) -> bool:
    """Whether it is named as those of a Shar folder are, such as recording.000000.tar."""
    return bool(_SHAR_TAR.fullmatch(base_name(shard)))


def find_summary(storage: Storage, shard: str) -> str | None:
    """That of the shard's folder."""
    return _found(storage, shard)[0]


def index_versions(storage: Storage, shards: list[str]) -> list[str]:
    """For the key of what is cached from the shards' index, which may be outdated and be mended."""
    examples = {folder_of(shard): shard for shard in shards}.values()
    return for_each_file(lambda shard: _found(storage, shard)[1], examples)


def _found(storage: Storage, shard: str) -> tuple[str | None, str]:
    """The summary with its version, as they were when the loader first looked."""

    def look() -> tuple[str | None, str]:
        path = next(
            (path for path in _places(storage, shard) if read_if_there(storage, path)), None
        )
        return path, storage.version(path) if path else ""

    return storage.once((SUMMARY, folder_of(shard)), look)


def _places(storage: Storage, shard: str) -> Iterator[str]:
    if storage.index_dir:
        yield in_index_dir(storage.index_dir, shard)
    yield beside(shard, f"{FOLDER}/{SUMMARY}")
    if is_shar_tar(shard):
        yield beside(shard, f"{SHAR_FOLDER}/{SUMMARY}")


def stored_index(storage: Storage, shard: str) -> ShardIndex | None:
    """None unless the shard has one, and still has its size and its end."""
    summary = find_summary(storage, shard)
    if not (index := summary and read(storage, file_of(summary, shard), ShardIndex)):
        return None
    if index.version == storage.version(shard) or (
        index.summary.size == storage.size(shard) and ends_as_listed(storage, shard, index.listing)
    ):
        return index
    warn_of_change(storage, shard)
    return None


def ends_as_listed(storage: Storage, shard: str, listing: Listing) -> bool:
    """A tar is padded, so it can gain a member and keep its size. A gzipped one cannot."""
    if listing.damage or not base_name(shard).lower().endswith(".tar"):
        return not listing.damage
    with storage.open_archive(shard) as extent:
        extent.narrow(min(listing.end, extent.size), BLOCK * (listing.end + BLOCK <= extent.size))
        return extent.read(0, extent.size) == bytes(BLOCK)


def warn_of_change(storage: Storage, shard: str) -> None:
    storage.cache.warn_once(
        f"shards in {folder_of(shard)} have changed since they were indexed, and are listed "
        f"again, which is slow: {AGAIN}"
    )


def stored_outlines(storage: Storage, shards: list[str], kind: str) -> list[Outline] | None:
    """None unless all of the shards have one. No remote shard is asked whether it still fits."""

    def summary_of(shard: str) -> Summary | None:
        path = find_summary(storage, shard)
        return read(storage, path, Summary) if path else None

    folders = list(map(folder_of, shards))
    examples = dict(zip(folders, shards, strict=True))
    summaries = dict(zip(examples, for_each_file(summary_of, examples.values()), strict=True))
    if not any(summaries.values()):
        return None
    outlines = []
    for shard, folder in zip(shards, folders, strict=True):
        found = (summaries[folder] or {}).get(base_name(shard))
        if not found:
            text = f"{redact(shard)} is not indexed, so the start is slow: {AGAIN}"
            storage.cache.warn_once(text)
            return None
        with blame(shard):
            if kind not in found.outlines or not (
                is_remote(shard) or found.size == storage.size(shard)
            ):
                return None
        outlines.append(found.outlines[kind])
    return outlines
