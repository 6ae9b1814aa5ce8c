"""A sample, and the data set that loads it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from python_ops.errors import BadData
from python_ops.plan.catalog import Catalog
from python_ops.plan.steps import Draw

if TYPE_CHECKING:
    from python_ops.read_ahead.reads import Reads

Empty = Callable[[tuple[int, ...], DTypeLike], np.ndarray]
"""As `np.empty`. Such an array, if it is a field whole, reaches the collator without a copy."""

BFLOAT16 = np.dtype("V2")
"""NumPy has no bfloat16, so the values of such a tensor travel as pairs of raw bytes."""


@dataclass(eq=False, slots=True)
class Sample:
    draw: Draw
    fields: dict[str, Any]
    """Unpadded arrays and plain values, under the batch's key names."""
    part: str = ""
    """Empty, but for a sample with other fields than usual: a text among conversations."""
    counts: dict[str, Any] = field(default_factory=dict)
    """By the name of a statistic, a number to add to it, or keys to count in it."""
    notes: Any = None
    """Whatever else its kind's graph steps, or `check`, need to know."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The time that it took, by stage."""
    views: Sequence["Sample"] = ()
    """Further samples that the same draw has given. Each is a row of the batch."""


def with_views(samples: Iterable[Sample]) -> list[Sample]:
    """Each sample, followed by its further views."""
    return [each for sample in samples for each in (sample, *sample.views)]


class Array(NamedTuple):
    """What a field must still be after the user's `map`."""

    dtype: str
    ndim: int


class Dataset(ABC):
    """The rows of one kind of data. Each worker process has a forked copy."""

    catalog: Catalog
    lock: AbstractContextManager | None = None
    """If `load` holds one while the user's code runs, `map` and `collate_fn` hold it too."""
    arrays: Mapping[str, Array] = MappingProxyType({})
    """The fields that a batch cannot be made without."""
    reserved: Collection[str] = ()
    """The keys that a batch has, which a user's field must not take."""
    runs_user_code = False
    """Whether `load` does, which may draw from the global random generators."""
    makes_own_copies = False
    """Whether the arrays that `load` gives are all from `empty`, or small and its own."""
    thorough = False
    """For `check`: trust no earlier check of a file, and put more facts into a sample's notes."""

    @abstractmethod
    def origin(self, row: int) -> tuple[str, str]:
        """A row's path and location, for a message. It opens no media."""

    @abstractmethod
    def load(self, draw: Draw, given: Any, empty: Empty) -> Sample:
        """One whole sample. `given` is what the kind's `prepare` returned, or None."""

    def reads(self) -> "Reads | None":
        """What tells the read-ahead of each sample's files, if they are known."""
        return None

    def as_given(self, sample: Sample, fields: dict[str, Any]) -> Any:
        """A sample with these fields, in the shape that the user's code gets."""
        return fields

    def take_back(self, sample: Sample, mapped: Any) -> Any:
        """What `map` has returned, as a mapping of fields."""
        return mapped

    def complete(self, sample: Sample) -> None:  # noqa: B027
        """Do what has to follow the user's `map`."""


def pick_fields(names: Sequence[str], available: Mapping[str, Any]) -> dict[str, Any]:
    """The values that the option `fields` asks for."""
    for name in names:
        if name not in available:
            raise BadData(f"has no field {name!r}, which fields= asks for")
    return {name: available[name] for name in names}
