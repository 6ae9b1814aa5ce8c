"""A command's DATA argument: recognising its kind, and opening a loader for it."""

import itertools
import zlib
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dali_pipelines.cli.common.settings import parse_settings
from dali_pipelines.config.dispatch import from_config
from dali_pipelines.config.nemo_lhotse import MissingTokenizer
from dali_pipelines.duplex.loader import DuplexLoader
from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.options import Options
from dali_pipelines.lidar.loader import LidarLoader
from dali_pipelines.video.loader import VideoTextLoader
from dali_pipelines.video.transform import VideoTransform
from python_ops.errors import BadData, DataError, blame
from python_ops.rows.columns import Schema
from python_ops.rows.records import (
    file_records,
    is_media_list,
    is_parquet,
    is_table,
    refuse_other_kinds,
)
from python_ops.rows.shards import AUDIO_SUFFIXES
from python_ops.storage.files import Storage
from python_ops.storage.lines import json_lines, parse_object
from python_ops.storage.paths import base_name, expand
from python_ops.storage.tars import TAR_SUFFIXES, tar_index
from python_ops.text.loading import load_tokenizer
from python_ops.video.dataset import VideoDataset
from python_ops.video.schema import LOOSE_SUFFIXES, SCHEMA, VIDEO_SUFFIXES

_USUAL_ROLES: dict[str, Any] = {"output_roles": ("agent", "assistant")}

_TABLES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_OTHER_FILES = (".json", ".jsonl", ".gz", ".txt", ".npz", ".parquet")
_FILE_SUFFIXES = (*_OTHER_FILES, *_TABLES, *TAR_SUFFIXES, *SCHEMA.suffixes)
_MANIFESTS = (".jsonl", ".json", ".jsonl.gz")
_BY_OUR_NAMES = replace(SCHEMA, aliases=())
"""For the files in a folder, where a "filename" may be only a downloader's note on one video."""
_NOT_VIDEO = replace(SCHEMA, suffixes=(*AUDIO_SUFFIXES, *TAR_SUFFIXES, ".npz", ".npy", ".ogg"))


class WordTokenizer:
    """Stands in where no tokenizer is given: one token for each word."""

    pad_id, bos_id, eos_id = 0, 1, 2

    def __init__(self) -> None:
        self._words = {0: "<pad>", 1: "<s>", 2: "</s>"}

    def text_to_ids(self, text: str) -> list[int]:
        found = [(3 + zlib.crc32(word.encode()), word) for word in text.split()]
        if len(self._words) < 100_000:
            self._words.update(found)
        return [token for token, _ in found]

    def id_to_piece(self, token: int) -> str:
        return self._words.get(token, str(token))


class UserData:
    """A command's DATA, with its options. `open` makes a loader of it."""

    def __init__(
        self, path: str, tars: str | None, tokenizer: str | None, settings: list[str] | None
    ) -> None:
        self.path, self.settings = path, parse_settings(settings)
        if isinstance(self.settings.get("transform"), dict):
            self.settings["transform"] = VideoTransform(**self.settings["transform"])
        if tars:
            self.settings["tar_filepaths"] = tars
        if self.settings.get("audio"):
            self.settings.setdefault("return_dict", True)
        self.tokenizer = load_tokenizer(tokenizer) if tokenizer else None
        self._words = WordTokenizer()

    def open(self, defaults: dict[str, Any] | None = None, **forced: Any) -> BaseLoader:
        """A loader with the settings and `forced`. `defaults` fill the gaps, except in a config."""
        options = self.settings | forced
        if self.tokenizer is not None:
            options["tokenizer"] = self.tokenizer
        if is_config(self.path):
            return self._from_config(options)
        encoding = options.get("encoding", "utf-8")
        storage = Options(cache_dir=options.get("cache_dir")).storage(encoding)
        kind, data, tars = recognise(storage, self.path, "columns" in options)
        options = (defaults or {}) | options
        if kind == "lidar":
            return LidarLoader(data or self.path, **options)
        if "labels" not in options:
            options.setdefault("tokenizer", self._words)
        if kind == "duplex":
            return DuplexLoader(data or self.path, **(_USUAL_ROLES | options))
        options.setdefault("tar_filepaths", tars)
        if options.get("fields") or options.get("pad"):
            options.setdefault("return_dict", True)
        return VideoTextLoader(data, **options)

    def batches_of(self, size: int) -> dict[str, Any]:
        """Defaults for `open`. Under a duration budget, a batch size would be a second limit."""
        return {} if "max_batch_duration" in self.settings else {"batch_size": size}

    def token_text(self, token: int) -> str:
        """A token as text, for people to read."""
        tokenizer: Any = self._words if self.tokenizer is None else self.tokenizer
        lookup = getattr(tokenizer, "id_to_piece", None) or tokenizer.convert_ids_to_tokens
        try:
            return str(lookup(token))
        except IndexError:
            return str(token)

    def _from_config(self, options: dict[str, Any]) -> BaseLoader:
        try:
            loader = from_config(self.path, **options)
        except MissingTokenizer:
            return from_config(self.path, **options, tokenizer=self._words)
        dataset = loader._kind.dataset
        if isinstance(dataset, VideoDataset) and dataset.text.encoder is None:
            return from_config(self.path, **options, tokenizer=self._words)
        return loader


