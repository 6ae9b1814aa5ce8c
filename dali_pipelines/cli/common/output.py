"""What commands print and write. Users' text is never read as markup or terminal codes."""

import gzip
import json
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from python_ops.errors import BadData, DataError, printable, redact
from python_ops.storage.atomic import write_atomically

T = TypeVar("T")

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_EXPECTED = (
    DataError,
    BadData,
    ValueError,
    TypeError,
    OSError,
    ImportError,
    RuntimeError,
    MemoryError,
)
"""Errors that get a message in place of a traceback."""


def say(text: str, style: str = "", *, aside: bool = False) -> None:
    """Print a line. An `aside` goes to standard error, leaving standard output to the result."""
    Console(stderr=aside).print(Text(printable(text), style), soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, show_header=any(header), pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(_cell(value))) for value in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def show_facts(facts: Iterable[tuple[str, object]]) -> None:
    """Print a two-column table, with the underscores in its keys as spaces."""
    show_table(("", ""), ((key.replace("_", " "), value) for key, value in facts))


def show_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


def progress(items: Iterable[T], doing: str, total: int, logged: bool = False) -> Iterable[T]:
    """A bar on a terminal. Elsewhere, work that is `logged` prints a line at each hundredth."""
    console = Console(stderr=True)
    if not console.is_terminal:  # Rich 13 prints an empty line even for a disabled bar.
        return _logging(items, doing, total) if logged else items
    return track(items, doing, total, console=console, transient=True)


def _logging(items: Iterable[T], doing: str, total: int) -> Iterator[T]:
    for done, item in enumerate(items, 1):
        yield item
        if 100 * done // total > 100 * (done - 1) // total:
            say(f"{doing}: {done} of {total}", aside=True)


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """A user's mistake ends the command with one message and status 1."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: say(
                f"warning: {text}", "yellow", aside=True
            )
            yield
    except typer.Exit:
        raise
    except _EXPECTED as error:
        message = redact(" ".join(str(error).split("\n")))
        if as_json:
            show_json({"error": message})
        say(f"error: {message}", "red", aside=True)
        raise typer.Exit(1) from None


def _cell(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_cell(item)}" for key, item in value.items()) or "none"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)


def write_manifest(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_lines(path, (json.dumps(row).encode() + b"\n" for row in rows))


def write_lines(path: Path, lines: Iterable[bytes]) -> None:
    with write_atomically(path) as file:
        if path.suffix == ".gz":
            with gzip.GzipFile(fileobj=file, mode="wb", filename="") as packed:
                packed.writelines(lines)
        else:
            file.writelines(lines)


def refuse_overwriting(output: Path, inputs: Iterable[str]) -> None:
    if output.exists() and any(os.path.exists(path) and output.samefile(path) for path in inputs):
        raise ValueError(f"{output} is the input: write to another file")
