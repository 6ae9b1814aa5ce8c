"""Long stretches of sound that are as loud as speech and have no turn. For `check`."""

from collections.abc import Mapping

import numpy as np

from python_ops.cuts.conversation.structs import Conversation, Roles, Turn, Untranscribed

_STEP = 0.05  # seconds for each measure of loudness
_MARGIN, _LONGEST_PAUSE, _SHORTEST = 0.25, 1.0, 3.0  # seconds
_LEAST_SHARE = 0.4  # How much of a stretch must be loud.
# Loud is above all of these: -50 dBFS, 10 dB over the background, and 15 dB under the turns.
_QUIETEST, _OVER_BACKGROUND, _UNDER_TURNS = 0.003, 3.2, 0.18


def find_untranscribed(
    talk: Conversation, roles: Roles, sides: Mapping[str, np.ndarray], rate: int
) -> list[Untranscribed]:
    """`sides` has the audio samples of the "user", and perhaps of the "agent"."""
    steps = np.arange(int(talk.duration / _STEP) + 1) * _STEP
    if steps[-1] < _SHORTEST or not sides:
        return []
    levels = {role: _levels(audio, rate, steps) for role, audio in sides.items()}
    others = {"user": "" if talk.hears_agent else "agent", "agent": "user"}
    covered = {}
    for role in sides:
        own = [turn for turn in talk.turns if roles.of(turn) != others[role]]
        covered[role] = _covered(own, steps[:-1])
    spoken = np.concatenate([levels[role][covered[role]] for role in sides])
    speech = np.percentile(spoken, 75) if len(spoken) else 0.0
    found = []
    for role, level in levels.items():
        least = max(_QUIETEST, _OVER_BACKGROUND * np.percentile(level, 2), _UNDER_TURNS * speech)
        loud = (level > least) & ~covered[role]
        if (other := others[role]) in levels:  # Ignore the other speaker's crosstalk.
            loud &= level > levels[other] / 2
        loud_steps = np.flatnonzero(loud)
        after_pauses = np.flatnonzero(np.diff(loud_steps) > _LONGEST_PAUSE / _STEP) + 1
        for run in np.split(loud_steps, after_pauses):
            count = run[-1] + 1 - run[0] if len(run) else 0
            if count * _STEP >= _SHORTEST and len(run) >= _LEAST_SHARE * count:
                found.append(Untranscribed(role, float(steps[run[0]]), float(steps[run[-1] + 1])))
    return found


def _levels(audio: np.ndarray, rate: int, steps: np.ndarray) -> np.ndarray:
    """The RMS between each step and the next."""
    bounds = np.minimum(np.round(steps * rate).astype(int), len(audio))
    sums = np.add.reduceat(np.append(np.square(audio), np.float32(0)), bounds)[:-1]
    return np.sqrt(sums / (_STEP * rate))


def _covered(turns: list[Turn], times: np.ndarray) -> np.ndarray:
    covered = np.zeros(len(times), bool)
    for turn in turns:
        covered[slice(*np.searchsorted(times, [turn.start - _MARGIN, turn.end + _MARGIN]))] = True
    return covered
