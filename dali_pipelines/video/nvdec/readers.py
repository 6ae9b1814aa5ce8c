"""DALI's video readers for the coming batches, within the budget of GPU memory.

One reader keeps one NVDEC engine busy, and takes some time to build. So the workers are asked which
of the coming rows are for a reader, and those are dealt out to several at once.
"""

import time
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from contextlib import suppress

import torch

from dali_pipelines.engine.fallback import DaliFailure
from dali_pipelines.engine.job import Job
from dali_pipelines.video.nvdec import reader
from dali_pipelines.video.nvdec.output import Output, Piece, pieces_of
from dali_pipelines.video.nvdec.reader import Reader
from python_ops.plan.steps import Steps
from python_ops.samples.sample import Sample
from python_ops.video.decoders.chunks import reader_cost
from python_ops.video.decoders.route import Route
from python_ops.video.transform import FrameTransform
from python_ops.workers.pool import Cancelled, Loading

MOST_ROWS_AHEAD = 1024
"""Freeing a reader holds the GIL and may wait for the whole GPU, so it is to be rare."""
_MOST_FORMATS = 8
_CLOSING_SECONDS = 5.0


def deal(rows: Sequence[tuple[Hashable, int]], budget: int, engines: int) -> list[list[int]]:
    """For each reader, the numbers of its rows. A row is its format and the bytes that it takes.

    Each format needs a reader, with room for its largest row. The rows are taken from the first on
    for as long as those fit. What is left of the budget buys more readers, up to one an engine.
    """
    members: dict[Hashable, list[int]] = defaultdict(list)
    costs: dict[Hashable, int] = {}
    for number, (format, size) in enumerate(rows):
        grown = costs | {format: max(size, costs.get(format, 0))}
        if number and (sum(grown.values()) > budget or len(grown) > _MOST_FORMATS):
            break
        costs = grown
        members[format].append(number)
    counts, spare = dict.fromkeys(members, 1), budget - sum(costs.values())
    for _ in range(engines - len(counts)):
        if fitting := [f for f in members if costs[f] <= spare and counts[f] < len(members[f])]:
            busiest = max(fitting, key=lambda format: len(members[format]) / counts[format])
            counts[busiest], spare = counts[busiest] + 1, spare - costs[busiest]
    return [members[f][n::count] for f, count in counts.items() for n in range(count)]


class Readers:
    """For one thread, which asks for the steps in order."""

    def __init__(self, transform: FrameTransform, device: torch.device, route: Route) -> None:
        self._transform, self._device, self._route = transform, device, route
        self._coming: deque[Piece] = deque()
        """What we expect to be asked for, in order."""
        self._turns: deque[Reader] = deque()
        """The reader of each of the first of those."""
        self._readers: list[Reader] = []
        self._planning: list[Loading] = []
        """Of the steps that follow the `_coming` pieces."""
        self._planned: tuple[Steps | None, int] = None, 0
        """The first step that has not been looked at."""
        self._rows_ahead = 1

    @property
    def has_lost_one(self) -> bool:
        """Whether a reader cannot be freed, and so keeps its memory."""
        return any(each.is_lost for each in self._readers)

    def decode(self, job: Job, samples: Sequence[Sample], output: Output) -> None:
        pieces = _in_order(samples)
        if not self._coming:
            self._collect_plans()
        expected = [_identity(piece) for piece, _ in zip(self._coming, pieces, strict=False)]
        if expected != list(map(_identity, pieces)):  # A new epoch, or a sample that proved bad.
            self._forget_plans()
            self._coming.extend(pieces)
            self._planned = job.steps, job.step + 1
        if not self._planning:
            self._look_ahead(job)
        for piece in pieces:
            if not self._turns:
                self._start_readers()
            self._coming.popleft()
            output.put([piece], self._turns.popleft().take())

    def close(self) -> None:
        """Free all readers. Later batches get new ones."""
        self._forget_plans()
        self._rows_ahead = 1  # If a coming file made them fail, it is not to fail many batches.
        self._close_readers(_CLOSING_SECONDS)

    def _look_ahead(self, job: Job) -> None:
        """Twice as far each time, so that the first batches do not wait for it."""
        route, (steps, step), rows = self._route._replace(plan_only=True), self._planned, 0
        while steps is job.steps and step < len(steps) and rows < self._rows_ahead:
            draws = steps.draws(step)
            self._planning.append(job.pool.submit(draws, lambda _: route))
            step, rows = step + 1, rows + len(draws)
        self._planned = steps, step
        self._rows_ahead = min(max(2 * rows, self._rows_ahead), MOST_ROWS_AHEAD)

    def _collect_plans(self) -> None:
        for loading in self._planning:
            with suppress(Cancelled):  # An error is met again, and reported, with its batch.
                planned = [each for each in loading.result() if isinstance(each, Sample)]
                self._coming += _in_order([each for each in planned if each.notes])
        self._planning = []

    def _forget_plans(self) -> None:
        while self._planning:
            self._planning.pop().cancel()
        self._coming.clear()
        self._turns.clear()

    def _start_readers(self) -> None:
        self._close_readers(reader.FRAME_SECONDS)  # first, as the new ones need their memory
        if self._readers:
            raise DaliFailure("a reader hung or failed on a row that it had read ahead")
        pieces, turns = list(self._coming), dict[int, Reader]()
        rows = [(piece.video.file.format, _bytes(piece)) for piece in pieces]
        for numbers in deal(rows, self._route.budget, self._route.engines):
            own = [pieces[number] for number in numbers]
            self._readers.append(Reader(own, self._transform, self._device))
            turns |= dict.fromkeys(numbers, self._readers[-1])
        self._turns.extend(turns[number] for number in sorted(turns))

    def _close_readers(self, seconds: float) -> None:
        """Those that have not been freed by then stay on the list."""
        deadline = time.monotonic() + seconds
        for each in self._readers:
            each.close()
        self._readers = [r for r in self._readers if not r.join(deadline - time.monotonic())]


def _in_order(samples: Sequence[Sample]) -> list[Piece]:
    """A batch's pieces, those of one format together."""
    return sorted(pieces_of(samples), key=lambda piece: piece.video.file.format)


def _identity(piece: Piece) -> tuple:
    return piece.video.file, piece.video.framing, piece.part


def _bytes(piece: Piece) -> int:
    return reader_cost(piece.video.framing).of(len(piece.part.frames))
