"""Checking the duplex loader's options: NeMo's `cfg` and `model_cfg`, windows and roles."""

import difflib
import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dali_pipelines.engine.options import checked_device
from dali_pipelines.engine.source import Source
from python_ops import arguments
from python_ops.augment.degradation import DEGRADATION_DEFAULTS
from python_ops.cuts.audio import AudioReader
from python_ops.cuts.conversation.structs import Roles
from python_ops.cuts.index.records import RecordMaker
from python_ops.cuts.lhotse.roles import ASSIGNED, ByChannel, ByFunction
from python_ops.cuts.windows.edges import Windowing
from python_ops.duplex.alignment import Aligner
from python_ops.duplex.tokens.tokenizing import TokenRules
from python_ops.errors import Mismatch
from python_ops.media.audio.timing import Grid
from python_ops.plan.catalog import within
from python_ops.settings import Settings
from python_ops.storage.lines import MOST_SECONDS
from python_ops.storage.tables import Table
from python_ops.text.tokenizers import adapt

DATA_DEFAULTS = {
    "word_align_position": "left",
    "prepend_word_space": True,
    "timestamp_unit": None,
    "use_word_alignments": False,
    "add_mcq_val_prompt": False,
    "early_interruption_prob": 0,
    "early_interruption_overlap_tokens": 13,
    "force_use_noise_augmentation": False,
    **DEGRADATION_DEFAULTS,
}
MODEL_DEFAULTS = {
    "predict_user_text": False,
    "force_align_user_text": False,
    "force_align_model": "facebook/wav2vec2-base-960h",
    "force_align_device": None,
}
_OTHER_DATASETS = {
    "EAR-TTS (DuplexEARTTSDataset)": (
        "audio_prompt_duration", "add_audio_prompt", "add_audio_prompt_after_description",
        "add_text_bos_and_eos_in_each_turn", "p_drop_description", "ignore_data_system_prompt",
        "num_delay_speech_tokens", "tts_config",
    ),
    "SALM (SALMDataset)": ("audio_locator_tag",),
}  # fmt: skip
"""NeMo's data sets that read the same cuts and make other batches, with keys that only they use."""

_TIMED = {"user": ("user",), "agent": ("agent",), "both": ("user", "agent")}

TIMING_WORDS = "For timed_words, first run `dali-pipelines align`, or give force_align=True"

# Trained models rely on these exact words.
MCQ_PROMPT = "Answer the following multiple choice question with an explanation for the answer."


def refuse_other_datasets(keys: Iterable[Any]) -> None:
    present = set(keys)
    for dataset, own_keys in _OTHER_DATASETS.items():
        if found := [key for key in own_keys if key in present]:
            raise ValueError(
                f"the config has {', '.join(found)}, so it is for NeMo's {dataset}, whose batches "
                "are not made here. To load with NeMo's data set, give it to dali_pipelines.Loader"
            )


def settings_of(name: str, values: Any, defaults: dict[str, Any], elsewhere: Mapping) -> Settings:
    """The known keys of one mapping. Users pass whole configs, so other keys are allowed."""
    settings = Settings(name, values, defaults)
    refuse_other_datasets(settings.others)
    for key in settings.others:
        if key in DATA_DEFAULTS | MODEL_DEFAULTS:
            if key not in elsewhere:
                warnings.warn(f"{key!r} has no effect in {name}", stacklevel=4)
        elif close := difflib.get_close_matches(str(key), defaults, 1, 0.85):
            warnings.warn(f"{name} has the key {key!r}: was {close[0]!r} meant?", stacklevel=4)
    return settings


class Alignment(NamedTuple):
    aligner: Aligner
    device: str
    roles: tuple[str, ...]


def rules_of(
    tokenizer: Any,
    grid: Grid,
    roles: Roles,
    cfg: Settings,
    model_cfg: Settings,
    train: bool,
    s2s: bool,
    timed_words: Any,
) -> TokenRules:
    adapted = adapt(tokenizer)
    if adapted.bos is None or adapted.eos is None:
        arguments.refuse("tokenizer", tokenizer, "one that has BOS and EOS")
    pad = adapted.unk if adapted.pad is None else adapted.pad
    if pad is None:
        warnings.warn("the tokenizer has neither pad nor unk: padding with 0", stacklevel=4)
    side = arguments.choice("word_align_position", cfg["word_align_position"], ("left", "right"))
    overlap = "early_interruption_overlap_tokens"
    named = (
        _TIMED[arguments.choice("timed_words", timed_words, _TIMED)]
        if timed_words is not None
        else ()
    )
    predicted = ("user",) if model_cfg.flag("predict_user_text") and "user" not in named else ()
    if s2s and predicted:
        warnings.warn("predict_user_text has no effect with batch_format='s2s'", stacklevel=4)
    unit = grid.frame_length if cfg["timestamp_unit"] is None else cfg["timestamp_unit"]
    return TokenRules(
        encode=adapted.encode,
        bos=adapted.bos,
        eos=adapted.eos,
        pad=pad or 0,
        unk=adapted.unk,
        grid=grid,
        right_aligned=side == "right",
        prepend_space=cfg.flag("prepend_word_space"),
        roles=roles,
        mark_seconds=arguments.positive("timestamp_unit", unit),
        timed=named if s2s else named + predicted,
        must_be_timed=named,
        interruption_probability=cfg.probability("early_interruption_prob") * train,
        overlap=arguments.integer(overlap, cfg[overlap]),
        default_prompt=MCQ_PROMPT if cfg.flag("add_mcq_val_prompt") else None,
        s2s=s2s,
    )


