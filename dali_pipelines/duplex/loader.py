"""The public face of the duplex speech loader."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from dali_pipelines.common.cuts import array_padding, index_cut_source, indexing_cores
from dali_pipelines.duplex.kind import DuplexBatch, DuplexKind, DuplexStats
from dali_pipelines.duplex.options import (
    DATA_DEFAULTS,
    MODEL_DEFAULTS,
    RoleOptions,
    alignment_of,
    check_contents,
    rules_of,
    settings_of,
    windowing_of,
)
from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.options import (
    DEFAULT_SAMPLE_BYTES,
    Device,
    OnError,
    Options,
    Path,
    WorkerType,
    documents_common_options,
)
from dali_pipelines.engine.signatures import suggests_options
from dali_pipelines.engine.source import Data, as_sources, build_catalog
from python_ops import arguments
from python_ops.augment.bank import Bank
from python_ops.augment.degradation import Degradation
from python_ops.cuts.arrays import ArrayReader
from python_ops.cuts.audio import AudioReader
from python_ops.cuts.conversation.structs import TextExample
from python_ops.cuts.index.catalog import select_rows, time_axes
from python_ops.cuts.index.records import RecordMaker
from python_ops.cuts.lhotse.roles import RoleFunction
from python_ops.duplex.dataset import DuplexDataset
from python_ops.media.audio.timing import Grid
from python_ops.plan.catalog import Catalog
from python_ops.samples.loading import CollateFn, Map
from python_ops.storage.cache import DEFAULT_MAX_BYTES
from python_ops.text.tokenizers import TokenizerLike


@documents_common_options
@suggests_options
class DuplexLoader(BaseLoader[DuplexBatch, DuplexStats]):
    """The user's audio, with the user's and the agent's text as two channels on one time grid.

    A batch is `{"audio_data": dict | None, "text_data": dict | None}`, as NeMo's `DuplexSTTDataset`
    gives it, with its tensors on the device. docs/duplex.md lists the keys.

    Args:
        cuts: A Lhotse `CutSet`, a cuts manifest, a Shar folder, moshi-finetune's list of files, a
            file of texts, or `Source`s.
        tokenizer: A SentencePiece model or its path, or a Hugging Face or NeMo tokenizer. It must
            have BOS and EOS.
        encoding: Of manifests and files of texts that have no BOM, such as "cp1252".
        frame_length: The seconds that one token stands for.
        source_sample_rate: The rate of the user's audio.
        target_sample_rate: Add the agent's audio at this rate, from each cut's `target_audio`.
        batch_format: "s2s" gives the flat batch of NeMo's `DuplexS2SDataset`.
        input_roles: The speakers who are the user, or a function of a Lhotse cut that names them.
            Names match in any letter case.
        output_roles: The same for the agent.
        user_channel: The channel that the user is always on, or a list of them. Roles then go by
            channel, and not by name.
        agent_channel: The agent's.
        timed_words: Put this side's words at their times, from time marks or word alignments.
        force_align: With `timed_words`: find the times that turns lack by forced alignment.
        audio: False reads no audio, for training on `fields` such as codec tokens.
        window: Split longer cuts into samples of at most this many seconds, between turns.
        aug_by_swap_role: In training, also yield each long conversation with its roles exchanged.
        cfg: NeMo's data keys: time marks, prompts and augmentation. Other keys are allowed.
        model_cfg: NeMo's model keys: `predict_user_text` and forced alignment.
        min_duration: The shortest cut to keep, in seconds, inclusive.
        max_duration: The longest, likewise.
        channel: The user's audio in a cut with several channels. "auto" takes the channels of the
            user's turns, or the average if the agent shares them. Or "average", or an index.
        allow_commands: Let the data run shell commands, as Lhotse's `command` sources do.
    """

    def __init__(
        self,
        cuts: Data | Iterable[Any],
        *,
        tokenizer: TokenizerLike,
        encoding: str = "utf-8",
        frame_length: float = 0.08,
        source_sample_rate: int = 16000,
        target_sample_rate: int | None = None,
        batch_format: Literal["stt", "s2s"] = "stt",
        input_roles: Iterable[str] | RoleFunction | None = ("user",),
        output_roles: Iterable[str] | RoleFunction | None = ("agent",),
        user_channel: int | Sequence[int] | None = None,
        agent_channel: int | Sequence[int] | None = None,
        timed_words: Literal["user", "agent", "both"] | None = None,
        force_align: bool = False,
        audio: bool = True,
        window: float | None = None,
        aug_by_swap_role: bool = False,
        cfg: Mapping[str, Any] | None = None,
        model_cfg: Mapping[str, Any] | None = None,
        min_duration: float | None = None,
        max_duration: float | None = None,
        channel: Literal["auto", "average"] | int = "auto",
        allow_commands: bool = False,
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
        if settings.cache_decoded:
            arguments.refuse("cache_decoded", True, "False: it is for video and LiDAR")
        rate = arguments.integer("source_sample_rate", source_sample_rate, 1)
        grid = Grid(arguments.positive("frame_length", frame_length), rate)
        if not grid.hop:
            arguments.refuse("frame_length", frame_length, "at least one sample long")
        s2s = arguments.choice("batch_format", batch_format, ("stt", "s2s")) == "s2s"
        if not (audio := arguments.flag("audio", audio)) and target_sample_rate is not None:
            arguments.refuse("target_sample_rate", target_sample_rate, "None with audio=False")
        if s2s and audio and target_sample_rate is None:
            arguments.refuse("target_sample_rate", None, "given for batch_format='s2s'")
        if target_sample_rate is not None:
            target_sample_rate = arguments.integer("target_sample_rate", target_sample_rate, 1)
        role_options = RoleOptions.of(input_roles, output_roles, user_channel, agent_channel)
        swap = arguments.flag("aug_by_swap_role", aug_by_swap_role) and settings.train
        bounds = arguments.duration_range(min_duration, max_duration)
        column = _column(channel, user_channel)
        data_keys = settings_of("cfg", cfg, DATA_DEFAULTS, model_cfg or {})
        model_keys = settings_of("model_cfg", model_cfg, MODEL_DEFAULTS, cfg or {})
        storage, limit = settings.storage(encoding), settings.max_sample_bytes
        allow_commands = arguments.flag("allow_commands", allow_commands)
        reader = AudioReader(storage, column, limit, allow_commands)
        rules = rules_of(
            tokenizer,
            grid,
            role_options.roles,
            data_keys,
            model_keys,
            settings.train,
            s2s,
            timed_words,
        )
        windowing = windowing_of(window, rules, bounds)
        alignment = alignment_of(rules, model_keys, force_align, reader)
        if alignment and not audio:
            arguments.refuse("audio", False, "True with forced alignment, which listens to it")
        bank = Bank(storage, limit)
        degradation = Degradation.of(data_keys, bank, rate) if settings.train else Degradation(bank)
        if (degradation.stages or degradation.codecs) and not audio:
            warnings.warn(
                "with audio=False, cfg's noise, rooms and codecs have no effect", stacklevel=3
            )
        every_task = settings.train and data_keys.flag("force_use_noise_augmentation")

        sources = [source for source in as_sources("cuts", cuts) if source.weight != 0]
        maker = RecordMaker(
            role_options.roles, swap, settings.fields, role_options.assignment,
            bool(target_sample_rate), data_keys.flag("use_word_alignments"), windowing,
            channel == "auto", allow_commands, with_audio=audio, times_words=bool(timed_words),
            aligns_agent=bool(alignment and "agent" in alignment.roles),
        )  # fmt: skip
        cores = indexing_cores(settings)
        tables = {id(source): index_cut_source(source, storage, maker, cores) for source in sources}
        role_options.check(list(tables.values()), sources[0].label)
        indexed = [(source, tables[id(source)]) for source in sources]
        check_contents(indexed, maker, rules, bool(alignment))

        def text_seconds(example: TextExample) -> float:
            return len(rules.text_tokens(example)) * grid.frame_length

        measure = text_seconds if settings.max_batch_duration else None
        catalog = build_catalog(sources, lambda s: select_rows(tables[id(s)], bounds, measure))
        filters = {"min_duration": bounds[0], "max_duration": bounds[1], "aug_by_swap_role": swap}
        filters |= self._arrange(catalog) | ({"window": windowing.seconds} if windowing else {})
        may_widen = not (windowing or bounds[1] or settings.max_batch_duration)
        arrays = ArrayReader(storage, limit, time_axes(catalog.sources, settings.fields))
        dataset = DuplexDataset(
            catalog, rules, reader, arrays, audio, degradation, every_task, settings.fields,
            target_sample_rate, windowing, settings.train, may_widen,
        )  # fmt: skip
        kind = DuplexKind(dataset, filters, alignment, array_padding(arrays.time_axes, settings))
        super().__init__(kind, settings, settings.plan())

    def _arrange(self, catalog: Catalog) -> dict[str, Any]:
        """For a subclass to change how rows are planned. Returns what a state must agree on."""
        return {}


def _column(channel: Any, user_channel: Any) -> int | None:
    if channel in ("auto", "average"):
        return None
    if isinstance(channel, str) or user_channel is not None:
        arguments.refuse("channel", channel, "'auto', 'average', or without user_channel an index")
    return arguments.integer("channel", channel)
