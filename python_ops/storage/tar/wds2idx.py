"""The index files that DALI's `wds2idx` writes.

After a heading, each line is a sample: for each of its files the suffix, offset, size and name.
"""

import re
import tarfile
from contextlib import suppress

from python_ops.storage.files import Storage
from python_ops.storage.paths import base_name, beside
from python_ops.storage.tar import index
from python_ops.storage.tar.members import BLOCK, Listing, Member, clean_name, is_macos_litter

_NAMES = ("{}.idx", "{}.tar.idx", "dali_index/{}.index")  # The last is NeMo's.
_HEADING = re.compile(rb"v1\.2 (\d+)")
_FILE = re.compile(rb"([^ ]*) (\d+) (\d+) (.*?\.\1)(?: |$)")
_LONGEST_NAME = 100  # A longer one, or one that is not ASCII, is in the block before the header.


def listing_of(storage: Storage, shard: str) -> Listing | None:
    """None unless the shard has such a file, and ends where that says."""
    if not base_name(shard).endswith(".tar"):
        return None

    def paths() -> list[str]:
        names = [name.format(base_name(shard).removesuffix(".tar")) for name in _NAMES]
        folders = [shard, *([f"{storage.index_dir.rstrip('/')}/"] if storage.index_dir else [])]
        return [beside(folder, name) for folder in folders for name in names]

    def look() -> int | None:
        return next((n for n, path in enumerate(paths()) if _parsed(storage, path)), None)

    # One shard shows how all in its folder name theirs.
    choice = storage.once(("wds2idx", index.folder_of(shard)), look)
    listing = None if choice is None else _parsed(storage, paths()[choice])
    if listing and not index.ends_as_listed(storage, shard, listing):
        index.warn_of_change(storage, shard)
        return None
    return listing


def is_header_of(header: bytes, member: Member) -> bool:
    with suppress(tarfile.HeaderError):
        info = tarfile.TarInfo.frombuf(header[-BLOCK:], "utf-8", "replace")
        long_name = re.match(rb"(?:.*?\d+ path=)?([^\0\n]*)", header, re.DOTALL)
        assert long_name
        name = info.name if len(header) == BLOCK else long_name[1].decode(errors="replace")
        return info.isreg() and (clean_name(name), info.size) == (member.name, member.size)
    return False


def _parsed(storage: Storage, path: str) -> Listing | None:
    heading, *lines = (index.read_if_there(storage, path) or b"").splitlines() or [b""]
    if not (match := _HEADING.fullmatch(heading)) or not 0 < int(match[1]) == len(lines):
        return None
    members, end, gaps = [], 0, list[tuple[int, bool]]()
    for line in lines:
        files = list(_FILE.finditer(line))
        if sum(len(file[0]) for file in files) != len(line):
            return None
        for _, start, size, raw in (file.groups() for file in files):
            name = clean_name(raw.decode(errors="replace"))
            is_long = not raw.isascii() or len(raw) > _LONGEST_NAME
            if (header := int(start) - BLOCK * (1 + is_long)) < end:
                return None
            gaps.append((int(start) - BLOCK - end, is_long))
            member = Member(name, header, int(start), int(size), None)
            members += [] if is_macos_litter(name) else [member]
            end = member.stop + -member.stop % BLOCK
    if not _has_only_headers(gaps):
        storage.cache.warn_once(
            f"shards in {index.folder_of(path)} may hold links that wds2idx leaves out, and are "
            f"listed without it, which is slow: {index.AGAIN}"
        )
        return None
    return Listing(members, end=end)


def _has_only_headers(gaps: list[tuple[int, bool]]) -> bool:
    """Given the bytes before each file's header, and whether its name is long. Extended headers
    take two blocks, and either all files have one or those with long names. No link comes first."""
    return bool(gaps) and any(
        gaps[0][0] >= usual and all(gap == (2 * BLOCK if long else usual) for gap, long in gaps[1:])
        for usual in (0, 2 * BLOCK)
    )