def windowing_of(
    window: Any, rules: TokenRules, bounds: tuple[float | None, float | None]
) -> Windowing | None:
    if window is None:
        return None
    seconds = arguments.number("window", window, 1, MOST_SECONDS)
    seconds = math.floor(round(seconds * rules.grid.rate, 6)) / rules.grid.rate
    if not within(np.array(seconds), bounds):
        arguments.refuse("window", window, f"within min_duration and max_duration, {bounds}")
    return Windowing(seconds, rules.grid.rate, rules.mark_seconds)


def alignment_of(
    rules: TokenRules, model_cfg: Settings, force_align: Any, reader: AudioReader
) -> Alignment | None:
    device = checked_device("force_align_device", model_cfg["force_align_device"] or "auto")
    if arguments.flag("force_align", force_align) and not rules.timed:
        arguments.refuse("force_align", True, "False without timed_words, whose turns it aligns")
    if not (force_align or model_cfg.flag("force_align_user_text")):
        return None
    if not rules.timed:
        warnings.warn("force_align_user_text has no effect without predict_user_text", stacklevel=4)
        return None
    model = arguments.path("force_align_model", model_cfg["force_align_model"])
    return Alignment(Aligner(model, rules.grid.frame_length, reader), device, rules.timed)


@dataclass(frozen=True)
class RoleOptions:
    roles: Roles
    assignment: ByChannel | ByFunction | None
    labels: tuple[str, str]
    """How messages name the user's and the agent's argument."""

    @classmethod
    def of(cls, users: Any, agents: Any, user_channel: Any, agent_channel: Any) -> "RoleOptions":
        user, agent = _role("input_roles", users, "user"), _role("output_roles", agents, "agent")
        has_function = callable(user) or callable(agent)
        if user_channel is None and agent_channel is None:
            if has_function:
                return cls(ASSIGNED, ByFunction(user, agent), ("input_roles", "output_roles"))
            labels = f"input_roles={list(user)}", f"output_roles={list(agent)}"
            return cls(Roles(user, agent), None, labels)
        user, agent = (
            _channels("user_channel", user_channel),
            _channels("agent_channel", agent_channel),
        )
        if set(user) & set(agent):
            arguments.refuse("agent_channel", agent_channel, "another than user_channel")
        if has_function:
            arguments.refuse("user_channel", user_channel, "None where a function gives the roles")
        labels = f"user_channel={user_channel}", f"agent_channel={agent_channel}"
        return cls(ASSIGNED, ByChannel(user, agent), labels)

    def check(self, tables: list[Table], first: str) -> None:
        """Refuse a role with no speaker; warn of speakers with no role. `first` names the
        data."""
        if not _any(tables, "has_cuts"):
            return
        speakers = sorted({name for table in tables for name in table.notes["speakers"]}, key=str)
        roles = self.roles
        silent = [
            label
            for label, role in zip(self.labels, ("user", "agent"), strict=True)
            if not any(s in getattr(roles, role) or roles.of_speaker(s) == role for s in speakers)
        ]
        # A channel may have no text. But turns that were never given their channel are all on 0.
        may_be_silent = _any(tables, "roles_go_by_channel") > _any(
            tables, "speakers_share_a_channel"
        )
        if len(silent) > may_be_silent:
            cause = f"{silent[0]} matches no speaker; the speakers found are {speakers}"
            raise Mismatch(
                first, "", cause + ". For recognition, use SpeechLoader" * (len(silent) > 1)
            )
        if others := [name for name in speakers if not roles.of_speaker(name)]:
            warnings.warn(
                f"the turns of the speakers {others[:10]} are left out, as they are in neither "
                + " nor ".join(self.labels),
                stacklevel=4,
            )


def check_contents(
    indexed: list[tuple[Source, Table]], maker: RecordMaker, rules: TokenRules, aligns: bool
) -> None:
    """Raise or warn where the data and the options do not go together."""
    tables = [table for _, table in indexed]
    for source, table in indexed:
        if rules.s2s and table.columns["is_text"].any():
            raise Mismatch(source.label, "", "has texts, for which batch_format='s2s' has no place")
    for role in () if aligns else rules.must_be_timed:
        if _any(tables, f"{role} has untimed words") > _any(tables, f"{role} has timed words"):
            cause = f"no turn of the {role} has time marks or a word alignment. {TIMING_WORDS}"
            raise Mismatch(indexed[0][0].label, "", cause)
    if not maker.word_alignments:
        return
    if not _any(tables, "has_alignments"):
        warnings.warn("use_word_alignments is set, but no turn has a word alignment", stacklevel=4)
    elif not rules.timed and not maker.windowing:
        warnings.warn(
            "use_word_alignments places no word without predict_user_text or window", stacklevel=4
        )


def _any(tables: list[Table], note: str) -> bool:
    return any(table.notes.get(note) for table in tables)


def _channels(name: str, value: Any) -> tuple[int, ...]:
    is_listed = isinstance(value, Iterable) and not isinstance(value, str)
    if not (listed := list(value) if is_listed else [value]):
        arguments.refuse(name, value, "a channel, or a list of them")
    return tuple(sorted({arguments.integer(name, channel) for channel in listed}))


def _role(name: str, value: Any, default: str) -> Any:
    if callable(value):
        return value
    listed = [default] if value is None else [value] if isinstance(value, str) else value
    if isinstance(listed, set | frozenset):
        listed = sorted(listed)
    roles = tuple(listed) if isinstance(listed, Iterable) else ()
    if not roles or not all(isinstance(role, str) for role in roles):
        arguments.refuse(name, value, "a list of speakers' names, or a function of a cut")
    return tuple(map(str.__str__, roles))  # NumPy's strings would print otherwise in cache keys.
