"""The kind of data at a path."""

import itertools
from contextlib import suppress

from python_ops.errors import BadData, DataError, blame
from python_ops.rows.forms import LOOSE_SUFFIXES
from python_ops.rows.records import file_records, is_table
from python_ops.rows.shards import VIDEO_SUFFIXES
from python_ops.storage.files import Storage
from python_ops.storage.lines import json_lines, parse_object
from python_ops.storage.paths import base_name, expand
from python_ops.storage.tars import TAR_SUFFIXES, tar_index

_TABLES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_FILE_SUFFIXES = (
    ".json",
    ".jsonl",
    ".gz",
    ".txt",
    ".npz",
    *_TABLES,
    *TAR_SUFFIXES,
    *LOOSE_SUFFIXES,
)
_MANIFESTS = (".jsonl", ".json", ".jsonl.gz")


def is_config(data: str) -> bool:
    return data.lower().endswith((".yaml", ".yml"))


def recognise(storage: Storage, data: str) -> tuple[str, str | list[str] | None, list[str] | None]:
    """ "video", "duplex" or "lidar"; the loader's data; and the shards, for video."""
    paths = expand("DATA", data)
    with blame(paths[0]):
        files = [] if paths[0].lower().endswith(_FILE_SUFFIXES) else storage.list_files(paths[0])
        kind, found, tars = _of_folder(storage, files) if files else _of_files(storage, paths)
    if kind is None:
        wanted = (
            "a video manifest, videos, cuts, a Shar folder, NPZ clips, tar shards or a YAML config"
        )
        raise DataError(paths[0], "", f"is not recognised as {wanted}")
    return kind, found or (None if tars else data), tars


def _of_folder(
    storage: Storage, files: list[str]
) -> tuple[str | None, list[str] | None, list[str] | None]:
    def ending(*suffixes: str) -> list[str]:
        return [path for path in files if path.lower().endswith(suffixes)]

    if ending(".npz"):
        return "lidar", None, None
    if any(base_name(path).startswith("cuts.0") for path in files):
        return "duplex", None, None
    tars = ending(*TAR_SUFFIXES)
    manifests = [path for path in ending(*_MANIFESTS)[:100] if _of_manifest(storage, path)]
    if not manifests and not tars:
        manifests = [path for path in ending(*_TABLES)[:100] if _lists_videos(storage, path)]
    if len(manifests) > 1:
        raise BadData(f"holds several manifests, such as {manifests[0]}: name one")
    if manifests:
        kind = _of_manifest(storage, manifests[0])
        return kind, manifests, tars if tars and kind == "video" else None
    if tars:
        return _of_files(storage, tars)
    videos = ending(*LOOSE_SUFFIXES)
    return "video" if videos else None, videos, None


def _of_files(storage: Storage, paths: list[str]) -> tuple[str | None, None, list[str] | None]:
    name = base_name(paths[0]).lower()
    if name.endswith(TAR_SUFFIXES):
        index = tar_index(storage, paths[0])
        names = [member.name.lower() for member in index.members]
        if any(name.endswith(VIDEO_SUFFIXES) for name in names):
            return "video", None, paths
        if not names and index.damage:
            raise BadData(index.damage)
        return "lidar" if any(name.endswith(".npz") for name in names) else None, None, None
    if name.endswith(LOOSE_SUFFIXES):
        return "video", None, None
    if name.endswith((".npz", ".txt")) and not is_table(storage, paths[0]):
        return "lidar" if name.endswith(".npz") else "duplex", None, None
    return _of_manifest(storage, paths[0]), None, None


def _lists_videos(storage: Storage, table: str) -> bool:
    with suppress(BadData):  # Its header has no column of paths.
        return any(file_records(storage, table))
    return False


def _of_manifest(storage: Storage, path: str) -> str | None:
    if is_table(storage, path):
        return "video"  # No other loader reads CSV, and this one says what is wrong with it.
    runs = json_lines(storage.chunks(path), storage.encoding)
    for line in itertools.islice((line for _, lines in runs for line in lines), 1000):
        with suppress(BadData):
            keys = parse_object(line).keys()
            if keys & {"video_filepath", "video_filename"}:
                return "video"
            if keys & {"supervisions", "tracks", "input_ids"}:
                return "duplex"
    return None
