"""The route through DALI's video reader, whose list of rows is fixed when it is built.

A reader is built for each chunk of the plan, and the next one in the background.
"""

import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch

from dali_pipelines.engine.graph import Graph
from dali_pipelines.engine.recipe import Turn
from dali_pipelines.engine.runtime import Runtime
from dali_pipelines.video.graphs import FrameTransform, ReaderGraph
from dali_pipelines.video.sample import Sample, check_one_size, treatment_feeds
from python_ops.errors import DataError, Mismatch
from python_ops.plan.steps import Draw, Steps

CHUNK_ROWS = 256

Locate = Callable[[Draw], tuple[Sample, range]]
"""A draw's sample and its frame numbers in the file."""


class Chunk:
    """Consecutive steps of one rank, and the reader that gives their frames in that order."""

    def __init__(self, treatment: FrameTransform, batch_size: int) -> None:
        self._treatment, self._batch_size = treatment, batch_size
        self.outcomes: dict[tuple[int, Draw], Sample | DataError] = {}
        self._rows: list[tuple[Sample, range]] = []
        self._first_row: dict[Sample, int] = {}
        self._next_row = 0
        self._graph: Graph | None = None
        self._failure: RuntimeError | None = None

    def add_step(self, step: int, draws: list[Draw], locate: Locate) -> None:
        rows, refused = [], False
        for draw in draws:
            try:
                rows.append(locate(draw))
                self.outcomes[step, draw] = rows[-1][0]
            except DataError as error:
                self.outcomes[step, draw] = type(error)(*error.args)
                refused = refused or isinstance(error, Mismatch)
        if rows and not refused:
            with suppress(Mismatch):  # It is raised again when the batch is staged.
                check_one_size([sample for sample, _ in rows])
                self._first_row[rows[0][0]] = len(self._rows)
                # The reader's batch size is fixed, so a short batch repeats a row and drops it.
                self._rows += rows + rows[:1] * (self._batch_size - len(rows))

    def build(self, runtime: Runtime) -> None:
        if not self._rows:
            return
        self._folder = tempfile.TemporaryDirectory(prefix="dali-pipelines-")
        links: dict[str, str] = {}
        lines = []
        for label, (sample, frames) in enumerate(self._rows):
            path = sample.entry.video.path
            if path not in links:  # The list cannot hold a path with a space.
                links[path] = os.path.join(self._folder.name, str(len(links)))
                os.symlink(path, links[path])
            lines.append(f"{links[path]} {label} {frames.start} {frames.stop}\n")
        file_list = os.path.join(self._folder.name, "rows.txt")
        with open(file_list, "w") as file:
            file.writelines(lines)
        longest = max(len(frames) for _, frames in self._rows)
        definition = ReaderGraph(self._treatment, file_list, longest)
        try:
            self._graph = Graph(definition, runtime.device, self._batch_size, runtime.graph_threads)
        except RuntimeError as error:
            self._failure = error

    def read(self, samples: list[Sample]) -> torch.Tensor:
        """One step's video. A `RuntimeError` says that DALI failed or gave other frames."""
        first = self._first_row[samples[0]]
        try:
            while self._failure is None:
                video = self._read_next()  # Earlier steps that ended in an error are passed over.
                if self._next_row > first:
                    break
        except RuntimeError as error:
            self._failure = error
        if self._failure:
            raise RuntimeError(str(self._failure))
        if self._next_row == len(self._rows):
            self.close()
        return video[: len(samples)]

    def close(self) -> None:
        graph, self._graph = self._graph, None
        if graph:
            graph.close()
        if self._rows:
            self._folder.cleanup()

    def _read_next(self) -> torch.Tensor:
        assert self._graph is not None
        first, self._next_row = self._next_row, self._next_row + self._batch_size
        rows = self._rows[first : self._next_row]
        lengths = np.array([[len(frames)] for _, frames in rows], np.int32)
        feeds = treatment_feeds(self._treatment, [sample for sample, _ in rows])
        outputs = self._graph.run({"length": lengths, **feeds})
        # The reader passes over a file that it cannot open, with only a warning.
        labels, numbers = outputs["label"].flatten().tolist(), outputs["numbers"].tolist()
        for place, (sample, frames) in enumerate(rows):
            if labels[place] != first + place or numbers[place][: len(frames)] != list(frames):
                raise RuntimeError(f"it gave other frames for {sample.entry.video.path}")
        return outputs["video"]


class Reader:
    def __init__(
        self, treatment: FrameTransform, batch_size: int, locate: Locate, runtime: Runtime
    ):
        self._treatment, self._batch_size = treatment, batch_size
        self._locate, self._runtime = locate, runtime
        self._steps_per_chunk = max(1, CHUNK_ROWS // batch_size)
        self._builder = ThreadPoolExecutor(1, "dali-pipelines-reader")
        self._chunks: dict[tuple[int, int], Future[Chunk]] = {}
        self._lock, self._stopped = threading.Lock(), False

    def sample(self, draw: Draw, turn: Turn) -> Sample | None:
        """None for a draw that was not planned for this step."""
        number = turn.step // self._steps_per_chunk
        current = self._chunk(turn.steps, number)
        if (number + 1) * self._steps_per_chunk < len(turn.steps):
            self._chunk(turn.steps, number + 1)
        chunk = current.result()
        outcome = chunk.outcomes.pop((turn.step, draw), None)
        if isinstance(outcome, DataError):
            raise outcome
        if outcome:
            outcome.reader_chunk = (turn.steps.epoch, number)
        return outcome

    def read(self, samples: list[Sample]) -> torch.Tensor:
        key = samples[0].reader_chunk
        with self._lock:
            done = [self._chunks.pop(old) for old in list(self._chunks) if old < key]
            chunk = self._chunks[key].result()
        for future in done:
            future.result().close()
        return chunk.read(samples)

    def close(self) -> None:
        self._stopped = True
        self._builder.shutdown(cancel_futures=True)
        for future in self._chunks.values():
            if not future.cancelled() and not future.exception():
                future.result().close()

    def _chunk(self, steps: Steps, number: int) -> Future[Chunk]:
        with self._lock:
            if (steps.epoch, number) not in self._chunks:
                self._chunks[steps.epoch, number] = self._builder.submit(self._build, steps, number)
            return self._chunks[steps.epoch, number]

    def _build(self, steps: Steps, number: int) -> Chunk:
        chunk, first = Chunk(self._treatment, self._batch_size), number * self._steps_per_chunk
        for step in range(first, min(len(steps), first + self._steps_per_chunk)):
            if self._stopped:
                raise RuntimeError("the loader was closed")
            chunk.add_step(step, steps.draws(step), self._locate)
        chunk.build(self._runtime)
        return chunk
