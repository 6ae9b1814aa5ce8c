"""Which loader a command's DATA argument is for."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dali_pipelines.config.telling_apart import (
    DUPLEX_OPTIONS,
    SPEECH_OPTIONS,
    are_speech,
    are_utterances,
    lists_speech,
)
from python_ops.cuts.lhotse.inputs import first_cuts
from python_ops.cuts.lhotse.moshi import is_moshi_row, words_path
from python_ops.errors import BadData, DataError, blame
from python_ops.rows.columns import Schema
from python_ops.rows.records import (
    file_records,
    is_media_list,
    is_parquet,
    is_table,
    refuse_other_kinds,
)
from python_ops.speech import schema as speech
from python_ops.storage.files import Storage
from python_ops.storage.lines import json_lines, parse_object
from python_ops.storage.paths import base_name, expand
from python_ops.storage.tar.members import TAR_SUFFIXES
from python_ops.storage.tar.reading import list_shard
from python_ops.video.schema import LOOSE_SUFFIXES, SCHEMA, VIDEO_SUFFIXES

_TABLES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_OTHER_FILES = (".json", ".jsonl", ".gz", ".txt", ".npz", ".parquet")
_FILE_SUFFIXES = (*_OTHER_FILES, *_TABLES, *TAR_SUFFIXES, *SCHEMA.suffixes, *speech.SUFFIXES)
_MANIFESTS = (".jsonl", ".json", ".jsonl.gz")
_BY_OUR_NAMES = replace(SCHEMA, aliases=())
"""For the files in a folder, where a "filename" may be only a downloader's note on one video."""
_NO_MEDIA = replace(SCHEMA, suffixes=(*TAR_SUFFIXES, ".npz", ".npy"))


def recognise(
    storage: Storage, data: str, options: Mapping[str, Any]
) -> tuple[str, str | list[str] | None, list[str] | None]:
    """The kind ("video", "speech", "duplex" or "lidar"), the loader's data, and any shards of
    rows. The `options` settle what the data leaves open."""
    paths = expand("DATA", data)
    with blame(paths[0]):
        files = [] if paths[0].lower().endswith(_FILE_SUFFIXES) else storage.list_files(paths[0])
        if files:
            kind, found, tars = _of_folder(storage, paths[0], files)
        else:
            kind, found, tars = _of_files(storage, paths)
        if kind == "cuts":
            kind = _of_cuts(storage, (found or paths)[0], options)
    if "columns" in options and kind != "speech":
        kind = "speech" if _maps_speech(options["columns"]) else "video"
    if kind is None:
        wanted = "a manifest, media files, cuts, a Shar folder, NPZ clips, shards or a YAML config"
        raise DataError(paths[0], "", f"is not recognised as {wanted}")
    return kind, found or (None if tars else data), tars


def _of_cuts(storage: Storage, path: str, options: Mapping[str, Any]) -> str:
    if options.keys() & DUPLEX_OPTIONS:
        return "duplex"
    is_speech = options.keys() & SPEECH_OPTIONS or are_utterances(first_cuts(storage, path))
    return "speech" if is_speech else "duplex"


def _maps_speech(columns: Any) -> bool:
    return isinstance(columns, dict | list) and are_speech([dict.fromkeys(map(str, columns), "")])


def _of_folder(
    storage: Storage, folder: str, files: list[str]
) -> tuple[str | None, list[str] | None, list[str] | None]:
    def ending(*suffixes: str) -> list[str]:
        return [path for path in files if path.lower().endswith(suffixes)]

    if ending(".npz"):
        return "lidar", None, None
    if any(base_name(path).startswith("cuts.0") for path in files):
        return "cuts", None, None
    tars = ending(*TAR_SUFFIXES)
    manifests = [
        path for path in ending(*_MANIFESTS)[:100] if _of_manifest(storage, path, _BY_OUR_NAMES)
    ]
    if not manifests and not tars:
        manifests = [path for path in ending(*_TABLES)[:100] if _lists_media(storage, path)]
    if len(manifests) > 1:
        raise BadData(f"holds several manifests, such as {manifests[0]}: name one")
    if manifests:
        kind = _of_manifest(storage, manifests[0], _BY_OUR_NAMES)
        return kind, manifests, tars if tars and kind in ("video", "speech") else None
    if tars:
        return _of_files(storage, tars)
    kind = "video" if ending(*LOOSE_SUFFIXES) else "speech" if ending(*speech.SUFFIXES) else None
    return kind, [folder.rstrip("/") + "/"], None


def _of_files(storage: Storage, paths: list[str]) -> tuple[str | None, None, list[str] | None]:
    name = base_name(paths[0]).lower()
    if name.endswith(TAR_SUFFIXES):
        index = list_shard(storage, paths[0])
        names = [member.name.lower() for member in index.members]
        if any(name.endswith(VIDEO_SUFFIXES) for name in names):
            return "video", None, paths
        if any(name.endswith(speech.SUFFIXES) for name in names):
            return "speech", None, paths
        if not names and index.damage:
            raise BadData(index.damage)
        return "lidar" if any(name.endswith(".npz") for name in names) else None, None, None
    if name.endswith(".npz"):
        return "lidar", None, None
    if name.endswith(SCHEMA.suffixes + speech.SUFFIXES):
        return "video" if name.endswith(SCHEMA.suffixes) else "speech", None, None
    if is_parquet(name):
        return "speech" if lists_speech(storage, paths[0]) else "video", None, None
    refuse_other_kinds(storage, paths[0])
    if is_media_list(storage, paths[0], SCHEMA):
        return "video", None, None
    if is_media_list(storage, paths[0], speech.SCHEMA):
        return "speech", None, None
    if name.endswith(".txt") and not is_table(storage, paths[0], SCHEMA):
        if is_media_list(storage, paths[0], _NO_MEDIA):
            raise BadData(
                "is a list of files that are neither video nor audio, which no loader reads"
            )
        return "duplex", None, None
    return _of_manifest(storage, paths[0], SCHEMA), None, None


def _lists_media(storage: Storage, table: str) -> bool:
    for schema in _BY_OUR_NAMES, replace(speech.SCHEMA, aliases=()):
        with suppress(BadData):  # Its header has no column of paths.
            return any(file_records(storage, table, schema))
    return False


def _of_manifest(storage: Storage, path: str, schema: Schema) -> str | None:
    if is_table(storage, path, schema):
        return "speech" if lists_speech(storage, path) else "video"  # It says what is wrong.
    runs = json_lines(storage.chunks(path), storage.encoding)
    for line in itertools.islice((line for _, lines in runs for line in lines), 1000):
        with suppress(BadData):
            keys = (row := parse_object(line)).keys()
            if keys & {*schema.paths}:
                return "video"
            if keys & {"supervisions", "tracks"}:
                return "cuts"
            if "input_ids" in keys or (is_moshi_row(row) and _has_words(storage, row, path)):
                return "duplex"
            if keys & {*speech.SCHEMA.paths} or (schema.aliases and are_speech([row])):
                return "speech"
            if keys & {*schema.aliases}:
                return "video"
    return None


def _has_words(storage: Storage, row: dict[str, Any], manifest: str) -> bool:
    """Whether a JSON file lies beside the row's audio, as in moshi-finetune's data."""
    with suppress(BadData):
        return are_speech([row]) and bool(storage.version(words_path(row, manifest)))
    return False
