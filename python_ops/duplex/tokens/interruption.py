"""Early interruption: the user barges in, and the agent stops a little later."""

from typing import NamedTuple

import numpy as np

from python_ops.duplex.tokens.channels import Channel, Placed
from python_ops.plan.randomness import KeyedRandom
from python_ops.samples.sample import Empty


class Interruption(NamedTuple):
    """Frames [start, stop) leave the user channel and the audio."""

    turn: Placed
    start: int
    stop: int
    silence: tuple[int, int]
    """The frames of the agent's audio that go quiet, before as many leave it."""


def choose_interruption(
    user: Channel, agent: Channel, overlap: int, rng: KeyedRandom
) -> Interruption | None:
    """A turn, then a token of it, from those where the cut damages no other turn."""
    by_turn = [_cuts(index, user, agent, overlap) for index in range(len(agent.turns))]
    possible = [cuts for cuts in by_turn if cuts]
    if not possible:
        return None
    return rng.pick("interrupted token", rng.pick("interrupted turn", possible))


def _cuts(index: int, user: Channel, agent: Channel, overlap: int) -> list[Interruption]:
    turn, length = agent.turns[index], len(agent.tokens)
    others = agent.turns[:index] + agent.turns[index + 1 :]
    barge = min((start for start, *_ in user.turns if start > turn.start), default=None)
    later = [start for start, _, last in others if last > turn.start]
    # The next agent turn, or the channel's end, must still lie after the new EOS once it has moved.
    if barge is None or min([length, *later]) <= max(barge + overlap, turn.end - 1):
        return []
    if turn.end >= length:
        return []
    first = 1 + max([turn.start, *(last for start, _, last in user.turns if start < barge)])
    frames = range(first, min(barge, turn.end - overlap))
    heard_again = min([max(barge + overlap, turn.end) + 1, *later])
    return [
        Interruption(turn, frame, barge, (frame + overlap, heard_again))
        for frame in frames
        if agent.is_text[frame]
    ]


def interrupt(
    user: Channel, agent: Channel, cut: Interruption, overlap: int, eos: int, pad: int
) -> tuple[np.ndarray, np.ndarray]:
    """The two channels after the cut."""
    end, shift = cut.start + overlap, cut.stop - cut.start
    target = np.full(len(agent.tokens) - shift, pad, np.int64)
    target[:end], target[end] = agent.tokens[:end], eos
    later = [start for start, *_ in agent.turns if start > cut.turn.start]
    if later:
        target[min(later) - shift :] = agent.tokens[min(later) :]
    return np.delete(user.tokens, slice(cut.start, cut.stop)), target


def interrupt_audio(
    whole: np.ndarray, cut: Interruption, hop: float, is_agent: bool, empty: Empty
) -> np.ndarray:
    """One side's audio after the cut. `hop` is its samples a frame."""
    start, count = round(cut.start * hop), round((cut.stop - cut.start) * hop)
    if is_agent:
        start, heard_again = (round(frame * hop) for frame in cut.silence)
        whole[start:heard_again] = 0
    rest = whole[start + count :]
    return np.concatenate([whole[:start], rest], out=empty((start + len(rest),), np.float32))
