"""DALI's video reader, whose list of rows is fixed when its pipeline is built.

So readers are built for each chunk of the plan, and those of the next chunk in the background. A
reader keeps one NVDEC engine busy, and decodes its next row on a thread of its own while we take
the others'. So there is one for each engine, and they are dealt the chunk's parts in turn.
"""

import os
import tempfile
from collections import deque
from collections.abc import Sequence
from functools import partial

import torch

from dali_pipelines.engine.background import Background, Future
from dali_pipelines.engine.columns import Origin
from dali_pipelines.engine.cuda import aside
from dali_pipelines.engine.job import Job
from dali_pipelines.engine.pipeline import Pipeline
from dali_pipelines.video.graphs import ReaderGraph, shrinking_feeds
from dali_pipelines.video.output import DaliFailure, Output, Piece, pieces_of
from python_ops.plan.steps import Steps
from python_ops.samples.sample import Sample
from python_ops.video.dataset import reader_refusal
from python_ops.video.transform import FrameTransform
from python_ops.workers.pool import Pool, Prepare

CHUNK_ROWS = 256
_CLOSING_SECONDS = 5.0  # for a reader that may be stuck


class _Lane:
    """One reader, which gives the frames of its pieces in order. Its batches are of one part."""

    def __init__(
        self, pieces: list[Piece], graph: ReaderGraph, device: torch.device, starter: Background
    ) -> None:
        self._pieces, self._graph, self._device = deque(enumerate(pieces)), graph, device
        self._pipeline = Pipeline([graph], device, 1, 1)
        # It opens its files in its first run, which unlike building does not hold the GIL.
        self._first: Future[torch.Tensor] | None = starter.submit(self._run_aside)

    def take(self) -> torch.Tensor:
        first, self._first = self._first, None
        return first.result() if first else self._run()

    def close(self) -> None:
        if self._first:
            self._first.done.wait()
            self._first = None
        self._pipeline.close()

    def _run_aside(self) -> torch.Tensor:
        with aside(self._device):
            return self._run()

    def _run(self) -> torch.Tensor:
        label, piece = self._pieces.popleft()
        is_ycbcr = self._device.type == "cuda"
        outputs = self._pipeline.run(
            shrinking_feeds(self._graph.transform, [piece.video], is_ycbcr)
        )
        # The reader passes over a file that it cannot open, with only a warning.
        numbers = outputs["numbers"][0, : len(piece.part.frames)].tolist()
        found = outputs["label"].item(), numbers, tuple(outputs["shape"][0, 1:3].tolist())
        if found != (label, piece.part.frames, piece.video.size):
            raise DaliFailure("it gave other frames than were asked for")
        return outputs["video"]


class _Chunk:
    """Consecutive steps of one rank, and the readers that give their frames in that order."""

    def __init__(self, steps: dict[int, list[Sample]]) -> None:
        self.steps, self.lanes, self._taken = steps, list[_Lane](), 0
        self._folder = tempfile.TemporaryDirectory(prefix="dali-pipelines-")
        self._links: dict[str, str] = {}

    def write_list(self, rows: Sequence[tuple[str, Piece]]) -> str:
        """The file for the next lane, from each of its pieces and the path of its video."""
        with open(os.path.join(self._folder.name, f"{len(self.lanes)}.txt"), "w") as file:
            for label, (path, piece) in enumerate(rows):
                if path not in self._links:  # The list cannot hold a path with a space.
                    self._links[path] = os.path.join(self._folder.name, str(len(self._links)))
                    os.symlink(path, self._links[path])
                frames = piece.part.frames
                file.write(f"{self._links[path]} {label} {frames[0]} {frames[-1] + 1}\n")
            # A reader decodes one row too many, and closing waits for that with the GIL held.
            file.write(f"{self._links[rows[0][0]]} {len(rows)} 0 1\n")
        return file.name

    def take(self) -> torch.Tensor:
        """The frames of the next piece."""
        self._taken += 1
        return self.lanes[(self._taken - 1) % len(self.lanes)].take()

    def close(self) -> None:
        while self.lanes:
            self.lanes.pop().close()
        self._folder.cleanup()


