"""The steps that a rank has yet to take, which the read-ahead hears of before the workers do."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dali_pipelines.engine.state import Cursor
from python_ops.plan.planner import Planner
from python_ops.plan.steps import Draw, Steps
from python_ops.read_ahead.tickets import ReadAhead, Ticket


class Step(NamedTuple):
    steps: Steps
    number: int
    draws: list[Draw]
    """None of them marks an epoch with no steps."""
    tickets: list[Ticket]


class Upcoming(Iterator[Step]):
    def __init__(
        self,
        start: Cursor,
        planner: Planner,
        ranks: Sequence[int],
        ahead: ReadAhead | None,
        one_epoch: bool,
    ) -> None:
        self._planned, self._ahead = _steps_from(start, planner, ranks, one_epoch), ahead
        self._announced: deque[Step] = deque()
        self._newest: Step | None = None
        self._samples = 0

    def __next__(self) -> Step:
        if not self._announced:
            self._announce()
        step = self._announced.popleft()
        self._samples -= len(step.draws)
        return step

    def look_ahead(self, steps: Steps) -> None:
        """Within `steps`, the caller's epoch: the next may never come, and bytes cost money."""
        while self._ahead and self._newest and self._samples < self._ahead.samples:
            if self._newest.steps is not steps or self._newest.number + 1 >= len(steps):
                return
            self._announce()

    def _announce(self) -> None:
        steps, number = next(self._planned)
        draws = steps.draws(number) if number < len(steps) else []
        tickets = self._ahead.announce(draws) if self._ahead and draws else []
        self._newest = Step(steps, number, draws, tickets)
        self._announced.append(self._newest)
        self._samples += len(draws)


def _steps_from(
    start: Cursor, planner: Planner, ranks: Sequence[int], one_epoch: bool
) -> Iterator[tuple[Steps, int]]:
    for epoch in [start.epoch] if one_epoch else itertools.count(start.epoch):
        steps = Steps(planner, epoch, start.position if epoch == start.epoch else 0, *ranks)
        for number in range(max(1, len(steps))):
            yield steps, number
