"""A command's DATA argument: with its options, as a loader."""

import zlib
from typing import Any

from dali_pipelines.cli.common.recognising import recognise
from dali_pipelines.cli.common.settings import parse_settings
from dali_pipelines.config.dispatch import from_config
from dali_pipelines.config.nemo_lhotse import MissingTokenizer
from dali_pipelines.duplex.loader import DuplexLoader
from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.options import Options
from dali_pipelines.lidar.loader import LidarLoader
from dali_pipelines.speech.loader import SpeechLoader
from dali_pipelines.speech.logmel import LogMel
from dali_pipelines.video.loader import VideoTextLoader
from dali_pipelines.video.transform import VideoTransform
from python_ops import arguments
from python_ops.speech.dataset import SpeechDataset
from python_ops.text.loading import load_tokenizer
from python_ops.video.dataset import VideoDataset

_USUAL_ROLES: dict[str, Any] = {"output_roles": ("agent", "assistant")}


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
        if isinstance(features := self.settings.get("features"), dict):
            self.settings["features"] = LogMel(**features)
        elif features is not None:
            preset = arguments.choice("features", features, ("whisper", "nemo"))
            self.settings["features"] = getattr(LogMel, preset)()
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
        kind, data, tars = recognise(storage, self.path, options)
        options = (defaults or {}) | options
        if kind == "lidar":
            return LidarLoader(data or self.path, **options)
        if kind == "speech":  # It may have no text, which a tokenizer would make an error.
            options.setdefault("tar_filepaths", tars)
            options["return_dict"] = True
            return SpeechLoader(data, **options)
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
        if isinstance(dataset, SpeechDataset) and dataset.text.encoder is None:
            return from_config(self.path, **options | {"return_dict": True})
        if isinstance(dataset, VideoDataset) and dataset.text.encoder is None:
            return from_config(self.path, **options, tokenizer=self._words)
        return loader


def is_config(data: str) -> bool:
    return data.lower().endswith((".yaml", ".yml"))
