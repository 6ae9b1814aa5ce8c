"""From samples to tensors on the device, for every kind of data.

A CPU finishes each batch with NumPy. A GPU runs a DALI graph, and the CPU's way stands under it: as
the check of each graph's first batch, and as the fallback.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from dali_pipelines.engine.columns import Column, Origin, Padding, column_of, numbers
from dali_pipelines.engine.cuda import release_pool, retried_if_full
from dali_pipelines.engine.fallback import cause_of, check_against_host
from dali_pipelines.engine.graph_steps import Bundle, GraphStep, Tensors, Upload
from dali_pipelines.engine.kind import Target
from dali_pipelines.engine.pipeline import Graph, Pipeline
from python_ops.errors import Mismatch
from python_ops.samples.sample import Sample
from python_ops.workers.arena import Arena

_MOST_PIPELINES = 12
_MOST_THREADS = 4


class Collator:
    """With `rehearse`, it goes the way of a GPU on DALI's CPU backend.

    Only on the CPU's `shortcut` may several threads use it.
    """

    def __init__(
        self,
        device: torch.device,
        rehearse: bool,
        workers: int,
        padded: Mapping[str, Padding],
        origin: Origin,
    ) -> None:
        self.device, self.origin, self._padded = device, origin, padded
        self.shortcut = device.type == "cpu" and not rehearse
        self.target = Target(device, "if needed" if self.shortcut else "always")
        self.has_fallen_back = False
        self.failures: list[str] = []
        """What has gone wrong in DALI for this batch. Its job makes one warning of it."""
        self._threads, self._arena = min(workers, _MOST_THREADS), Arena()
        self._pipelines: dict[tuple[Graph, ...], Pipeline] = {}
        self._checked: set[tuple[Graph, ...]] = set()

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
        batch = fields | self.run(step, columns)
        for name in columns.keys() & self._padded.keys():
            if axis := self._padded[name].axis:
                batch[name] = batch[name].movedim(1, 1 + axis).contiguous()
        return batch

    def run(self, step: GraphStep | None, columns: Mapping[str, Column]) -> Tensors:
        """The tensors of a step and of some columns."""
        if self.shortcut:
            return self._on_host(step, columns)
        if not self.has_fallen_back:
            try:
                return retried_if_full(partial(self._in_dali, step, columns), self.device)
            except Exception as error:
                self._fall_back(error)
        return {key: each.to(self.device) for key, each in self._on_host(step, columns).items()}

    def close(self) -> None:
        self._close_pipelines()
        self._arena.close()

    def _on_host(self, step: GraphStep | None, columns: Mapping[str, Column]) -> Tensors:
        tensors = step.on_cpu(self._arena.empty) if step else {}
        return tensors | {key: column.on_cpu(self._arena.empty) for key, column in columns.items()}

    def _in_dali(self, step: GraphStep | None, columns: Mapping[str, Column]) -> Tensors:
        steps, tensors = self._steps(step, columns), Tensors()
        graphs = tuple(each.graph for each in steps)
        outputs = self._run_pipeline(graphs, steps)
        for each in reversed(steps):  # The kind's step takes what the others leave.
            tensors = each.finish(outputs) | tensors
        if graphs not in self._checked:
            check_against_host(tensors, self._on_host(None, columns), 0)
            check_against_host(tensors, self._on_host(step, {}), step.tolerance if step else 0)
            self._checked.add(graphs)
        return tensors

    def _fall_back(self, error: Exception) -> None:
        self.has_fallen_back = True
        self.failures.append(
            f"a DALI graph failed: {cause_of(error)}. From now on batches are finished on the host "
            "and then moved, which is slower; stats.fallback_batches counts them"
        )
        self._close_pipelines()

    def _close_pipelines(self) -> None:
        while self._pipelines:
            self._pipelines.popitem()[1].close()
        release_pool(self.device)

    def _columns(self, samples: list[Sample], taken: Collection[str]) -> dict[str, Any]:
        first, fields = samples[0], {}
        for sample in samples:
            if sample.fields.keys() != first.fields.keys():
                odd = sorted(sample.fields.keys() ^ first.fields.keys())
                other = "{} ({})".format(*self.origin(first.draw.row))
                cause = f"it and {other} are in one batch, but only one of them has {odd}"
                cause += ": collate_fn= can take samples that differ"
                raise Mismatch(*self.origin(sample.draw.row), cause)
        for name in first.fields:
            if name not in taken:
                padding = self._padded.get(name)
                fields[name] = column_of(name, samples, padding, self.origin)
                if padding:
                    lengths = [np.shape(sample.fields[name])[padding.axis] for sample in samples]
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

    def _run_pipeline(self, graphs: tuple[Graph, ...], steps: list[GraphStep]) -> Tensors:
        feeds = {name: feed for step in steps for name, feed in step.feeds().items()}
        pipeline = self._take_pipeline(graphs, steps[0].size)
        try:
            outputs = pipeline.run(feeds)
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
        return Pipeline(graphs, self.device, 2 * size, self._threads)
