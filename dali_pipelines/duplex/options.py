"""Checking the duplex loader's options: NeMo's `cfg` and `model_cfg`, windows and roles."""

import difflib
import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dali_pipelines.engine.options import checked_device
from python_ops import arguments
from python_ops.augment.degradation import DEGRADATION_DEFAULTS
from python_ops.cuts.audio import AudioReader
from python_ops.cuts.conversation.structs import Roles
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

# Trained models rely on these exact words.
MCQ_PROMPT = "Answer the following multiple choice question with an explanation for the answer."


def refuse_other_datasets(keys: Iterable[Any]) -> None:
    present = set(keys)
    for dataset, own_keys in _OTHER_DATASETS.items():
        if found := [key for key in own_keys if key in present]:
            raise unsupported_dataset(", ".join(found), dataset)


def unsupported_dataset(evidence: str, dataset: str) -> ValueError:
    return ValueError(
        f"the config has {evidence}, so it is for NeMo's {dataset}, whose batches are not made "
        "here: only those of DuplexSTTDataset and DuplexS2SDataset are. To load with another "
        "data set, give it to dali_pipelines.Loader"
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


def rules_of(
    tokenizer: Any,
    grid: Grid,
    roles: Roles,
    cfg: Settings,
    model_cfg: Settings,
    train: bool,
    s2s: bool,
) -> TokenRules:
    adapted = adapt(tokenizer)
    if adapted.bos is None or adapted.eos is None:
        arguments.refuse("tokenizer", tokenizer, "one that has BOS and EOS")
    pad = adapted.unk if adapted.pad is None else adapted.pad
    if pad is None:
        warnings.warn("the tokenizer has neither pad nor unk: padding with 0", stacklevel=4)
    side = arguments.choice("word_align_position", cfg["word_align_position"], ("left", "right"))
    overlap = "early_interruption_overlap_tokens"
    if s2s and model_cfg.flag("predict_user_text"):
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
        places_words=model_cfg.flag("predict_user_text") and not s2s,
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


def alignment_of(rules: TokenRules, model_cfg: Settings, reader: AudioReader) -> Alignment | None:
    device = checked_device("force_align_device", model_cfg["force_align_device"] or "auto")
    if not model_cfg.flag("force_align_user_text"):
        return None
    if not rules.places_words:
        warnings.warn("force_align_user_text has no effect without predict_user_text", stacklevel=4)
        return None
    model = arguments.path("force_align_model", model_cfg["force_align_model"])
    return Alignment(Aligner(model, rules.grid.frame_length, reader), device)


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
        user = arguments.integer("user_channel", user_channel)
        if (agent := arguments.integer("agent_channel", agent_channel)) == user:
            arguments.refuse("agent_channel", agent, "another than user_channel")
        if has_function:
            arguments.refuse("user_channel", user, "None where a function gives the roles")
        return cls(
            ASSIGNED, ByChannel(user, agent), (f"user_channel={user}", f"agent_channel={agent}")
        )

    def check(self, tables: list[Table], first: str) -> None:
        """Refuse a role with no speaker; warn of speakers with no role. `first` names the
        data."""
        if not any(table.notes.get("has_cuts") for table in tables):
            return
        speakers = sorted({name for table in tables for name in table.notes["speakers"]}, key=str)
        roles = self.roles
        for label, role, names in zip(
            self.labels, ("user", "agent"), (roles.user, roles.agent), strict=True
        ):
            if not any(name in names or roles.of_speaker(name) == role for name in speakers):
                cause = f"{label} matches no speaker; the speakers found are {speakers}"
                raise Mismatch(first, "", cause)
        if others := [name for name in speakers if not roles.of_speaker(name)]:
            warnings.warn(
                f"the turns of the speakers {others[:10]} are left out, as they are in neither "
                + " nor ".join(self.labels),
                stacklevel=4,
            )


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
