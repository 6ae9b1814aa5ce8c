"""Everything about a conversation's row but its audio: tokens, texts, and the length."""

import warnings
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from dali_pipelines.engine.options import checked_device
from dali_pipelines.engine.placement import resolve_device
from dali_pipelines.engine.runtime import Runtime
from python_ops import arguments
from python_ops.audio.timing import Grid
from python_ops.duplex.aligner import Aligner
from python_ops.duplex.audio import AudioReader
from python_ops.duplex.config import Settings
from python_ops.duplex.conversation import Conversation, Roles, TextExample
from python_ops.duplex.script import Rules, Script, write_script
from python_ops.errors import blame
from python_ops.plan.randomness import KeyedRandom
from python_ops.text.tokenizers import adapt
from python_ops.workers.pool import call_here

# Trained models rely on these exact words.
MCQ_PROMPT = "Answer the following multiple choice question with an explanation for the answer."


@dataclass
class Row:
    talk: Conversation
    rng: KeyedRandom
    script: Script
    samples: int
    """The audio's length, less what an interruption deletes."""
    unaligned: int
    degraded: set[str] = field(default_factory=set)


class ScriptWriter:
    def __init__(
        self,
        tokenizer: Any,
        grid: Grid,
        roles: Roles,
        cfg: Settings,
        model_cfg: Settings,
        reader: AudioReader,
        train: bool,
    ) -> None:
        adapted = adapt(tokenizer)
        if adapted.bos is None or adapted.eos is None:
            arguments.refuse("tokenizer", tokenizer, "one that has BOS and EOS")
        pad = adapted.unk if adapted.pad is None else adapted.pad
        if pad is None:
            warnings.warn("the tokenizer has neither pad nor unk: padding with 0", stacklevel=3)
        side = arguments.choice(
            "word_align_position", cfg["word_align_position"], ("left", "right")
        )
        self._reader = reader
        self._default_prompt = MCQ_PROMPT if cfg.flag("add_mcq_val_prompt") else None
        overlap, unit = "early_interruption_overlap_tokens", cfg["timestamp_unit"]
        unit = grid.frame_length if unit is None else arguments.positive("timestamp_unit", unit)
        frames = Fraction(str(unit)) / Fraction(str(grid.frame_length))
        self.rules = Rules(
            adapted.model,
            adapted.bos,
            adapted.eos,
            pad or 0,
            grid,
            side == "right",
            cfg.flag("prepend_word_space"),
            roles,
            str(frames) if model_cfg.flag("predict_user_text") else None,
            cfg.probability("early_interruption_prob") * train,
            arguments.integer(overlap, cfg[overlap]),
        )
        self.rules.encode = adapted.encode
        self._align_device = checked_device(
            "force_align_device", model_cfg["force_align_device"] or "auto"
        )
        self._aligner = None
        if model_cfg.flag("force_align_user_text"):
            if self.rules.mark_unit is None:
                warnings.warn(
                    "force_align_user_text has no effect without predict_user_text", stacklevel=3
                )
            else:
                model = arguments.path("force_align_model", model_cfg["force_align_model"])
                self._aligner = Aligner(model, grid.frame_length, reader)

    def text_tokens(self, example: TextExample) -> np.ndarray:
        content = example.content
        return np.array(
            self.rules.encode(content) if isinstance(content, str) else content, np.int64
        )

    def write(self, talk: Conversation, rng: KeyedRandom, runtime: Runtime) -> Row:
        samples = self._reader.length(talk, self.rules.grid.rate)
        aligned: dict[int, str | None] = {}
        if self._aligner:
            asked = self._align_device
            device = runtime.device if asked == "auto" else resolve_device(asked)
            aligned = self._aligner.marked_texts(talk, self.rules.roles.user, str(device))
        prompt = talk.prompt or self._default_prompt
        call = call_here if self.rules.model is None else runtime.call
        with blame(talk.file, f"cut {talk.id}"):
            script = call(write_script, self.rules, talk.turns, aligned, talk.duration, prompt, rng)
        start, stop = script.deleted or (0, 0)
        return Row(talk, rng, script, samples - (stop - start), list(aligned.values()).count(None))
