"""WebDataset samples: a shard's media files, each with the sidecar files that share its key."""

import hashlib
import math
import posixpath
import zlib
from collections.abc import Callable
from typing import Any

from python_ops.errors import BadData
from python_ops.rows.columns import Schema
from python_ops.storage.extents import Extent
from python_ops.storage.files import Storage
from python_ops.storage.lines import decode_text, parse_object, read_small
from python_ops.storage.paths import is_remote
from python_ops.storage.tar.index import ShardIndex
from python_ops.storage.tar.members import Listing, Member, Sidecar
from python_ops.storage.tar.reading import list_shard, open_member
from python_ops.storage.tar.scan import SMALL_MEMBER

Measure = Callable[[Extent], float | None]
"""Gives the seconds of a media file."""

_FEW_REQUESTS = 64


class ShardSamples:
    """The samples of one shard. There is one for each member that is a media file."""

    def __init__(
        self, storage: Storage, path: str, index: ShardIndex | None, schema: Schema
    ) -> None:
        self._storage, self._path, self._index = storage, path, index
        self._suffixes, self._noun = schema.member_suffixes, schema.noun
        listing = index.listing if index else list_shard(storage, path)
        self._hash = hashlib.sha1(listing.damage.encode(errors="replace"), usedforsecurity=False)
        self.damage = listing.damage
        self.media = [m for m in listing.members if m.name.lower().endswith(self._suffixes)]
        self._by_name: dict[str, list[Member]] = {}
        for member in listing.members:
            self._by_name.setdefault(self._shared_name(member.name), []).append(member)
        if _is_better_copied(path, listing):
            storage.keep_archive(path)

    @property
    def fingerprint(self) -> str:
        """Of the samples whose `fields` have been read."""
        return self._hash.hexdigest()

    def seconds(self, media: Member, measure: Measure) -> float:
        """NaN if the file does not say."""
        known = self._index.seconds.setdefault(self._noun, {}) if self._index else {}
        if media.header not in known:
            with open_member(self._storage, self._path, media) as extent:
                known[media.header] = measure(extent) or math.nan
        return known[media.header]

    def named(self, name: str) -> list[Member]:
        """Every member that has exactly this name."""
        return [member for member in self._namesakes(name) if member.name == name]

    def sidecar(self, media: Member, suffix: str) -> Member | None:
        """The member of `media`'s sample that has this suffix."""
        folder, base = posixpath.split(media.name)
        # WebDataset's key ends at the first dot, but names with dots of their own are common.
        keys = posixpath.splitext(media.name)[0], posixpath.join(folder, base.partition(".")[0])
        for key in keys:
            if sidecars := self._by_name.get(key + suffix):
                return self._paired(media, sidecars)
        return None

    def fields(self, media: Member) -> tuple[dict[str, Any], tuple[Sidecar, ...]]:
        """The fields of a sample's .json, with its .txt as the default "text"; and those files."""
        fields: dict[str, Any] = {}
        read, encoding = [], self._storage.encoding
        self._hash.update(f"\0{media.name} {media.size}".encode())
        for suffix in ".json", ".txt":
            if sidecar := self.sidecar(media, suffix):
                read.append(Sidecar(sidecar, zlib.crc32(content := self._content(sidecar))))
                self._hash.update(b" %d" % read[-1].crc)
                try:
                    if suffix == ".json":
                        fields = parse_object(decode_text(content, encoding).encode())
                    elif fields.get("text") is None:
                        lines = decode_text(content, encoding).splitlines()
                        fields["text"] = " ".join(lines).strip()
                except BadData as error:
                    raise BadData(f"{sidecar.name} {error}") from None
        return fields, tuple(read)

    def _content(self, sidecar: Member) -> bytes:
        if self._index and sidecar.header in self._index.sidecars:
            return self._index.sidecars[sidecar.header]
        with open_member(self._storage, self._path, sidecar) as extent:
            return read_small(extent)

    def _shared_name(self, name: str) -> str:
        """One name for media files that differ only in suffix, as they would share a sidecar."""
        is_media = name.lower().endswith(self._suffixes)
        return posixpath.splitext(name)[0] + self._suffixes[0] if is_media else name

    def _namesakes(self, name: str) -> list[Member]:
        return self._by_name.get(self._shared_name(name), [])

    def _paired(self, media: Member, sidecars: list[Member]) -> Member:
        """`media`'s own sidecar. Names repeat in joined shards, and an updated file comes last."""
        namesakes = self._namesakes(media.name)
        distinct = len({member.name for member in namesakes}) == len(namesakes)
        if len(namesakes) == 1 or (len(sidecars) == 1 and distinct):
            return sidecars[-1]
        if len(namesakes) != len(sidecars):
            raise BadData(
                f"is ambiguous: the shard has {len(namesakes)} {self._noun}s of this name, "
                f"but {len(sidecars)} named {sidecars[0].name}"
            )
        return sidecars[namesakes.index(media)]


def _is_better_copied(path: str, listing: Listing) -> bool:
    """Whether a shard that `wds2idx` has listed has too many sidecars to ask for each."""
    members = listing.members
    if not (members and members[0].header_crc is None and is_remote(path)):
        return False
    sidecars = sum(member.name.endswith((".json", ".txt")) for member in members)
    return sidecars > _FEW_REQUESTS and listing.end < len(members) * SMALL_MEMBER
