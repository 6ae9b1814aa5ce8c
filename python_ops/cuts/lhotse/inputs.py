"""Reading manifests, Shar folders and `CutSet`s, each as a sequence of unparsed items."""

import os
import posixpath
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from python_ops.errors import BadData, DataError, blame
from python_ops.storage.files import Storage, for_each_file
from python_ops.storage.lines import decode_line, json_lines, parse_object, read_small, text_lines
from python_ops.storage.paths import base_name, is_remote
from python_ops.storage.tar.members import clean_name
from python_ops.storage.tar.reading import FileRef, list_shard

_SHAR_FILE = re.compile(r"(.+)\.(\d+)\.(tar|jsonl)(\.gz)?")
AUDIO_FIELDS = ("recording", "target_audio")
_JSON = ".json", ".jsonl"
_MANIFEST_SUFFIXES = (*_JSON, ".gz", ".txt")


class Item(NamedTuple):
    file: str
    line: int
    content: dict[str, Any] | BadData
    shar: dict[str, FileRef | str] = {}  # noqa: RUF012
    is_moshi: bool = False
    """Whether the cut was made from a row of moshi-finetune's, whose roles go by channel."""


def shar_shards(storage: Storage, path: str) -> list[dict[str, str]] | None:
    """For each shard of a Shar folder, its file for each field. None if `path` is no folder."""
    if is_remote(path) and base_name(path).endswith(_MANIFEST_SUFFIXES):
        return None
    with blame(path):
        files = storage.list_files(path)
    shards: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    for file in files:
        if match := _SHAR_FILE.fullmatch(base_name(file)):
            shards[posixpath.dirname(file), int(match[2])][match[1]] = file
    if files and not shards:
        raise DataError(path, "", "is a folder, but no Shar: it has no cuts.000000.jsonl.gz")
    for shard in shards.values():
        if "cuts" not in shard:
            raise DataError(next(iter(shard.values())), "", "has no cuts file with its number")
    return [shards[key] for key in sorted(shards)] or None


class LineBatch(NamedTuple):
    """Consecutive lines of a manifest, not yet parsed."""

    file: str
    numbers: Sequence[int]
    lines: list[bytes]

    def items(self) -> Iterator[Item]:
        """JSON lines, or the lines of a text file as {"text": line}."""
        parse = _text_item if _is_text(self.file) else parse_object
        for number, line in zip(self.numbers, self.lines, strict=True):
            try:
                yield Item(self.file, number, parse(line))
            except BadData as error:
                yield Item(self.file, number, error)


def manifest_lines(storage: Storage, path: str) -> Iterator[LineBatch]:
    with blame(path):
        split = text_lines if _is_text(path) else json_lines
        for run in split(storage.chunks(path), storage.encoding):
            yield LineBatch(path, *run)


def manifest_items(storage: Storage, path: str) -> Iterator[Item]:
    for lines in manifest_lines(storage, path):
        yield from lines.items()


def first_objects(storage: Storage, path: str, count: int = 100) -> list[dict[str, Any]]:
    """Of a manifest's first lines, those that can be parsed: enough to tell its kind by."""
    items = islice(manifest_items(storage, path), count + 100)
    return [item.content for item in items if isinstance(item.content, dict)][:count]


def is_cut(row: dict[str, Any]) -> bool:
    return str(row.get("type")).endswith("Cut") or not row.keys().isdisjoint(
        ("supervisions", "tracks")
    )


def first_cuts(storage: Storage, path: str) -> list[dict[str, Any]]:
    """Those of a cuts manifest or a Shar folder. Empty for any other file or folder."""
    name = base_name(path).lower().removesuffix(".gz")
    if os.path.isdir(path) or (is_remote(path) and "." not in name):
        with blame(path):
            shards = (file for file in storage.list_files(path) if _is_shar_cuts(file))
        return first_objects(storage, first) if (first := next(shards, None)) else []
    return list(filter(is_cut, first_objects(storage, path))) if name.endswith(_JSON) else []


def _is_shar_cuts(path: str) -> bool:
    return bool((match := _SHAR_FILE.fullmatch(base_name(path))) and match[1] == "cuts")


def _is_text(path: str) -> bool:
    return base_name(path).lower().removesuffix(".gz").endswith(".txt")


def _text_item(line: bytes) -> dict[str, Any]:
    return {"text": decode_line(line).strip()}