class Reader:
    """For one thread, which asks for the steps in order."""

    def __init__(
        self, transform: FrameTransform, device: torch.device, batch_size: int, engines: int
    ) -> None:
        self._transform, self._device, self._engines = transform, device, engines
        self._steps_per_chunk = max(1, CHUNK_ROWS // batch_size)
        self._builder, self._starter = Background("reader", 1), Background("reader", engines)
        self._chunks: dict[tuple[Steps, int], Future[_Chunk]] = {}
        self._firsts: dict[str, Sample] = {}
        """All rows must have the codec, sizes, stride and header of the first that had one."""

    def has_listed(self, job: Job) -> bool:
        """Whether the job's samples are those that were planned for its step."""
        chunk = self._chunk(job)
        for sample in job.samples:
            if difference := self._difference(sample, job.collator.origin):
                raise reader_refusal(*job.collator.origin(sample.draw.row), difference)
        return _summary(chunk.steps.get(job.step, [])) == _summary(job.samples)

    def decode(self, job: Job, output: Output) -> None:
        """For a job that it `has_listed`."""
        chunk = self._chunk(job)
        for earlier in [step for step in chunk.steps if step < job.step]:
            for _ in pieces_of(chunk.steps.pop(earlier)):  # Its batch ended in an error.
                chunk.take()
        for piece in pieces_of(chunk.steps.pop(job.step)):
            output.put([piece], chunk.take())

    def forget(self) -> None:
        """Close all readers. After one has failed, later steps get new ones."""
        while self._chunks:
            self._builder.submit(partial(_close_chunk, self._chunks.popitem()[1]))

    def close(self) -> None:
        self.forget()
        self._starter.close(_CLOSING_SECONDS if self._builder.close(_CLOSING_SECONDS) else 0)

    def _chunk(self, job: Job) -> _Chunk:
        number = job.step // self._steps_per_chunk
        starts = range(0, len(job.steps), self._steps_per_chunk)[number : number + 2]
        wanted = [(job.steps, start) for start in starts]
        for key in self._chunks.keys() - wanted:
            self._builder.submit(partial(_close_chunk, self._chunks.pop(key)))
        for key in wanted:
            if key not in self._chunks:
                left = range(len(job.steps))[max(key[1], job.step) : key[1] + self._steps_per_chunk]
                origin = job.collator.origin
                build = partial(self._build, job.steps, left, job.pool, job.prepare, origin)
                self._chunks[key] = self._builder.submit(build)
        return self._chunks[wanted[0]].result()

    def _build(
        self, steps: Steps, numbers: range, pool: Pool, prepare: Prepare, origin: Origin
    ) -> _Chunk:
        loadings = [pool.submit(steps.draws(number), prepare) for number in numbers]
        listed, rows = {}, []
        for number, loading in zip(numbers, loadings, strict=True):
            # Each error is met again, and reported, when its batch is loaded.
            loaded = (outcome for outcome in loading.result() if isinstance(outcome, Sample))
            samples = [Sample(each.draw, {}, notes=each.notes) for each in loaded]
            if not all(sample.notes.parts for sample in samples):  # PyAV has taken over.
                continue
            if not any(self._difference(sample, origin) for sample in samples):
                listed[number] = samples
                rows += [(origin(samples[p.row].draw.row)[0], p) for p in pieces_of(samples)]
        chunk, spaced = _Chunk(listed), self._firsts.get("stride")
        stride = spaced.notes.stride if spaced else 1
        try:
            for lane in range(min(self._engines, len(rows))):
                own = rows[lane :: self._engines]
                longest = max(len(piece.part.frames) for _, piece in own)
                graph = ReaderGraph(self._transform, chunk.write_list(own), longest, stride)
                pieces = [piece for _, piece in own]
                chunk.lanes.append(_Lane(pieces, graph, self._device, self._starter))
        except BaseException:
            chunk.close()
            raise
        return chunk

    def _difference(self, sample: Sample, origin: Origin) -> str | None:
        for name in "codec", "size", "coded_size", "stride", "header":
            if (ours := getattr(sample.notes, name)) is not None:
                first = self._firsts.setdefault(name, Sample(sample.draw, {}, notes=sample.notes))
                if ours != (theirs := getattr(first.notes, name)):
                    other = origin(first.draw.row)[0]
                    return f"{name.replace('_', ' ')} {ours}, while {other} has {theirs}"
        return None


def _close_chunk(future: Future[_Chunk]) -> None:
    if not future.error:
        future.value.close()


def _summary(samples: Sequence[Sample]) -> list[tuple]:
    return [(sample.draw, sample.notes.parts) for sample in samples]
