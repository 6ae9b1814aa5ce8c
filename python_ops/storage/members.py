"""Matching the file names in a manifest with the members of tar shards."""

import posixpath
import re
from collections import defaultdict

from python_ops.errors import BadData
from python_ops.storage.files import Storage, for_each_file
from python_ops.storage.tars import Member, clean_name, tar_index

_SUB = re.compile(r"-sub\d+(?=(\.[^./]*)?$)")
Found = tuple[int, Member]
"""A shard's number, and a member of it."""


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


class Members:
    """By full name, else by unique base name, else by unique stem. "-subN" is ignored."""

    def __init__(self, storage: Storage, shards: list[str], extras: tuple[str, ...] = ()) -> None:
        """`extras` are the suffixes of members that, like texts, are never found by their stem."""
        indexes = for_each_file(lambda shard: tar_index(storage, shard), shards)
        self._shards = shards
        self._damage = [
            f"{s}: {i.damage}" for s, i in zip(shards, indexes, strict=True) if i.damage
        ]
        self._tiers: list[dict[str, list[Found]]] = [defaultdict(list) for _ in range(3)]
        self._claimed: dict[tuple[str, str], set[str]] = defaultdict(set)
        """The folders that rows name, by their last part and the file's base name."""
        for shard, index in enumerate(indexes):
            for member in index.members:
                found = (shard, member)
                self._tiers[0][member.name].append(found)
                self._tiers[1][posixpath.basename(member.name)].append(found)
                if not member.name.lower().endswith((".txt", ".json", ".cls", *extras)):
                    self._tiers[2][_stem(member.name)].append(found)

    def claim(self, path: str) -> None:
        """Say that a row names `path`, so that a namesake in another folder is not given it."""
        folder, base = posixpath.split(_SUB.sub("", clean_name(path)))
        if folder:
            self._claimed[posixpath.basename(folder), base].add(folder)

    def find(self, path: str, shard_id: int | None, by_stem: bool) -> Found:
        name = clean_name(path)
        forms = (str, posixpath.basename, _stem)[: 2 + by_stem]
        for tier, form in zip(self._tiers, forms, strict=False):
            for variant in name, _SUB.sub("", name):
                matches = tier.get(form(variant), [])
                if len(matches) > 1:
                    matches = [match for match in matches if match[0] == shard_id] or matches
                if len(matches) > 1:
                    listed = ", ".join(f"{m.name} in {self._shards[s]}" for s, m in matches[:4])
                    raise BadData(f"is ambiguous: it could be any of {listed}")
                if matches and not self._anothers(variant, matches[0][1].name):
                    return matches[0]
        raise BadData("; ".join(["is in none of the tar shards", *self._damage[:3]]))

    def _anothers(self, name: str, member: str) -> bool:
        """Whether `member` is another row's file that shares only its base name with `name`."""
        (ours, wanted), (theirs, found) = posixpath.split(name), posixpath.split(member)
        if not (ours and theirs) or _related(ours, theirs):
            return False
        keys = [(posixpath.basename(theirs), _SUB.sub("", base)) for base in (wanted, found)]
        return any(_related(other, theirs) for key in keys for other in self._claimed.get(key, ()))


def _related(folder: str, other: str) -> bool:
    return f"/{folder}".endswith(f"/{other}") or f"/{other}".endswith(f"/{folder}")
