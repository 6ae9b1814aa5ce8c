"""All that a worker does for one sample: load it, apply `map`, and make it ready to collate."""

import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from python_ops.errors import (
    BadData,
    DataError,
    StorageError,
    causes,
    raise_machine_fault,
    summary,
)
from python_ops.plan.randomness import key_of
from python_ops.plan.steps import Draw
from python_ops.samples import worker_state
from python_ops.samples.sample import Dataset, Empty, Sample
from python_ops.samples.values import as_fields, as_padded, checked_array, copied, private_copy
from python_ops.storage.remote import Changed, RangesIgnored
from python_ops.workers.arena import Arena, block_of

Map = Callable[[Any, np.random.Generator], Any]
CollateFn = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class SampleLoader:
    dataset: Dataset
    map: Map | None
    pad: Mapping[str, float]
    collate: Callable[[list[Sample]], Any] | None = None
    """Calls the user's `collate_fn`."""
    one_at_a_time: AbstractContextManager = field(default_factory=nullcontext)
    """Held while either of the two runs."""

    @property
    def runs_user_code(self) -> bool:
        return bool(self.map or self.collate or self.dataset.runs_user_code)

    def load(self, draw: Draw, given: Any, arena: Arena, scratch: Arena) -> Sample:
        """The sample, with each large array in a block of `arena` that nothing else refers to.

        `map` may keep what it is given, so that comes from `scratch` and is copied.
        """
        exposed = self.map is not None
        sample = self.look(draw, given, scratch.empty if exposed else arena.empty)
        if self.dataset.makes_own_copies and not exposed:
            return sample
        for view in sample, *sample.views:
            for name, value in view.fields.items():
                if isinstance(value, np.ndarray) and (exposed or not block_of(value)):
                    view.fields[name] = copied(value, arena.empty)
        return sample

    def look(self, draw: Draw, given: Any = None, empty: Empty = np.empty) -> Sample:
        """The sample after `map`. Any error names it."""
        outer = sys.exc_info()[1]
        try:
            try:
                return self._mapped(draw, given, empty)
            except BadData as error:
                raise_machine_fault(error, outer)
                raise DataError(*self.dataset.origin(draw.row), str(error)) from None
        except (DataError, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise _named(error, *self.dataset.origin(draw.row)) from error

    def collated(self, samples: list[Sample]) -> Any:
        assert self.collate
        if worker_state.is_worker_process():
            worker_state.seed_generators(key_of(samples[0].draw.rng.key, "collate"))
        try:
            with self.one_at_a_time:
                return self.collate(samples)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            path, location = self.dataset.origin(samples[0].draw.row)
            raise _named(error, path, f"collate_fn of the batch from {location} on") from error

    def _mapped(self, draw: Draw, given: Any, empty: Empty) -> Sample:
        start = time.perf_counter()
        sample = self._loaded(draw, given, empty)
        loaded = time.perf_counter()
        sample.seconds["decode"] = loaded - start - sample.seconds.get("read", 0)
        if sample.counts:
            sample.counts = {name: count for name, count in sample.counts.items() if count}
        if sample.part:
            return sample
        for view in sample, *sample.views:
            self._finish(view)
        if self.map:
            sample.seconds["map"] = time.perf_counter() - loaded
        return sample

    def _finish(self, sample: Sample) -> None:
        if self.map:
            with self.one_at_a_time:
                self._apply_map(sample, self.map)
        for name in self.pad:
            if name not in sample.fields:
                raise ValueError(f"pad names {name!r}, but the sample has {list(sample.fields)}")
            if f"{name}_lens" in sample.fields:
                raise ValueError(f"the sample has '{name}_lens', but pad makes that key")
            sample.fields[name] = as_padded(name, sample.fields[name])
        self.dataset.complete(sample)

    def _loaded(self, draw: Draw, given: Any, empty: Empty) -> Sample:
        """A shard that is replaced halfway through a sample's reads is no fault of the sample."""
        outer = sys.exc_info()[1]
        for _ in range(2):
            if worker_state.is_worker_process() and (self.map or self.dataset.runs_user_code):
                worker_state.seed_generators(draw.rng.key)
            try:
                return self.dataset.load(draw, given, empty)
            except (BadData, DataError) as error:
                if not any(isinstance(e, Changed | RangesIgnored) for e in causes(error, outer)):
                    raise
        raise StorageError("the file on the server changed twice while it was being read")

    def _apply_map(self, sample: Sample, function: Map) -> None:
        dataset = self.dataset
        # `function` may write to anything, and must not reach what later samples are made from.
        own = {
            name: value
            if isinstance(value, np.ndarray) and block_of(value)
            else private_copy(value)
            for name, value in sample.fields.items()
        }
        rng = np.random.default_rng(key_of(sample.draw.rng.key, "map"))
        fields = as_fields(dataset.take_back(sample, function(dataset.as_given(sample, own), rng)))
        for name in fields.keys() - sample.fields.keys():
            if name in dataset.reserved:
                raise ValueError(f"map added {name!r}, but the loader makes that key itself")
        for name, wanted in dataset.arrays.items():
            fields[name] = checked_array(name, fields.get(name), wanted)
        sample.fields = fields


def _named(error: BaseException, path: str, location: str) -> Exception:
    """A bug or a fault of the machine, with the sample in its message, and if possible its type."""
    message = "while loading " + str(DataError(path, location, summary(error)))
    if isinstance(error, MemoryError):  # NumPy's and PyAV's take other arguments.
        return MemoryError(message)
    # A StopIteration would end the caller's loop as if the epoch were over.
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        try:
            has_number = isinstance(error, OSError) and error.errno
            same = type(error)(*error.args[:1] * bool(has_number), message)
            if "while loading" in str(same):
                return same
        except Exception:  # Its constructor takes other arguments.
            pass
    return RuntimeError(message)
