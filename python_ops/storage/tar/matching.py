"""Matching the file names in a manifest with the members of tar shards."""

import posixpath
import re
import zlib
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import msgspec
import numpy as np

from python_ops.errors import BadData
from python_ops.storage.files import Storage, for_each_file
from python_ops.storage.paths import base_name
from python_ops.storage.tables import Table, TableWriter, cached_table
from python_ops.storage.tar.index import index_versions
from python_ops.storage.tar.members import Member, clean_name
from python_ops.storage.tar.reading import list_shard

_SUB = re.compile(r"-sub\d+(?=(\.[^./]*)?$)")
_NUMBER = re.compile(r"(?<!\d)(\d{1,9})\D*$")
Found = tuple[int, Member]
"""A shard's number, and a member of it."""


def shard_places(shards: list[str]) -> dict[int, int]:
    """For each `shard_id`, its shard's place in the list. It is the number in a name such as
    audio_10.tar, which a glob puts before audio_2.tar. Names that count from 1 are not ids."""
    numbers = [int(match[1]) for shard in shards if (match := _NUMBER.search(base_name(shard)))]
    are_ids = len(set(numbers)) == len(shards) and min(numbers, default=1) != 1
    return {
        number: place for place, number in enumerate(numbers if are_ids else range(len(shards)))
    }


def members_by_name(storage: Storage, shards: list[str], number: int) -> Table:
    """For `member_named`. It opens far sooner than a listing, which a full shuffle needs."""
    path = shards[number]

    def fill(table: TableWriter) -> None:
        members = list_shard(storage, path).members
        table.add(list(map(msgspec.msgpack.encode, members)))
        table.column("name", "I").extend(zlib.crc32(member.name.encode()) for member in members)

    key = path, storage.version(path), index_versions(storage, [path])
    return cached_table(storage.cache, "names", key, fill)


def member_named(table: Table, path: str) -> Member | None:
    """The only member that has the name, or that name without its "-subN"."""
    for name in (whole := clean_name(path)), _SUB.sub("", whole):
        places = np.flatnonzero(table.columns["name"] == zlib.crc32(name.encode(errors="replace")))
        members = (msgspec.msgpack.decode(table.record(n), type=Member) for n in places.tolist())
        if named := [member for member in members if member.name == name]:
            return named[0] if len(named) == 1 else None
    return None


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


def _is_piece(path: str) -> bool:
    """Whether it only says that a row is one more piece of a member, as "a-sub1.mp4" does."""
    return "/" not in path and "\\" not in path and bool(_SUB.search(path))


def _folder(name: str) -> str:
    return posixpath.basename(posixpath.dirname(name))


def _is_namesake(name: str, other: str, folders: set[tuple[str, str]]) -> bool:
    """dog/1.mp4 is not cat/1.mp4, if the `folders` beside cat have such files in a dog too."""
    ours, theirs = _folder(name), _folder(other)
    is_apart = bool(ours and theirs) and ours != theirs
    return is_apart and (ours, posixpath.splitext(other)[1]) in folders


class _Claim(NamedTuple):
    """The path that a member stands for."""

    strength: tuple[bool, int, bool]
    """Whether it is the member's name, how many parts both end in, and if it is a main file."""
    name: str
    rival: str | None = None
    """Another path that fits it just as well."""


class Members:
    """By full name, else by unique base name, else by unique stem. "-subN" is ignored.

    A member stands for one path only: of those that have claimed it, the one most like its name.
    """

    def __init__(self, storage: Storage, shards: list[str], extras: tuple[str, ...] = ()) -> None:
        """`extras` are the suffixes of members that, like texts, are never found by their stem."""
        indexes = for_each_file(lambda shard: list_shard(storage, shard), shards)
        self._shards, self._places = shards, shard_places(shards)
        self._damage = [
            f"{s}: {i.damage}" for s, i in zip(shards, indexes, strict=True) if i.damage
        ]
        self._tiers: list[dict[str, list[Found]]] = [defaultdict(list) for _ in range(3)]
        self._claims: dict[Found, _Claim] = {}
        self._folders: set[tuple[str, str]] = set()
        """The name of each member's folder, with the member's suffix."""
        self._row_folders: set[tuple[str, str]] = set()
        """The same for the paths that rows have claimed."""
        for shard, index in enumerate(indexes):
            for member in index.members:
                found = (shard, member)
                self._folders.add((_folder(member.name), posixpath.splitext(member.name)[1]))
                self._tiers[0][member.name].append(found)
                self._tiers[1][posixpath.basename(member.name)].append(found)
                if not member.name.lower().endswith((".txt", ".json", ".cls", *extras)):
                    self._tiers[2][_stem(member.name)].append(found)

    def place_of(self, shard_id: object) -> int | None:
        """The number of the shard that a row names. A tie between shards goes to that one."""
        return self._places.get(shard_id) if isinstance(shard_id, int) else None

    def claim(self, path: str, place: int | None, is_main: bool) -> Found | None:
        """Say that a row names `path`. All rows must have done so before any is found.

        Only a row's main file is found by its stem. It also wins a tie with a text or a sound file.
        """
        with suppress(BadData):
            found, name = self._match(path, place, is_main)
            if _is_piece(path):
                return found
            self._row_folders.add((_folder(name), posixpath.splitext(name)[1]))
            member = found[1].name
            ending = posixpath.commonprefix([n.split("/")[::-1] for n in (name, member)])
            claim = _Claim((name == member, len(ending), is_main), name)
            held = self._claims.setdefault(found, claim)
            if claim.strength > held.strength:
                self._claims[found] = claim
            elif claim.strength == held.strength and name != held.name:
                self._claims[found] = held._replace(rival=name)
            return found
        return None

    def find(self, path: str, place: int | None, is_main: bool) -> Found:
        found, name = self._match(path, place, is_main)
        if (claim := self._claims.get(found)) is None or _is_piece(path):
            return found
        member = f"{found[1].name} in {self._shards[found[0]]}"
        if claim.rival:
            raise BadData(
                f"is ambiguous: {member} could be {claim.name} or {claim.rival}. Give the tar the "
                "folders of the rows' paths, or the files distinct names"
            )
        if claim.name != name:
            raise BadData(f"is in none of the tar shards: {member} is {claim.name}")
        if _is_namesake(found[1].name, name, self._row_folders):
            raise BadData(f"is in none of the tar shards: {member} is of another folder")
        return found

    def _match(self, path: str, place: int | None, by_stem: bool) -> tuple[Found, str]:
        """The member, and the path in its plainest spelling."""
        name = clean_name(path)
        if name not in self._tiers[0]:
            name = clean_name(posixpath.normpath(name.replace("\\", "/")))
        forms = (str, posixpath.basename, _stem)[: 2 + by_stem]
        for tier, form in zip(self._tiers, forms, strict=False):
            for variant in name, _SUB.sub("", name):
                matches = tier.get(form(variant), [])
                if len(matches) > 1:
                    matches = [match for match in matches if match[0] == place] or matches
                if len(matches) > 1:
                    listed = ", ".join(f"{m.name} in {self._shards[s]}" for s, m in matches[:4])
                    raise BadData(f"is ambiguous: it could be any of {listed}")
                if matches and not _is_namesake(variant, matches[0][1].name, self._folders):
                    return matches[0], variant
        raise BadData("; ".join(["is in none of the tar shards", *self._damage[:3]]))
