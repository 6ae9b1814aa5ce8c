"""Tokenizing a conversation: the user's channel, the agent's, and the prompt.

Training may add an early interruption: the user barges in, and the agent stops a little later.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from python_ops.cuts.arrays import Gap, is_agents
from python_ops.cuts.conversation.marks import is_untimed, strip_marks
from python_ops.cuts.conversation.structs import Conversation, Roles, TextExample, Turn
from python_ops.duplex.tokens.channels import Channel, ChannelWriter, TurnFrames
from python_ops.media.audio.timing import Grid, exact_frames
from python_ops.plan.randomness import KeyedRandom
from python_ops.samples.sample import Empty


class Interruption(NamedTuple):
    """The agent's `turn` ends early, and frames [start, stop) are removed from the user's side."""

    turn: TurnFrames
    start: int
    stop: int
    silence: tuple[int, int]
    """The frames in which the agent's audio is silenced. Then `stop - start` are removed."""

    def gaps(self, frame_length: float) -> tuple[Gap, Gap]:
        """What is removed from the user's side, and from the agent's."""
        seconds = (self.stop - self.start) * frame_length
        return Gap(self.start * frame_length, seconds), Gap(self.silence[0] * frame_length, seconds)


def choose_interruption(
    user: Channel, agent: Channel, overlap: int, rng: KeyedRandom, may_silence: bool = True
) -> Interruption | None:
    """Pick an agent turn and then a token of it, among those where no other turn is damaged.

    Unless it `may_silence`, the rest of that turn must lie within the frames that are removed.
    """
    by_turn = [_interruptions_of(index, user, agent, overlap) for index in range(len(agent.turns))]
    possible = [
        options
        for options in by_turn
        if options and (may_silence or options[0].turn.end <= options[0].stop + overlap)
    ]
    if not possible:
        return None
    return rng.pick("interrupted token", rng.pick("interrupted turn", possible))


def _interruptions_of(
    index: int, user: Channel, agent: Channel, overlap: int
) -> list[Interruption]:
    turn, length = agent.turns[index], len(agent.tokens)
    others = agent.turns[:index] + agent.turns[index + 1 :]
    barge_in = min((start for start, *_ in user.turns if start > turn.start), default=None)
    later = [start for start, _, last in others if last > turn.start]
    # The next agent turn, or the channel's end, must still lie after the new EOS once it has moved.
    if barge_in is None or min([length, *later]) <= max(barge_in + overlap, turn.end - 1):
        return []
    if turn.end >= length:
        return []
    first = 1 + max([turn.start, *(last for start, _, last in user.turns if start < barge_in)])
    frames = range(first, min(barge_in, turn.end - overlap))
    heard_again = min([max(barge_in + overlap, turn.end) + 1, *later])
    return [
        Interruption(turn, frame, barge_in, (frame + overlap, heard_again))
        for frame in frames
        if agent.is_text[frame]
    ]


def interrupt(
    user: Channel, agent: Channel, interruption: Interruption, overlap: int, eos: int, pad: int
) -> tuple[np.ndarray, np.ndarray]:
    """The user's and the agent's tokens with the interruption applied."""
    end, shift = interruption.start + overlap, interruption.stop - interruption.start
    target = np.full(len(agent.tokens) - shift, pad, np.int64)
    target[:end], target[end] = agent.tokens[:end], eos
    later = [start for start, *_ in agent.turns if start > interruption.turn.start]
    if later:
        target[min(later) - shift :] = agent.tokens[min(later) :]
    return np.delete(user.tokens, slice(interruption.start, interruption.stop)), target


def interrupt_audio(
    whole: np.ndarray, interruption: Interruption, hop: float, is_agent: bool, empty: Empty
) -> np.ndarray:
    """One side's audio with the interruption applied. `hop` is its samples per frame."""
    start = round(interruption.start * hop)
    count = round((interruption.stop - interruption.start) * hop)
    if is_agent:
        start, heard_again = (round(frame * hop) for frame in interruption.silence)
        whole[start:heard_again] = 0
    rest = whole[start + count :]
    return np.concatenate([whole[:start], rest], out=empty((start + len(rest),), np.float32))


@dataclass
class TokenRules:
    """The tokenizer, the time grid, and the options that say how turns become tokens."""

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
    """The seconds that a time mark counts, unless its turn has a unit of its own."""
    timed: tuple[str, ...]
    """The roles whose words are placed by their time marks. The others' marks are stripped."""
    must_be_timed: tuple[str, ...]
    """Those among them that `timed_words` names. Their turns without marks are counted."""
    interruption_probability: float
    overlap: int
    default_prompt: str | None
    s2s: bool
    """Whether to write the channels as NeMo's speech-to-speech data set does."""

    def text_tokens(self, example: TextExample) -> np.ndarray:
        content = example.content
        return np.array(self.encode(content) if isinstance(content, str) else content, np.int64)

    @cached_property
    def writer(self) -> ChannelWriter:
        ids = self.bos, self.eos, self.pad
        layout = self.right_aligned, self.prepend_space, self.s2s
        return ChannelWriter(self.encode, *ids, self.grid, *layout)

    def unit_of(self, turn: Turn, role: str) -> Fraction | None:
        """The frames that a mark counts in one of a role's turns. None strips the marks."""
        if role not in self.timed:
            return None
        return exact_frames(turn.unit or self.mark_seconds, self.grid.frame_length)


class Tokenized(msgspec.Struct):
    source_tokens: np.ndarray
    target_tokens: np.ndarray
    source_text: str
    target_text: str
    prompt: np.ndarray
    interruption: Interruption | None
    tokens_lost: int
    turns_untimed: int


def tokenize(
    rules: TokenRules, talk: Conversation, aligned: dict[int, str | None], rng: KeyedRandom
) -> Tokenized:
    """`aligned` has texts from forced alignment, by turn number. Their marks count frames."""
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
    user = writer.write([(turn, rules.unit_of(turn, "user")) for turn in user_turns], duration)
    agent = writer.write([(turn, rules.unit_of(turn, "agent")) for turn in agent_turns], duration)
    prompt_ids = [rules.bos, *rules.encode(prompt), rules.eos] if prompt else []
    tokens, interruption = (user.tokens, agent.tokens), None
    if rng.coin("interrupt", rules.interruption_probability):
        may_silence = not any(map(is_agents, talk.arrays))  # No code is known to mean silence.
        interruption = choose_interruption(user, agent, rules.overlap, rng, may_silence)
    if interruption:
        tokens = interrupt(user, agent, interruption, rules.overlap, rules.eos, rules.pad)
    is_plain = rules.s2s or "agent" in rules.timed
    timed = (turn for turn in turns if rules.roles.of(turn) in rules.must_be_timed)
    return Tokenized(
        *tokens,
        source_text=" ".join(strip_marks(turn.text) for turn in user_turns),
        target_text=" ".join(
            strip_marks(turn.text) if is_plain or turn.unit else turn.text for turn in agent_turns
        ),
        prompt=np.array(prompt_ids, np.int64),
        interruption=interruption,
        tokens_lost=user.lost + agent.lost,
        turns_untimed=sum(is_untimed(turn.text) for turn in timed),
    )
