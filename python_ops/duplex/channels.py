"""A role's turns as one token for each frame."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from python_ops.audio.timing import Grid
from python_ops.duplex.conversation import Turn
from python_ops.duplex.marks import has_marks, parse_marks, strip_marks


class Placed(NamedTuple):
    """The frames of a turn's BOS and EOS. The EOS may lie past the channel."""

    start: int
    end: int
    last: int
    """Its last frame: that of its EOS, unless its text runs on past that."""


class Channel(NamedTuple):
    tokens: np.ndarray
    is_text: np.ndarray
    turns: list[Placed]
    lost: int
    """Text tokens that did not fit, or were overwritten."""


@dataclass(frozen=True)
class ChannelWriter:
    encode: Callable[[str], list[int]]
    bos: int
    eos: int
    pad: int
    grid: Grid
    right_aligned: bool = False
    prepend_space: bool = True
    runs_on: bool = False
    """Whether text may go past its turn's end, as in NeMo's speech-to-speech batches."""

    def write(self, turns: Iterable[tuple[Turn, Fraction | None]], duration: float) -> Channel:
        """Each turn comes with the frames that one of its marks counts; None strips the marks."""
        length = self.grid.frames(duration)
        tokens, is_text = np.full(length, self.pad, np.int64), np.zeros(length, bool)
        placed, total = [], 0
        for turn, unit in turns:
            begin, end = self.grid.frames(turn.start), self.grid.frames(turn.end)
            start, stop = max(0, begin), length if self.runs_on else min(end, length)
            timed = unit is not None and has_marks(turn.text)
            if unit is not None and timed:
                count, runs = self._timed(turn.text, unit, begin + 1)
            else:
                ids = self.encode(strip_marks(turn.text))
                count, runs = len(ids), [(start + 1, ids)]
            total += count
            if start >= length or turn.end < 0:
                continue
            if timed:
                tokens[start:stop], is_text[start:stop] = self.pad, False
            for first, ids in runs:
                low, high = max(first, start + 1), min(first + len(ids), stop)
                if low < high:
                    tokens[low:high], is_text[low:high] = ids[low - first : high - first], True
            if start < end:
                tokens[start], is_text[start] = self.bos, False
            if end < length:
                tokens[end], is_text[end] = self.eos, False
            placed.append(Placed(start, end, max(end, start + count * self.runs_on)))
        return Channel(tokens, is_text, placed, total - int(np.count_nonzero(is_text)))

    def _timed(
        self, text: str, unit: Fraction, zero: int
    ) -> tuple[int, list[tuple[int, list[int]]]]:
        """How many tokens the words have, and the frames and tokens that fit their marks."""
        count, runs, space = 0, [], ""
        for start, end, words in parse_marks(text):
            ids = []
            for word in words:
                ids += self.encode(space + word)
                space = " " * self.prepend_space
            count += len(ids)
            first = math.floor(start * unit)
            if end is not None:
                last = math.floor(end * unit)
                first = max(first, last - len(ids)) if self.right_aligned else first
                ids = ids[: max(0, last - first + 1)]
            runs.append((zero + first, ids))
        return count, runs