def fetch_together(storage: Storage, files: list[str], fields: Collection[str]) -> None:
    """Cache remote manifests and tar indexes concurrently, as indexing reads them one by one."""

    def fetch(path: str) -> None:
        match = _SHAR_FILE.fullmatch(base_name(path))
        if not match or match[3] != "tar":
            storage.open(path).close()
        elif match[1] in fields:
            list_shard(storage, path)

    if len(remote := list(filter(is_remote, files))) > 1:
        for_each_file(fetch, remote)


def shar_items(
    storage: Storage, shard: dict[str, str], fields: Collection[str] = AUDIO_FIELDS
) -> Iterator[Item]:
    """Of the shard's tars, only those of the `fields` are opened."""
    tars = {f: shard[f] for f in fields if f in shard and ".jsonl" not in base_name(shard[f])}
    indexes = for_each_file(lambda path: list_shard(storage, path), tars.values())
    # By field, cut id and whether they describe the data or hold it. Ids may repeat.
    members: dict[tuple[str, str, bool], deque] = defaultdict(deque)
    for field, index in zip(tars, indexes, strict=True):
        for member in index.members:
            name, suffix = posixpath.splitext(member.name)
            members[field, name, suffix in (".json", ".nometa")].append(member)
    extras = _side_fields(storage, shard)
    for item in manifest_items(storage, shard["cuts"]):
        if isinstance(item.content, BadData):
            yield item
            continue
        name = str(item.content.get("id"))
        refs: dict[str, FileRef | str] = {}
        for (field, path), index in zip(tars.items(), indexes, strict=True):
            found, described = (
                members[field, clean_name(name), is_json] for is_json in (False, True)
            )
            manifest = FileRef(path, described.popleft()) if described else None
            if not found:
                refs[field] = f"is not in {path}" + (index.damage and f": {index.damage}")
            elif not (member := found.popleft()).name.endswith(".nodata"):
                refs[field] = FileRef(path, member)
                if manifest and field not in AUDIO_FIELDS:
                    _describe_array(storage, item.content, field, manifest)
        if name in extras:
            item.content["custom"] = {**(item.content.get("custom") or {}), **extras[name]}
        yield item._replace(shar=refs)


def _describe_array(storage: Storage, cut: dict[str, Any], field: str, manifest: FileRef) -> None:
    """A field that was added to a finished Shar is described only in its own tar."""
    cut["custom"] = cut.get("custom") or {}
    holder = cut if field == "features" else cut["custom"]
    known = holder[field] if isinstance(holder.get(field), dict) else {}
    if known.get("array", known).get("storage_type") != "shar":
        with blame(manifest.path, f"cut {cut.get('id')}"), manifest.open(storage) as extent:
            holder[field] = parse_object(read_small(extent))


def _side_fields(storage: Storage, shard: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Custom fields that Shar keeps in files of their own, by cut id."""
    extras: dict[str, dict[str, Any]] = defaultdict(dict)
    for field, path in shard.items():
        if field != "cuts" and ".jsonl" in base_name(path):
            for item in manifest_items(storage, path):
                if isinstance(item.content, BadData):
                    raise DataError(path, f"line {item.line}", str(item.content))
                if field in item.content:
                    extras[str(item.content.get("cut_id"))][field] = item.content[field]
    return extras


def cut_set_items(cuts: Any) -> Iterator[Item]:
    """The items of a Lhotse `CutSet`, or of any finite iterable of its cuts."""
    for number, cut in enumerate(cuts, 1):
        if hasattr(cut, "supervisions"):
            yield Item("CutSet", number, cut.to_dict())
        elif (ids := getattr(cut, "input_ids", None)) is not None:
            yield Item("CutSet", number, {"input_ids": [int(token) for token in ids]})
        else:
            yield Item("CutSet", number, {"text": getattr(cut, "text", None)})


def is_endless(cuts: Any) -> bool:
    """Whether a lazy `CutSet` repeats for ever, as those of NeMo's samplers do."""
    name = type(cuts).__name__
    if name == "LazyInfiniteApproximateMultiplexer" or (name == "LazyRepeater" and not cuts.times):
        return True
    if not (name == "CutSet" or name.startswith("Lazy")):
        return False
    inner = [getattr(cuts, field, None) for field in ("data", "iterator", "source")]
    inner += [child for field in ("iterators", "sources") for child in getattr(cuts, field, ())]
    return any(map(is_endless, inner))
