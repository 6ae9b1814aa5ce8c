"""A role's turns as one token for each frame."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from python_ops.cuts.conversation.marks import has_marks, parse_marks, strip_marks
from python_ops.cuts.conversation.structs import Turn
from python_ops.media.audio.timing import Grid

_LEAST_OVERLAP = 0.001  # seconds. Turns that overlap by less merely touch.

TurnWithUnit = tuple[Turn, Fraction | None]
"""A turn, and how many frames one of its time marks counts. With None, its marks are ignored."""


class TokenRun(NamedTuple):
    """Tokens that belong in consecutive frames."""

    first: int
    ids: list[int]
    capacity: int | None = None
    """How many tokens fit between their time marks. None for no limit."""


class TurnFrames(NamedTuple):
    """The frames of a turn's BOS and EOS. The EOS may lie past the channel."""

    start: int
    end: int
    last: int
    """The turn's last frame: that of its EOS, unless its text runs on past that."""


class Channel(NamedTuple):
    tokens: np.ndarray
    is_text: np.ndarray
    turns: list[TurnFrames]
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

    def write(self, turns: list[TurnWithUnit], duration: float) -> Channel:
        """The channel for `turns`, which are in time order. Overlapping turns become one."""
        length = self.grid.frames(duration)
        channel = Channel(np.full(length, self.pad, np.int64), np.zeros(length, bool), [], 0)
        groups, total = list(self._overlapping(turns)), 0
        for number, (begin, end, group) in enumerate(groups, 1):
            (turn, _), start = group[0], max(0, begin)
            timed = any(unit is not None and has_marks(each.text) for each, unit in group)
            if timed:
                runs = self._timed(group)
            else:
                text = strip_marks(" ".join(each.text for each, _ in group))
                runs = [TokenRun(start + 1, self.encode(text))]
            total += sum(len(run.ids) for run in runs)
            if turn.spills or len(group) > 1 or (timed and turn.unit):
                following = groups[number][0] if number < len(groups) else length
                self._spill(channel, runs, start, end, min(length, following))
            elif start < length and turn.end >= 0:
                self._cut_off(channel, runs, start, end)
        return channel._replace(lost=total - int(np.count_nonzero(channel.is_text)))

    def _overlapping(
        self, turns: list[TurnWithUnit]
    ) -> Iterator[tuple[int, int, list[TurnWithUnit]]]:
        """The first and last frame of each chain of turns that overlap, and those turns."""
        group: list[TurnWithUnit] = []
        begin, end, until = 0, 0, 0.0
        for spoken in turns:
            turn = spoken[0]
            first, last = self.grid.frames(turn.start), self.grid.frames(turn.end)
            if group and (first < end or turn.start < until - _LEAST_OVERLAP):
                group.append(spoken)
                end, until = max(end, last), max(until, turn.end)
                continue
            if group:
                yield begin, end, group
            begin, end, until, group = first, last, turn.end, [spoken]
        if group:
            yield begin, end, group

    def _timed(self, group: list[TurnWithUnit]) -> list[TokenRun]:
        """A run for each pair of marks. Runs start one frame late, to leave a frame for BOS."""
        pairs: list[tuple[int, int | None, list[str]]] = []
        for turn, unit in group:
            origin = self.grid.frames(turn.start) + 1
            if unit is None or not has_marks(turn.text):
                pairs.append((origin, None, strip_marks(turn.text).split()))
                continue
            for start, end, words in parse_marks(turn.text):
                last = None if end is None else origin + math.floor(end * unit)
                pairs.append((origin + math.floor(start * unit), last, words))
        if len(group) > 1:
            pairs.sort(key=lambda pair: pair[0])
        runs, space = [], ""
        for first, last, words in pairs:
            ids = []
            for word in words:
                ids += self.encode(space + word)
                space = " " * self.prepend_space
            if last is not None and self.right_aligned:
                first = max(first, last - len(ids))
            runs.append(TokenRun(first, ids, None if last is None else max(0, last - first + 1)))
        return runs

    def _cut_off(self, channel: Channel, runs: list[TokenRun], start: int, end: int) -> None:
        """Write a turn by NeMo's rule: drop tokens that do not fit their marks or the turn."""
        tokens, is_text = channel.tokens, channel.is_text
        stop = len(tokens) if self.runs_on else min(end, len(tokens))
        for first, ids, capacity in runs:
            low, high = max(first, start + 1), min(first + len(ids[:capacity]), stop)
            if low < high:
                tokens[low:high], is_text[low:high] = ids[low - first : high - first], True
        self._write_bos_eos(channel, start, end, start + len(runs[0].ids) * self.runs_on)

    def _spill(
        self, channel: Channel, runs: list[TokenRun], start: int, end: int, limit: int
    ) -> None:
        """Tokens that do not fit take the free frames that follow, and push the EOS along.

        At `limit` the next turn begins or the channel ends. What would reach it moves back, and
        if need be the BOS too. Only what the free frames cannot hold is dropped.
        """
        free = channel.turns[-1].end + 1 if channel.turns else 0
        stop = limit - 1 if end < limit else limit  # A turn that had its EOS keeps it.
        ids = [token for run in runs for token in run.ids]
        start = max(min(start, free), min(start, stop - 1 - len(ids)))
        if start >= limit or (end < 0 and not ids):
            return
        count = max(0, min(len(ids), stop - 1 - start))
        if count:
            wanted = [run.first + n for run in runs for n in range(len(run.ids))][:count]
            order = np.arange(count)
            delays = np.maximum.accumulate(np.array(wanted) - order)
            frames = order + np.clip(delays, start + 1, stop - count)
            channel.tokens[frames], channel.is_text[frames] = ids[:count], True
            end = max(end, int(frames[-1]) + 1)
        self._write_bos_eos(channel, start, max(end, start + 1), end)

    def _write_bos_eos(self, channel: Channel, start: int, end: int, last: int) -> None:
        """Write a turn's BOS and EOS, and note its frames."""
        if start < end:
            channel.tokens[start], channel.is_text[start] = self.bos, False
        if end < len(channel.tokens):
            channel.tokens[end], channel.is_text[end] = self.eos, False
        channel.turns.append(TurnFrames(start, end, max(end, last)))
