"""A conversation's turns as its tokens and texts."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import msgspec
import numpy as np

from python_ops.audio.timing import Grid
from python_ops.duplex.channels import ChannelWriter
from python_ops.duplex.conversation import Conversation, Roles, TextExample
from python_ops.duplex.interruption import choose_interruption, interrupt
from python_ops.duplex.marks import strip_marks
from python_ops.plan.randomness import KeyedRandom


@dataclass
class Rules:
    encode: Callable[[str], list[int]]
    bos: int
    eos: int
    pad: int
    unk: int | None
    grid: Grid
    right_aligned: bool
    prepend_space: bool
    roles: Roles
    mark_unit: Fraction | None
    """The frames that one of the user's time marks counts. None strips the marks."""
    interruption_probability: float
    overlap: int
    default_prompt: str | None

    def text_tokens(self, example: TextExample) -> np.ndarray:
        content = example.content
        return np.array(self.encode(content) if isinstance(content, str) else content, np.int64)

    @cached_property
    def writer(self) -> ChannelWriter:
        ids = self.bos, self.eos, self.pad
        return ChannelWriter(self.encode, *ids, self.grid, self.right_aligned, self.prepend_space)


class Script(msgspec.Struct):
    source_tokens: np.ndarray
    target_tokens: np.ndarray
    source_text: str
    target_text: str
    prompt: np.ndarray
    deleted: tuple[int, int] | None
    """The start and end of the audio samples that an interruption takes out."""
    tokens_lost: int


def write_script(
    rules: Rules, talk: Conversation, aligned: dict[int, str | None], rng: KeyedRandom
) -> Script:
    """`aligned` has texts with marks in frames, by the number of the turn that they replace."""
    writer, hop, unit = rules.writer, rules.grid.hop, rules.mark_unit
    turns, duration, prompt = talk.turns, talk.duration, talk.prompt or rules.default_prompt
    user_turns = [
        (msgspec.structs.replace(turn, text=text), Fraction(1))
        if (text := aligned.get(number))
        else (turn, unit)
        for number, turn in enumerate(turns)
        if turn.speaker in rules.roles.user
    ]
    agent_turns = [turn for turn in turns if turn.speaker in rules.roles.agent]
    user = writer.write(user_turns, duration)
    agent = writer.write([(turn, None) for turn in agent_turns], duration)
    prompt_ids = [rules.bos, *rules.encode(prompt), rules.eos] if prompt else []
    tokens, deleted = (user.tokens, agent.tokens), None
    wanted = rng.coin("interrupt", rules.interruption_probability)
    if wanted and (cut := choose_interruption(user, agent, rules.overlap, rng)):
        tokens = interrupt(user, agent, cut, rules.overlap, rules.eos, rules.pad)
        deleted = cut.start * hop, cut.stop * hop
    return Script(
        *tokens,
        source_text=" ".join(strip_marks(turn.text) for turn, _ in user_turns),
        target_text=" ".join(turn.text for turn in agent_turns),
        prompt=np.array(prompt_ids, np.int64),
        deleted=deleted,
        tokens_lost=user.lost + agent.lost,
    )
