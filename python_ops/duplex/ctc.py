"""The best path of a known text through a CTC model's output."""

import numpy as np

_MOST_CELLS = 2**28


def best_path(log_probs: np.ndarray, labels: list[int], blank: int) -> np.ndarray | None:
    """For each label its first frame and the one after its last, (L, 2); None if it cannot fit.

    State 2i + 1 is label i, and the even states are the blanks around the labels.
    """
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    if len(log_probs) < len(labels) or len(log_probs) * len(states) > _MOST_CELLS:
        return None
    # A path may step over a blank, except the one that parts two equal labels.
    leap = np.where(states[2:] != states[:-2], 0.0, -np.inf)
    moves = np.zeros((len(log_probs), len(states)), np.int8)
    options = np.full((3, len(states)), -np.inf)
    scores = np.full(len(states), -np.inf)
    scores[:2] = log_probs[0, states[:2]]
    for frame in range(1, len(log_probs)):
        options[0], options[1, 1:], options[2, 2:] = scores, scores[:-1], scores[:-2] + leap
        moves[frame] = options.argmax(0)
        scores = options.max(0) + log_probs[frame, states]
    state = len(states) - 2 + int(scores[-2:].argmax())
    if not np.isfinite(scores[state]):
        return None
    path = np.empty(len(log_probs), np.int64)
    for frame in reversed(range(len(log_probs))):
        path[frame] = state
        state -= int(moves[frame, state])
    wanted = np.arange(1, len(states), 2)
    return np.stack([np.searchsorted(path, wanted), np.searchsorted(path, wanted, "right")], 1)
