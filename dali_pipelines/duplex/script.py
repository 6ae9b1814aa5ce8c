"""Everything about a conversation's row but its audio: tokens, texts, and the length."""

import warnings
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import msgspec
import numpy as np
import torch

from dali_pipelines.engine.options import checked_device
from dali_pipelines.engine.placement import resolve_device
from python_ops import arguments
from python_ops.audio.timing import Grid
from python_ops.duplex.aligner import Aligner
from python_ops.duplex.audio import AudioReader
from python_ops.duplex.channels import ChannelWriter
from python_ops.duplex.config import Settings
from python_ops.duplex.conversation import Conversation, Roles, TextExample, Turn
from python_ops.duplex.interruption import choose_interruption, interrupt
from python_ops.duplex.marks import strip_marks
from python_ops.errors import blame
from python_ops.plan.dice import Dice
from python_ops.text.tokenizers import adapt

# Trained models rely on these exact words.
MCQ_PROMPT = "Answer the following multiple choice question with an explanation for the answer."


@dataclass
class Script:
    talk: Conversation
    dice: Dice
    source_tokens: np.ndarray
    target_tokens: np.ndarray
    source_text: str
    target_text: str
    prompt: np.ndarray
    samples: int
    """The audio's length once `deleted` is gone."""
    deleted: range
    tokens_lost: int
    unaligned: int
    augmented: Counter[str]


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
        self.writer = ChannelWriter(
            adapted.encode,
            adapted.bos,
            adapted.eos,
            pad or 0,
            grid,
            side == "right",
            cfg.flag("prepend_word_space"),
        )
        self._roles, self._reader = roles, reader
        self._default_prompt = MCQ_PROMPT if cfg.flag("add_mcq_val_prompt") else None
        self._interruption = cfg.probability("early_interruption_prob") * train
        overlap = "early_interruption_overlap_tokens"
        self._overlap = arguments.integer(overlap, cfg[overlap])
        unit = cfg["timestamp_unit"]
        unit = grid.frame_length if unit is None else arguments.positive("timestamp_unit", unit)
        self._unit = None
        if model_cfg.flag("predict_user_text"):
            self._unit = Fraction(str(unit)) / Fraction(str(grid.frame_length))
        self._align_device = checked_device(
            "force_align_device", model_cfg["force_align_device"] or "auto"
        )
        self._aligner = None
        if model_cfg.flag("force_align_user_text"):
            if self._unit is None:
                warnings.warn(
                    "force_align_user_text has no effect without predict_user_text", stacklevel=3
                )
            else:
                model = arguments.path("force_align_model", model_cfg["force_align_model"])
                self._aligner = Aligner(model, grid.frame_length, reader)

    def text_tokens(self, example: TextExample) -> np.ndarray:
        content = example.content
        return np.array(
            self.writer.encode(content) if isinstance(content, str) else content, np.int64
        )

    def write(self, talk: Conversation, dice: Dice, device: torch.device) -> Script:
        writer, hop = self.writer, self.writer.grid.hop
        samples = self._reader.length(talk, writer.grid.rate)
        user_turns, unaligned = self._user_turns(talk, device)
        agent_turns = [turn for turn in talk.turns if turn.speaker in self._roles.agent]
        with blame(talk.file, f"cut {talk.id}"):
            user = writer.write(user_turns, talk.duration)
            agent = writer.write([(turn, None) for turn in agent_turns], talk.duration)
            prompt = talk.prompt or self._default_prompt
            prompt_ids = [writer.bos, *writer.encode(prompt), writer.eos] if prompt else []
        tokens, deleted = (user.tokens, agent.tokens), range(0)
        wanted = dice.coin("interrupt", self._interruption)
        if wanted and (cut := choose_interruption(user, agent, self._overlap, dice)):
            tokens = interrupt(user, agent, cut, self._overlap, writer.eos, writer.pad)
            deleted = range(cut.start * hop, cut.stop * hop)
        return Script(
            talk,
            dice,
            *tokens,
            source_text=" ".join(strip_marks(turn.text) for turn, _ in user_turns),
            target_text=" ".join(turn.text for turn in agent_turns),
            prompt=np.array(prompt_ids, np.int64),
            samples=samples - len(deleted),
            deleted=deleted,
            tokens_lost=user.lost + agent.lost,
            unaligned=unaligned,
            augmented=Counter(["interruption"] if deleted else []),
        )

    def _user_turns(
        self, talk: Conversation, device: torch.device
    ) -> tuple[list[tuple[Turn, Fraction | None]], int]:
        """Each with the unit of its marks, and how many of them could not be aligned."""
        aligned: dict[int, str | None] = {}
        if self._aligner:
            device = device if self._align_device == "auto" else resolve_device(self._align_device)
            aligned = self._aligner.marked_texts(talk, self._roles.user, str(device))
        turns = [
            (msgspec.structs.replace(turn, text=text), Fraction(1))
            if (text := aligned.get(number))
            else (turn, self._unit)
            for number, turn in enumerate(talk.turns)
            if turn.speaker in self._roles.user
        ]
        return turns, list(aligned.values()).count(None)
