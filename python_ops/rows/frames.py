"""The rows of Parquet files, pandas frames and Hugging Face data sets, as dicts.

None of their libraries is a dependency, so the last two are told by their methods.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from python_ops.errors import BadData, raise_machine_fault
from python_ops.storage.files import Storage

_BATCH = 4096
_EMBEDDED = {"embedded": "the file's bytes"}


def is_frame(data: Any) -> bool:
    return _is_pandas(data) or _is_hugging_face(data)


def frame_rows(data: Any) -> Iterator[dict[str, Any]]:
    if _is_hugging_face(data):  # Iterating over it would open each video.
        yield from _arrow_rows(data.with_format("arrow").iter(_BATCH))
        return
    for start in range(0, len(data), _BATCH):
        part = data.iloc[start : start + _BATCH]
        yield from part.astype(object).where(part.notna(), None).to_dict("records")


def parquet_rows(storage: Storage, path: str) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        advice = "pip install 'dali-pipelines[parquet]'"
        raise BadData(f"is a Parquet file, which needs pyarrow: {advice}") from None
    with storage.open(path) as extent, extent.file() as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
            yield from _arrow_rows(table.iter_batches(_BATCH, use_threads=False))
        except (pyarrow.ArrowException, OSError) as error:
            raise_machine_fault(error)
            raise BadData(f"cannot be read as Parquet (is it cut off?): {error}") from None


def _is_pandas(data: Any) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "columns")


def _is_hugging_face(data: Any) -> bool:
    return all(hasattr(data, name) for name in ("with_format", "features", "__len__"))


def _arrow_rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for row in batch.to_pylist():
            yield {name: _plain(value) for name, value in row.items()}


def _plain(value: Any) -> Any:
    """Hugging Face stores a media file as its path, and perhaps its bytes. Those would fill the
    index, so they are left out."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        return value["path"] if value["bytes"] is None else _EMBEDDED
    return _EMBEDDED if isinstance(value, bytes) else value
