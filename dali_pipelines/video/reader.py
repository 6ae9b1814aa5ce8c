"""DALI's video reader, whose list of rows is fixed when its pipeline is built.

So a pipeline is built for each chunk of the plan, and the next one in the background.
"""

import os
import tempfile
from collections.abc import Sequence
from functools import partial

import numpy as np

from dali_pipelines.engine.background import Background, Future
from dali_pipelines.engine.collator import Collator
from dali_pipelines.engine.graph_steps import Bundle, GraphStep, Tensors
from dali_pipelines.engine.job import Job
from dali_pipelines.engine.pipeline import Feeds, Pipeline
from dali_pipelines.video.graphs import ReaderGraph
from dali_pipelines.video.steps import framing_feeds, mask_feeds
from python_ops.plan.steps import Steps
from python_ops.samples.sample import Sample
from python_ops.video.dataset import reader_refusal
from python_ops.video.decoders import Video
from python_ops.video.transform import FrameTransform
from python_ops.workers.pool import Pool, Prepare

CHUNK_ROWS = 256
_BUILD_SECONDS = 30.0  # how long closing waits for a pipeline that is being built


class ReaderStep(GraphStep):
    """The next batch in a chunk's list. The batch size is fixed, so a short one repeats a row."""

    def __init__(
        self, transform: FrameTransform, samples: list[Sample], size: int, first_label: int
    ) -> None:
        self._transform, self.samples, self.size = transform, samples, size
        self.rows = samples + samples[:1] * (size - len(samples))
        self.labels = range(first_label, first_label + size)

    def feeds(self) -> Feeds:
        videos = [sample.notes for sample in self.rows]
        lengths = np.array([[video.frames] for video in videos], np.int32)
        return {"length": lengths, **framing_feeds(self._transform, videos), **mask_feeds(videos)}

    def finish(self, outputs: Tensors) -> Tensors:
        # The reader passes over a file that it cannot open, with only a warning.
        labels, numbers = outputs["label"].flatten().tolist(), outputs["numbers"].tolist()
        wanted = [list(_frame_numbers(sample.notes)) for sample in self.rows]
        found = [row[: len(frames)] for row, frames in zip(numbers, wanted, strict=True)]
        if labels != list(self.labels) or found != wanted:
            raise RuntimeError("it gave other frames than were asked for")
        return {"video": outputs["video"][: len(self.samples)]}


class _Chunk:
    """Consecutive steps of one rank, and the pipeline that gives their frames in that order."""

    def __init__(self, steps: dict[int, ReaderStep], transform: FrameTransform, collator: Collator):
        self.steps, self.pipeline = steps, None
        self._folder = tempfile.TemporaryDirectory(prefix="dali-pipelines-")
        if not steps:
            return
        links: dict[str, str] = {}
        rows = [row for step in steps.values() for row in step.rows]
        with open(file_list := os.path.join(self._folder.name, "rows.txt"), "w") as file:
            for label, row in enumerate(rows):
                path, frames = collator.origin(row.draw.row)[0], _frame_numbers(row.notes)
                if path not in links:  # The list cannot hold a path with a space.
                    links[path] = os.path.join(self._folder.name, str(len(links)))
                    os.symlink(path, links[path])
                file.write(f"{links[path]} {label} {frames.start} {frames.stop}\n")
        graph = ReaderGraph(transform, file_list, max(row.notes.frames for row in rows))
        size, threads = len(rows) // len(steps), collator.pipeline_threads
        self.pipeline = Pipeline([graph, Bundle.graph], collator.device, size, threads)
        for step in steps.values():
            step.graph, step.pipeline = graph, self.pipeline

    def close(self) -> None:
        if self.pipeline:
            self.pipeline.close()
        self._folder.cleanup()


class Reader:
    """For one thread, which asks for the steps in order."""

    def __init__(self, transform: FrameTransform, batch_size: int) -> None:
        self._transform, self._batch_size = transform, batch_size
        self._steps_per_chunk = max(1, CHUNK_ROWS // batch_size)
        self._builder = Background("reader", 1)
        self._chunks: dict[tuple[Steps, int], Future[_Chunk]] = {}
        self._first: Sample | None = None
        """All files must have the codec and size of the first that was met."""

    def step(self, job: Job) -> ReaderStep | None:
        """None if the job's samples are not those that were planned for its step."""
        number = job.step // self._steps_per_chunk
        starts = range(0, len(job.steps), self._steps_per_chunk)[number : number + 2]
        wanted = [(job.steps, start) for start in starts]
        for key in self._chunks.keys() - wanted:
            self._builder.submit(partial(_close_chunk, self._chunks.pop(key)))
        for key in wanted:
            if key not in self._chunks:
                build = partial(self._build, *key, job.pool, job.prepare, job.collator)
                self._chunks[key] = self._builder.submit(build)
        chunk = self._chunks[wanted[0]].result()
        for sample in job.samples:
            if difference := self._difference(sample, job.collator):
                raise reader_refusal(*job.collator.origin(sample.draw.row), difference)
        for earlier in [step for step in chunk.steps if step < job.step]:
            job.collator.run(chunk.steps.pop(earlier), {})  # Its batch ended in an error.
        step = chunk.steps.get(job.step)
        if step and _summary(step.samples) == _summary(job.samples):
            return chunk.steps.pop(job.step)
        return None

    def close(self) -> None:
        for future in self._chunks.values():
            self._builder.submit(partial(_close_chunk, future))
        self._builder.close(_BUILD_SECONDS)

    def _build(
        self, steps: Steps, start: int, pool: Pool, prepare: Prepare, collator: Collator
    ) -> _Chunk:
        numbers = range(start, min(len(steps), start + self._steps_per_chunk))
        loadings = [pool.submit(steps.draws(number), prepare) for number in numbers]
        listed: dict[int, ReaderStep] = {}
        for number, loading in zip(numbers, loadings, strict=True):
            # Each error is met again, and reported, when its batch is loaded.
            samples = [outcome for outcome in loading.result() if isinstance(outcome, Sample)]
            if samples and not any(self._difference(sample, collator) for sample in samples):
                first_label = len(listed) * self._batch_size
                listed[number] = ReaderStep(self._transform, samples, self._batch_size, first_label)
        return _Chunk(listed, self._transform, collator)

    def _difference(self, sample: Sample, collator: Collator) -> str | None:
        first = self._first = self._first or sample
        for name in "codec", "size":
            ours, theirs = getattr(sample.notes, name), getattr(first.notes, name)
            if ours != theirs:
                return f"{name} {ours}, while {collator.origin(first.draw.row)[0]} has {theirs}"
        return None


def _close_chunk(future: Future[_Chunk]) -> None:
    if not future.error:
        future.value.close()


def _frame_numbers(video: Video) -> range:
    return range(video.first_frame, video.first_frame + video.frames)


def _summary(samples: Sequence[Sample]) -> list[tuple]:
    return [(sample.draw, _frame_numbers(sample.notes)) for sample in samples]
