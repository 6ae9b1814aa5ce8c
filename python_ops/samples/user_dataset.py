"""A PyTorch-style data set as rows of the plan."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from python_ops.errors import BadData
from python_ops.plan.catalog import Catalog, SourceRows
from python_ops.plan.steps import Draw
from python_ops.samples.sample import Dataset, Empty, Sample, pick_fields
from python_ops.samples.values import as_fields, copied, private_copy
from python_ops.workers import inherit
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
    runs_user_code = True

    def __init__(
        self, catalog: Catalog[UserRows], fields: Sequence[str], max_bytes: int, thread_safe: bool
    ) -> None:
        self.catalog, self._fields, self._max_bytes = catalog, fields, max_bytes
        # A `DataLoader` never calls one data set from two threads, so few are written for it.
        self._lock = nullcontext() if thread_safe else Lock()

    def origin(self, row: int) -> tuple[str, str]:
        part, index = self.catalog.locate(row)
        return part.name, f"sample {index}"

    def load(self, draw: Draw, given: None, empty: Empty) -> Sample:
        part, index = self.catalog.locate(draw.row)
        with self._lock:
            fields = as_fields("__getitem__", part.dataset[index]) | part.tags
            arrays = {k: v for k, v in fields.items() if isinstance(v, np.ndarray)}
            if (size := sum(array.nbytes for array in arrays.values())) > self._max_bytes:
                raise BadData(f"takes {size} bytes, but max_sample_bytes is {self._max_bytes}")
            # The data set may fill the same buffer or list again for its next sample.
            if not inherit.is_worker_process():  # There, pickling copies them.
                fields |= {k: private_copy(v) for k, v in fields.items() if k not in arrays}
            fields |= {name: copied(array, empty) for name, array in arrays.items()}
        pick_fields(self._fields, fields)
        return Sample(draw, fields)
