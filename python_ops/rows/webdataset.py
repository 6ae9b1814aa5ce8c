"""WebDataset samples: a shard's media files, each with the sidecar files that share its key."""

import posixpath
import zlib
from typing import Any

from python_ops.errors import BadData
from python_ops.storage.files import Storage
from python_ops.storage.lines import decode_text, parse_object, read_small
from python_ops.storage.tars import Member, Sidecar, open_member, tar_index


class ShardSamples:
    """The samples of one shard. There is one for each member with one of the media `suffixes`."""

    def __init__(self, storage: Storage, path: str, suffixes: tuple[str, ...], noun: str) -> None:
        """`noun` is what errors call the media files, in the plural."""
        self._storage, self._path, self._suffixes, self._noun = storage, path, suffixes, noun
        index = tar_index(storage, path)
        self.damage = index.damage
        self.media = [member for member in index.members if member.name.lower().endswith(suffixes)]
        self._by_name: dict[str, list[Member]] = {}
        for member in index.members:
            self._by_name.setdefault(self._shared_name(member.name), []).append(member)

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
        for suffix in ".json", ".txt":
            if sidecar := self.sidecar(media, suffix):
                with open_member(self._storage, self._path, sidecar) as extent:
                    content = read_small(extent)
                read.append(Sidecar(sidecar.name, sidecar.header, zlib.crc32(content)))
                try:
                    if suffix == ".json":
                        fields = parse_object(decode_text(content, encoding).encode())
                    elif fields.get("text") is None:
                        lines = decode_text(content, encoding).splitlines()
                        fields["text"] = " ".join(lines).strip()
                except BadData as error:
                    raise BadData(f"{sidecar.name} {error}") from None
        return fields, tuple(read)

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
                f"is ambiguous: the shard has {len(namesakes)} {self._noun} of this name, "
                f"but {len(sidecars)} named {sidecars[0].name}"
            )
        return sidecars[namesakes.index(media)]
