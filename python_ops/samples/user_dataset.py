"""A PyTorch-style data set as rows of the plan."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from python_ops.errors import BadData
from python_ops.plan.catalog import Catalog, SourceRows
from python_ops.plan.steps import Draw
from python_ops.samples import worker_state
from python_ops.samples.nesting import flatten, rebuilt
from python_ops.samples.sample import Dataset, Empty, Sample, pick_fields
from python_ops.samples.values import IMMUTABLE, as_array, copied, is_array, private_copy
from python_ops.workers.lock import Lock


@dataclass(kw_only=True)
class UserRows(SourceRows):
    dataset: Any
    name: str
    tags: Mapping[str, Any]

    @classmethod
    def of(cls, dataset: Any, name: str, tags: Mapping, durations: np.ndarray | None) -> "UserRows":
        """Its samples cannot be seen without loading them, so the digest has only what is known."""
        known = b"" if durations is None else durations.astype("<f8").tobytes()
        digest = f"{len(dataset)} {hashlib.sha256(known).hexdigest()}"
        return cls(
            count=len(dataset),
            digest=digest,
            durations=durations,
            dataset=dataset,
            name=name,
            tags=tags,
        )


class UserDataset(Dataset):
    """A sample's `notes` are its `Nesting`."""

    runs_user_code = makes_own_copies = True

    def __init__(
        self,
        catalog: Catalog[UserRows],
        fields: Sequence[str],
        padded: Collection[str],
        max_bytes: int,
        thread_safe: bool,
        untouched: bool,
    ) -> None:
        """`untouched` samples go straight to a `collate_fn`, as the one field "sample"."""
        self.catalog, self._fields, self._padded = catalog, fields, padded
        self._max_bytes, self._untouched = max_bytes, untouched
        # A `DataLoader` never calls one data set from two threads, so few are written for it.
        self.lock: AbstractContextManager = nullcontext() if thread_safe else Lock()

    def origin(self, row: int) -> tuple[str, str]:
        part, index = self.catalog.locate(row)
        return part.name, f"sample {index}"

    def load(self, draw: Draw, given: None, empty: Empty) -> Sample:
        part, index = self.catalog.locate(draw.row)
        worker_state.describe_worker(part.dataset)
        with self.lock:
            item = part.dataset[index]
            if part.tags or self._fields or self._padded:
                item = self._with_tags(item, part.tags)
            fields, nesting = flatten(item, self._padded)
            size = 0
            for name, value in fields.items():
                if type(value) in IMMUTABLE:
                    continue
                if holds_numbers := is_array(value):
                    size += _nbytes(value)
                if size <= self._max_bytes and not self._untouched:
                    # The data set may fill the same buffer or list again for its next sample.
                    fields[name] = (
                        copied(as_array(value), empty) if holds_numbers else private_copy(value)
                    )
        if size > self._max_bytes:
            raise BadData(f"takes {size} bytes, but max_sample_bytes is {self._max_bytes}")
        if self._untouched:
            return Sample(draw, {"sample": item}, notes="sample")
        return Sample(draw, fields, notes=nesting)

    def as_given(self, sample: Sample, fields: dict[str, Any]) -> Any:
        return rebuilt(sample.notes, fields)

    def take_back(self, sample: Sample, mapped: Any) -> dict[str, Any]:
        if mapped is None:
            raise TypeError("map must return the sample, but gave None")
        fields, sample.notes = flatten(mapped, self._padded)
        return fields

    def _with_tags(self, item: Any, tags: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(item, Mapping):
            found = type(item).__name__
            raise TypeError(
                f"tags, fields and pad need samples that are dicts, but this is a {found}"
            )
        item = {**item, **tags} if tags else item
        pick_fields(self._fields, item)
        return item


def _nbytes(array: Any) -> int:
    """A sparse or nested tensor, which only a `collate_fn` can take, is not counted."""
    try:
        return array.nbytes
    except RuntimeError:
        return 0
