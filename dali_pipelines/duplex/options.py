"""From the loader's arguments, the rules by which token channels are written."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from dali_pipelines.engine.options import checked_device
from python_ops import arguments
from python_ops.duplex.alignment import Aligner
from python_ops.duplex.audio import AudioReader
from python_ops.duplex.conversation.structs import Roles
from python_ops.duplex.tokens.tokenizing import Rules
from python_ops.duplex.windows.edges import Windowing
from python_ops.media.audio.timing import Grid
from python_ops.plan.catalog import within
from python_ops.settings import Settings
from python_ops.storage.lines import MOST_SECONDS
from python_ops.text.tokenizers import adapt

# Trained models rely on these exact words.
MCQ_PROMPT = "Answer the following multiple choice question with an explanation for the answer."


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
) -> Rules:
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
    return Rules(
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
    window: Any, rules: Rules, bounds: tuple[float | None, float | None]
) -> Windowing | None:
    if window is None:
        return None
    seconds = arguments.number("window", window, 1, MOST_SECONDS)
    seconds = math.floor(round(seconds * rules.grid.rate, 6)) / rules.grid.rate
    if not within(np.array(seconds), bounds):
        arguments.refuse("window", window, f"within min_duration and max_duration, {bounds}")
    return Windowing(seconds, rules.grid.rate, rules.mark_seconds)


def alignment_of(rules: Rules, model_cfg: Settings, reader: AudioReader) -> Alignment | None:
    device = checked_device("force_align_device", model_cfg["force_align_device"] or "auto")
    if not model_cfg.flag("force_align_user_text"):
        return None
    if not rules.places_words:
        warnings.warn("force_align_user_text has no effect without predict_user_text", stacklevel=4)
        return None
    model = arguments.path("force_align_model", model_cfg["force_align_model"])
    return Alignment(Aligner(model, rules.grid.frame_length, reader), device)
