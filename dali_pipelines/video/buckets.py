"""Buckets: rows that share a shape and a batch size, as the user's function assigns them."""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dali_pipelines.video.sampling import sampling_of
from dali_pipelines.video.transform import checked_size
from python_ops import arguments
from python_ops.errors import DataError, summary
from python_ops.plan.catalog import Catalog
from python_ops.rows.catalog import MediaRows
from python_ops.video.dataset import Shape
from python_ops.video.transform import FrameTransform

_MOST_BUCKETS = 10_000
_LEFT_OUT = -1
_HASHABLE = tuple, int


class Bucket(NamedTuple):
    """The shape of some rows' samples, and how many of them make a batch.

    Attributes:
        num_frames: As the loader's option. 1 for images.
        size: (height, width). Frames are scaled to cover it, and cropped at the centre.
        batch_size: The most rows in one rank's batch.
        fps: As the loader's option.
    """

    num_frames: int
    size: Sequence[int] | int
    batch_size: int
    fps: float | None = None


class Buckets:
    """The buckets that the function has returned so far, numbered as they came."""

    def __init__(self, function: Callable[[dict[str, Any]], Bucket | None]) -> None:
        if not callable(function):
            arguments.refuse("bucket", function, "a function from a row to a Bucket or None")
        self._function = function
        self._numbers: dict[Bucket, int] = {}
        self._as_returned: dict[Bucket | None, int] = {None: _LEFT_OUT}
        """So that a bucket is checked once, and not for each of millions of rows."""

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        return tuple(bucket.batch_size for bucket in self._numbers)

    def assign(self, rows: MediaRows) -> None:
        """Give the rows their `groups`, and leave out those that get no bucket."""
        groups = array("i")
        for index, fields in enumerate(rows.all_described()):
            try:
                # A broken row goes into the first bucket, and is reported with its batch.
                groups.append(0 if fields is None else self._number(self._function(fields)))
            except Exception as error:
                cause = f"bucket failed on it with {summary(error)}"
                raise ValueError(str(DataError(*rows.origin(index), cause))) from error
        rows.groups = np.asarray(groups)
        rows.keep(np.flatnonzero(rows.groups != _LEFT_OUT))

    def shapes(self, transform: FrameTransform, frame_stride: int | None) -> list[Shape]:
        """A bucket's own `fps` takes the place of `frame_stride`."""
        return [
            Shape(
                sampling_of(bucket.fps, bucket.num_frames, None if bucket.fps else frame_stride),
                replace(transform, cover=checked_size("size", bucket.size)),
            )
            for bucket in self._numbers
        ]

    def digest(self, catalog: Catalog[MediaRows]) -> str:
        """For a saved state. It changes with which rows share a batch, and with the batch sizes."""
        digest = hashlib.sha256(repr(self.batch_sizes).encode())
        for rows in catalog.sources:
            for column in rows.groups, rows.kept:
                digest.update(b"" if column is None else column.astype("<i4").tobytes())
        return f"{len(self._numbers)} buckets, digest {digest.hexdigest()[:24]}"

    def _number(self, bucket: Any) -> int:
        if isinstance(bucket, Bucket):
            if not isinstance(bucket.size, _HASHABLE):  # A list cannot be looked up.
                bucket = _checked(bucket)
        elif bucket is not None:
            raise TypeError(f"it returned {bucket!r:.80}, but a Bucket or None is needed")
        if (number := self._as_returned.get(bucket)) is None:
            number = self._numbers.setdefault(_checked(bucket), len(self._numbers))
            if number >= _MOST_BUCKETS:
                raise ValueError(f"there may be at most {_MOST_BUCKETS:,} different buckets")
            self._as_returned[bucket] = number
        return number


def _checked(bucket: Bucket) -> Bucket:
    count = arguments.integer("num_frames", bucket.num_frames, 1)
    size = checked_size("size", () if bucket.size is None else bucket.size)
    sampling = sampling_of(bucket.fps, count)
    assert sampling and size
    return Bucket(count, size, arguments.integer("batch_size", bucket.batch_size, 1), sampling.fps)
