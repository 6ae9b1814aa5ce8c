"""The public face of the loader for speech recognition."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np

from dali_pipelines.common.cuts import array_padding
from dali_pipelines.common.sound import degradation_of
from dali_pipelines.common.text import CHARACTER_DEFAULTS, text_encoder
from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.options import (
    DEFAULT_SAMPLE_BYTES,
    Device,
    OnError,
    Options,
    Path,
    ShardStrategy,
    WorkerType,
    documents_common_options,
)
from dali_pipelines.engine.signatures import suggests_options
from dali_pipelines.engine.source import Data
from dali_pipelines.speech.kind import SpeechKind, SpeechStats
from dali_pipelines.speech.logmel import LogMel, lengths_of
from dali_pipelines.speech.masks import SpecAugment
from dali_pipelines.speech.sources import Indexer, check_lengths, check_transcripts
from python_ops import arguments
from python_ops.cuts.arrays import ArrayReader
from python_ops.cuts.audio import AudioReader
from python_ops.cuts.index.catalog import CutRows, time_axes
from python_ops.plan.catalog import Catalog
from python_ops.rows.manifest import Layout
from python_ops.samples.loading import CollateFn, Map
from python_ops.speech.cuts import ONE_ROLE, UtteranceMaker
from python_ops.speech.dataset import Lengths, SpeechDataset
from python_ops.speech.schema import SCHEMA
from python_ops.storage.cache import DEFAULT_MAX_BYTES
from python_ops.text.tokenizers import TokenizerLike


@documents_common_options
@suggests_options
class SpeechLoader(BaseLoader[Any, SpeechStats]):
    """Padded batches of speech and transcripts, from a NeMo manifest, shards or Lhotse cuts.

    A batch is NeMo's tuple of tensors on the device: audio (B, S) float32, its lengths (B,), tokens
    (B, U) and their lengths (B,), all int64, and with `return_sample_id` the rows' numbers (B,)
    int32. With `return_dict` it is a `SpeechBatch`. docs/speech.md has the details.

    Args:
        manifest_filepath: The rows, in any form that `VideoTextLoader` takes. Or a Lhotse `CutSet`,
            a cuts manifest or a Shar folder. Or `Source`s of either.
        columns: The names of the columns of a file with no header. Or a mapping from our names for
            fields to the data's, such as `{"audio_filepath": "clip"}`.
        root: Where relative paths start. It may name fields of the row: "/data/{dataset}".
        tokenizer: A SentencePiece model or its path, a Hugging Face tokenizer or its name or
            folder, a NeMo tokenizer, or a dict of language to tokenizer. With neither this nor
            `labels`, `return_dict` gives the raw `text`.
        labels: Characters, in place of a tokenizer.
        text_field: The field of a row that holds its transcript. Of cuts, a custom field.
        encoding: Of manifests and transcripts that have no BOM, such as "cp1252".
        max_tokens: Cut longer transcripts to this many tokens, start and end tokens included.
        tar_filepaths: Shards that hold the audio files, as a list or a pattern.
        min_duration: The shortest row to keep, in seconds, inclusive.
        max_duration: The longest, likewise.
        max_utts: The most rows to keep after that; 0 for all.
        return_sample_id: Add the rows' numbers to a tuple batch.
        return_dict: Give dicts, which also have `text` and room for the user's own fields. None is
            True with `features`, `fields`, `pad` or `audio=False`. With False, `features` take the
            place of the audio.
        audio: False reads no audio, for training on `fields` such as codec tokens.
        sample_rate: The rate of the batch's audio.
        channel: Of audio with several channels, "average" or the index of one.
        audio_cfg: The noise, room, microphone and codec keys of `DuplexLoader`'s cfg.
        speed: Factors such as (0.9, 1.0, 1.1), of which each sample draws one. They change the
            pitch too. `max_batch_duration` counts every sample at the slowest.
        features: Add log-mel features, computed on the device.
        spec_augment: Mask the features. True, or some of NeMo's keys, whose defaults are
            `freq_masks=2`, `freq_width=27`, `time_masks=10` and `time_width=0.05`.
        augment: Whether `audio_cfg`, `speed` and `spec_augment` apply. None is as `train`.
        allow_commands: Let cuts run shell commands, as Lhotse's `command` sources do.
        use_start_end_token: Add the tokenizer's BOS and EOS, or apply its template if that has
            other tokens, such as BERT's CLS and SEP. "tokenizer" applies any template.
        parser: With `labels`: how text is normalised, by language or by a function.
        normalize: With `labels`: False leaves the text as it is.
        unk_index: With `labels`: what an unknown character becomes.
        blank_index: With `labels`: an index that is then removed.
        bos_id: With `labels`: a token to begin with.
        eos_id: With `labels`: a token to end with.
        pad_id: The token to pad with. None is the tokenizer's own, or else 0.
        shuffle_n: Shuffle shards, then samples within a window this long. None shuffles all.
        shard_strategy: "scatter" splits the samples over ranks; "replicate" gives each rank all.
    """

    def __init__(
        self,
        manifest_filepath: Data | Iterable[Any] | None,
        *,
        columns: Sequence[str] | Mapping[str, str] | None = None,
        root: Path | None = None,
        tokenizer: TokenizerLike | Mapping[str, TokenizerLike] | None = None,
        labels: Iterable[str] | None = None,
        text_field: str = "text",
        encoding: str = "utf-8",
        max_tokens: int | None = None,
        tar_filepaths: Path | Sequence[Path] | None = None,
        min_duration: float | None = None,
        max_duration: float | None = None,
        max_utts: int = 0,
        return_sample_id: bool = False,
        return_dict: bool | None = None,
        audio: bool = True,
        sample_rate: int = 16000,
        channel: Literal["average"] | int = "average",
        audio_cfg: Mapping[str, Any] | None = None,
        speed: Sequence[float] | None = None,
        features: LogMel | None = None,
        spec_augment: bool | Mapping[str, Any] | None = None,
        augment: bool | None = None,
        allow_commands: bool = False,
        use_start_end_token: bool | Literal["tokenizer"] = True,
        parser: Literal["en", "base", "ru"] | Callable[[str], Any] = "en",
        normalize: bool = True,
        unk_index: int = -1,
        blank_index: int = -1,
        bos_id: int | None = None,
        eos_id: int | None = None,
        pad_id: int | None = None,
        shuffle_n: int | None = None,
        shard_strategy: ShardStrategy = "scatter",
        batch_size: int | None = None,
        max_batch_duration: float | None = None,
        train: bool = True,
        shuffle: bool | None = None,
        even_steps: bool | None = None,
        seed: int = 0,
        drop_last: bool = False,
        samples_per_epoch: int | None = None,
        map: Map | None = None,
        collate_fn: CollateFn | None = None,
        fields: Sequence[str] | None = None,
        pad: Mapping[str, float] | None = None,
        device: Device = "auto",
        num_workers: int | None = None,
        worker_type: WorkerType = "auto",
        prefetch: int = 2,
        timeout: float | None = None,
        global_rank: int | None = None,
        world_size: int | None = None,
        on_error: OnError = "raise",
        max_errors: int = 100,
        max_sample_bytes: int = DEFAULT_SAMPLE_BYTES,
        cache_dir: Path | None = None,
        cache_max_bytes: int = DEFAULT_MAX_BYTES,
        cache_decoded: bool = False,
        index_dir: Path | None = None,
    ) -> None:
        settings = Options.of(locals())
        plan, storage = settings.plan(shuffle_n, shard_strategy), settings.storage(encoding)
        bounds = arguments.duration_range(min_duration, max_duration)
        max_utts = arguments.integer("max_utts", max_utts)
        sample_ids = arguments.flag("return_sample_id", return_sample_id)
        if settings.cache_decoded:
            arguments.refuse("cache_decoded", True, "False: it is for video and LiDAR")
        audio, rate = (
            arguments.flag("audio", audio),
            arguments.integer("sample_rate", sample_rate, 1),
        )
        as_dict = _gives_dicts(return_dict, settings, audio, features)
        given = [parser, normalize, unk_index, blank_index, bos_id, eos_id, pad_id]
        characters = dict(zip(CHARACTER_DEFAULTS, given, strict=True))
        text = text_encoder(tokenizer, labels, use_start_end_token, max_tokens, as_dict, characters)
        if not audio:
            _refuse_without("audio", audio_cfg=audio_cfg, speed=speed, features=features)
        masks = _checked_masks(features, spec_augment, rate)
        augments = settings.train if augment is None else arguments.flag("augment", augment)
        speeds = _speeds(speed) * augments
        column = None if channel == "average" else arguments.integer("channel", channel)
        allow_commands = arguments.flag("allow_commands", allow_commands)
        reader = AudioReader(storage, column, settings.max_sample_bytes, allow_commands)
        degradation = degradation_of(audio_cfg, augments, rate, settings, storage)

        maker = UtteranceMaker(
            ONE_ROLE, False, settings.fields, allow_commands=allow_commands, with_audio=audio,
            channel=column,
        )  # fmt: skip
        indexer = Indexer(
            settings, reader, Layout.of(SCHEMA, text_field, columns, root), maker, bounds
        )
        catalog = indexer.catalog(manifest_filepath, tar_filepaths, max_utts)
        if settings.train and text.encoder:
            check_transcripts(catalog)
        axes = time_axes((p for p in catalog.sources if isinstance(p, CutRows)), settings.fields)
        if axes and set(speeds) - {1}:
            arguments.refuse(
                "speed", speed, f"None with {next(iter(axes))!r}, which cannot follow it"
            )
        lengths = lengths_of(features) if features else Lengths()
        dataset = SpeechDataset(
            catalog=catalog,
            text=text,
            reader=reader,
            array_reader=ArrayReader(storage, settings.max_sample_bytes, axes),
            with_audio=audio,
            rate=rate,
            speeds=speeds,
            degradation=degradation,
            lengths=lengths,
            fields=settings.fields,
            may_widen=not (bounds[1] or max_batch_duration or (features and features.padded)),
            takes_fields=as_dict,
        )
        check_lengths(dataset)

        filters: dict[str, Any] = {"min_duration": bounds[0], "max_duration": bounds[1]}
        filters["max_utts"] = max_utts
        if max_batch_duration and speeds:
            # With features of a fixed length, a sample that fits at no speed stays as it is.
            filters["speed"] = slowest = min(*speeds, 1)
            for part in catalog.sources:
                part.durations = np.divide(cast(np.ndarray, part.durations), slowest)
        filters |= self._arrange(catalog)
        signal = ("features", "feature_lens") if features else ("audio", "audio_lens")
        keys = None if as_dict else (*signal, "tokens", "token_lens", "sample_id")[: 4 + sample_ids]
        padding = array_padding(axes, settings)
        kind = SpeechKind(dataset, filters, padding, features, masks if augments else None, keys)
        super().__init__(kind, settings, plan)
        self._dataset = dataset

    def get_manifest_sample(self, sample_id: int) -> dict[str, Any]:
        """The row behind a `sample_id`. Of a cut, its id, duration, text and plain `fields`."""
        if not 0 <= int(sample_id) < len(self.dataset):
            raise IndexError(f"sample id {int(sample_id)} is not below {len(self.dataset)}")
        return self._dataset.described(int(sample_id))

    def _arrange(self, catalog: Catalog) -> dict[str, Any]:
        """For a subclass to change how rows are planned. Returns what a state must agree on."""
        return {}


def _gives_dicts(return_dict: Any, settings: Options, audio: bool, features: Any) -> bool:
    needed = bool(settings.fields or settings.pad or not audio)
    if return_dict is None:
        return needed or features is not None
    if needed > arguments.flag("return_dict", return_dict):
        arguments.refuse("return_dict", False, "True with fields, pad or audio=False")
    return bool(return_dict)


def _refuse_without(needed: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            arguments.refuse(name, value, f"None without {needed}")


def _checked_masks(features: Any, spec_augment: Any, rate: int) -> SpecAugment | None:
    masks = SpecAugment.of(spec_augment)
    if features is None:
        _refuse_without("features, which it masks", spec_augment=masks and spec_augment)
    elif not isinstance(features, LogMel):
        arguments.refuse("features", features, "a LogMel, such as LogMel.whisper()")
    elif features.sample_rate != rate:
        arguments.refuse("sample_rate", rate, f"{features.sample_rate}, that of the features")
    return masks


def _speeds(speed: Any) -> tuple[float, ...]:
    if speed is None:
        return ()
    listed = [speed] if isinstance(speed, numbers.Real) else speed
    if (
        isinstance(listed, str | set)
        or not isinstance(listed, Iterable)
        or not (listed := list(listed))
    ):
        arguments.refuse("speed", speed, "a list of factors, such as (0.9, 1.0, 1.1)")
    return tuple(arguments.number("speed", factor, 0.25, 4) for factor in listed)
