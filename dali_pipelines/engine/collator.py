"""From samples to tensors on the device, for every kind of data."""

import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from dali_pipelines.engine.columns import Column, Origin, Padding, column_of, numbers
from dali_pipelines.engine.cuda import Uploader, release_pool
from dali_pipelines.engine.graph_steps import Bundle, GraphStep, Tensors, Upload
from dali_pipelines.engine.kind import Target
from dali_pipelines.engine.pipeline import Graph, Pipeline
from python_ops.errors import Mismatch
from python_ops.samples.sample import Sample
from python_ops.workers.arena import Arena
from python_ops.workers.process import Warn

_MOST_PIPELINES = 12


class Collator:
    """With `rehearse`, it goes the way of a GPU on DALI's CPU backend."""

    def __init__(
        self,
        device: torch.device,
        rehearse: bool,
        workers: int,
        padded: Mapping[str, Padding],
        origin: Origin,
        warn: Warn,
    ) -> None:
        self.device, self.origin, self._padded = device, origin, padded
        self.uploader = Uploader(device, warn) if device.type == "cuda" else None
        self.shortcut = not (rehearse or self.uploader)
        self.target = Target(device, "if needed" if self.shortcut else "always")
        self.pipeline_threads = min(workers, 4) if self.uploader else workers
        self._arena, self._lock = Arena(), threading.Lock()
        self._pipelines: dict[tuple[Graph, ...], Pipeline] = {}

    def collate(
        self,
        samples: Sequence[Sample],
        step: GraphStep | None = None,
        taken: Collection[str] = (),
        further: Mapping[str, Column] | None = None,
    ) -> dict[str, Any]:
        """Every field of the samples and any `further` columns, in one pipeline run.

        Fields that are `taken` are left to `step`, or left out.
        """
        fields: dict[str, Any] = dict(further or {})
        for part in dict.fromkeys(sample.part for sample in samples):
            fields |= self._columns([sample for sample in samples if sample.part == part], taken)
        columns = {key: value for key, value in fields.items() if isinstance(value, Column)}
        return fields | self.run(step, columns)

    def run(self, step: GraphStep | None, columns: Mapping[str, Column]) -> Tensors:
        """The tensors of a step and of some columns."""
        tensors: Tensors = {}
        if self.shortcut:  # The one place where a CPU goes another way than a GPU.
            empty = self._arena.empty
            tensors, columns = {key: column.on_cpu(empty) for key, column in columns.items()}, {}
            finished = step.on_cpu(empty) if step else {}
            if finished is not None:
                return finished | tensors
        steps = self._steps(step, columns)
        outputs = self._run_pipeline(steps)
        for each in reversed(steps):  # The kind's step takes what the others leave.
            tensors = each.finish(outputs) | tensors
        return tensors

    def close(self) -> None:
        """When no batch is being collated."""
        if self.uploader:
            self.uploader.settle()
        while self._pipelines:
            self._pipelines.popitem()[1].close()
        release_pool(self.device)
        self._arena.close()

    def _columns(self, samples: list[Sample], taken: Collection[str]) -> dict[str, Any]:
        first, fields = samples[0], {}
        for sample in samples:
            if sample.fields.keys() != first.fields.keys():
                odd = sorted(sample.fields.keys() ^ first.fields.keys())
                other = "{} ({})".format(*self.origin(first.draw.row))
                cause = f"it and {other} are in one batch, but only one of them has {odd}"
                raise Mismatch(*self.origin(sample.draw.row), cause)
        for name in first.fields:
            if name not in taken:
                padding = self._padded.get(name)
                fields[name] = column_of(name, samples, padding, self.origin)
                if padding:
                    lengths = [len(sample.fields[name]) for sample in samples]
                    fields[padding.lengths] = numbers(lengths, padding.lengths_dtype)
        return fields

    def _steps(self, step: GraphStep | None, columns: Mapping[str, Column]) -> list[GraphStep]:
        steps, rest = [step] if step else [], {}
        for key, column in columns.items():
            fits = not steps or steps[0].size == len(column.rows)
            if fits and Upload.takes(column):
                steps.append(Upload(key, column))
            else:
                rest[key] = column
        return [*steps, Bundle(rest, steps[0].size if steps else 1, self._arena.empty)]

    def _run_pipeline(self, steps: list[GraphStep]) -> Tensors:
        feeds = {name: feed for step in steps for name, feed in step.feeds().items()}
        graphs = tuple(step.graph for step in steps)
        with self._lock:
            pipeline = self._take_pipeline(graphs, steps[0].size)
            try:
                outputs = (
                    self.uploader.run(pipeline, feeds) if self.uploader else pipeline.run(feeds)
                )
            except BaseException:
                pipeline.close()
                raise
            self._pipelines[graphs] = pipeline
        return outputs

    def _take_pipeline(self, graphs: tuple[Graph, ...], size: int) -> Pipeline:
        """Built on first use. The one that was used longest ago makes room."""
        if pipeline := self._pipelines.pop(graphs, None):
            if pipeline.batch_size >= size:
                return pipeline
            pipeline.close()
        if len(self._pipelines) >= _MOST_PIPELINES:
            self._pipelines.pop(next(iter(self._pipelines))).close()
        return Pipeline(graphs, self.device, 2 * size, self.pipeline_threads)