def is_config(data: str) -> bool:
    return data.lower().endswith((".yaml", ".yml"))


def recognise(
    storage: Storage, data: str, has_columns: bool = False
) -> tuple[str, str | list[str] | None, list[str] | None]:
    """The kind ("video", "duplex" or "lidar"), the loader's data, and any video shards. Only the
    video loader takes the option `columns`."""
    paths = expand("DATA", data)
    with blame(paths[0]):
        files = [] if paths[0].lower().endswith(_FILE_SUFFIXES) else storage.list_files(paths[0])
        if files:
            kind, found, tars = _of_folder(storage, paths[0], files)
        else:
            kind, found, tars = _of_files(storage, paths)
    if has_columns:
        kind = "video"
    if kind is None:
        wanted = (
            "a video manifest, videos, cuts, a Shar folder, NPZ clips, tar shards or a YAML config"
        )
        raise DataError(paths[0], "", f"is not recognised as {wanted}")
    return kind, found or (None if tars else data), tars


def _of_folder(
    storage: Storage, folder: str, files: list[str]
) -> tuple[str | None, list[str] | None, list[str] | None]:
    def ending(*suffixes: str) -> list[str]:
        return [path for path in files if path.lower().endswith(suffixes)]

    if ending(".npz"):
        return "lidar", None, None
    if any(base_name(path).startswith("cuts.0") for path in files):
        return "duplex", None, None
    tars = ending(*TAR_SUFFIXES)
    manifests = [
        path for path in ending(*_MANIFESTS)[:100] if _of_manifest(storage, path, _BY_OUR_NAMES)
    ]
    if not manifests and not tars:
        manifests = [path for path in ending(*_TABLES)[:100] if _lists_videos(storage, path)]
    if len(manifests) > 1:
        raise BadData(f"holds several manifests, such as {manifests[0]}: name one")
    if manifests:
        kind = _of_manifest(storage, manifests[0], _BY_OUR_NAMES)
        return kind, manifests, tars if tars and kind == "video" else None
    if tars:
        return _of_files(storage, tars)
    return "video" if ending(*LOOSE_SUFFIXES) else None, [folder.rstrip("/") + "/"], None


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
    if name.endswith(".npz"):
        return "lidar", None, None
    if name.endswith(SCHEMA.suffixes) or is_parquet(name):
        return "video", None, None
    refuse_other_kinds(storage, paths[0])
    if is_media_list(storage, paths[0], SCHEMA):
        return "video", None, None
    if name.endswith(".txt") and not is_table(storage, paths[0], SCHEMA):
        if is_media_list(storage, paths[0], _NOT_VIDEO):
            raise BadData("is a list of files that are no videos, which no loader reads")
        return "duplex", None, None
    return _of_manifest(storage, paths[0], SCHEMA), None, None


def _lists_videos(storage: Storage, table: str) -> bool:
    with suppress(BadData):  # Its header has no column of paths.
        return any(file_records(storage, table, _BY_OUR_NAMES))
    return False


def _of_manifest(storage: Storage, path: str, schema: Schema) -> str | None:
    if is_table(storage, path, schema):
        return "video"  # No other loader reads CSV, and this one says what is wrong with it.
    runs = json_lines(storage.chunks(path), storage.encoding)
    for line in itertools.islice((line for _, lines in runs for line in lines), 1000):
        with suppress(BadData):
            keys = parse_object(line).keys()
            if keys & {*schema.paths}:
                return "video"
            if keys & {"supervisions", "tracks", "input_ids"}:
                return "duplex"
            if keys & {*schema.aliases}:
                return "video"
    return None
