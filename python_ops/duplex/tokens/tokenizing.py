"""A conversation's turns as its tokens and texts."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from operator import attrgetter

import msgspec
import numpy as np
from msgspec.structs import replace

from python_ops.duplex.conversation.marks import strip_marks
from python_ops.duplex.conversation.structs import Conversation, Roles, TextExample, Turn
from python_ops.duplex.tokens.channels import ChannelWriter
from python_ops.duplex.tokens.interruption import Interruption, choose_interruption, interrupt
from python_ops.media.audio.timing import Grid, exact_frames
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
    mark_seconds: float
    """What a time mark counts, unless its turn has a unit of its own."""
    places_words: bool
    """Whether the user's words go by their marks. Else those are stripped."""
    interruption_probability: float
    overlap: int
    default_prompt: str | None
    s2s: bool
    """Whether to write them as NeMo's speech-to-speech data set does."""

    def text_tokens(self, example: TextExample) -> np.ndarray:
        content = example.content
        return np.array(self.encode(content) if isinstance(content, str) else content, np.int64)

    @cached_property
    def writer(self) -> ChannelWriter:
        ids = self.bos, self.eos, self.pad
        layout = self.right_aligned, self.prepend_space, self.s2s
        return ChannelWriter(self.encode, *ids, self.grid, *layout)

    def unit_of(self, turn: Turn) -> Fraction | None:
        """The frames that a mark counts in one of the user's turns. None strips the marks."""
        if not self.places_words:
            return None
        return exact_frames(turn.unit or self.mark_seconds, self.grid.frame_length)


class Script(msgspec.Struct):
    source_tokens: np.ndarray
    target_tokens: np.ndarray
    source_text: str
    target_text: str
    prompt: np.ndarray
    interruption: Interruption | None
    tokens_lost: int


def write_script(
    rules: Rules, talk: Conversation, aligned: dict[int, str | None], rng: KeyedRandom
) -> Script:
    """`aligned` has texts with marks in frames, by the number of the turn that they replace."""
    writer = rules.writer
    turns, duration, prompt = talk.turns, talk.duration, talk.prompt or rules.default_prompt
    if aligned:
        frame = rules.grid.frame_length
        turns = [
            replace(turn, text=text, unit=frame) if (text := aligned.get(number)) else turn
            for number, turn in enumerate(turns)
        ]
    turns = sorted(turns, key=attrgetter("start", "end"))
    user_turns, agent_turns = rules.roles.user_turns(turns), rules.roles.agent_turns(turns)
    user = writer.write([(turn, rules.unit_of(turn)) for turn in user_turns], duration)
    agent = writer.write([(turn, None) for turn in agent_turns], duration)
    prompt_ids = [rules.bos, *rules.encode(prompt), rules.eos] if prompt else []
    tokens, cut = (user.tokens, agent.tokens), None
    wanted = rng.coin("interrupt", rules.interruption_probability)
    if wanted and (cut := choose_interruption(user, agent, rules.overlap, rng)):
        tokens = interrupt(user, agent, cut, rules.overlap, rules.eos, rules.pad)
    return Script(
        *tokens,
        source_text=" ".join(strip_marks(turn.text) for turn in user_turns),
        target_text=" ".join(
            strip_marks(turn.text) if rules.s2s or turn.unit else turn.text for turn in agent_turns
        ),
        prompt=np.array(prompt_ids, np.int64),
        interruption=cut,
        tokens_lost=user.lost + agent.lost,
    )
