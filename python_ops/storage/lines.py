"""Manifests as numbered lines, however they were saved."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from python_ops.errors import BadData
from python_ops.storage.extents import Extent
from python_ops.storage.text import NOT_TEXT, UTF8, decode_chunks, without_nul

MOST_SECONDS = 1e9
MOST_LINE_BYTES = 64 * 2**20
"""Of a manifest's line, an item of a JSON array, and a file that holds one sample's text."""
_LIMIT = f"{MOST_LINE_BYTES // 2**20} MiB"
_TOO_LONG = b"\xff line too long"
"""Stands in for such a line, which is then a broken line like any other. It is not UTF-8."""
_ARRAY = re.compile(rb"\s*\[\s*[{\]]")
_OPENING, _COMMA, _AFTER_ITEM, _CLOSING, _EMPTY = map(
    re.compile, (r"\s*\[\s*", r"\s*,\s*", r"\s*[,\]]", r"\s*\]\s*", r"\s*\[\s*\]\s*")
)

Runs = Iterator[tuple[Sequence[int], list[bytes]]]
"""Lines, many at a time, with the numbers by which errors call them."""


def text_lines(chunks: Iterable[bytes], encoding: str = UTF8) -> Runs:
    """Runs of the lines that are not blank, as UTF-8, with their numbers from 1."""
    return _split(_utf8(chunks, encoding))


def json_lines(chunks: Iterable[bytes], encoding: str = UTF8) -> Runs:
    """The same for JSON lines. The items of a file that is one array count as its lines."""
    stream = _utf8(chunks, encoding)
    first = next(stream, b"")
    split = _array_items if _ARRAY.match(first) else _split
    yield from split(itertools.chain([first], stream))


def whole_lines(chunks: Iterable[bytes], encoding: str = UTF8) -> Iterator[bytes]:
    """Every line as UTF-8, blank or not, with its line end: what the `csv` module reads."""
    rest = b""
    for chunk in _utf8(chunks, encoding):
        *lines, rest = (rest + chunk).splitlines(keepends=True)
        yield from lines
        if len(rest) > MOST_LINE_BYTES:
            raise BadData(f"has a line longer than {_LIMIT}, the limit for a line of a manifest")
    yield rest


def decode_line(line: bytes) -> str:
    if line == _TOO_LONG:
        raise BadData(f"is longer than {_LIMIT}, the limit for a line of a manifest")
    try:
        # Joined files have a BOM in the middle.
        return without_nul(line.decode().removeprefix("\ufeff"))
    except UnicodeDecodeError:
        raise BadData(NOT_TEXT) from None


def parse_json(line: bytes) -> Any:
    """JSON as Python's own library writes it, which includes NaN."""
    try:
        return msgspec.json.decode(line)
    except (ValueError, msgspec.DecodeError, RecursionError):
        pass
    try:
        return json.loads(decode_line(line))
    except (ValueError, RecursionError) as error:
        raise BadData(f"is not valid JSON: {error}") from None


def parse_object(line: bytes) -> dict[str, Any]:
    parsed = parse_json(line)
    if not isinstance(parsed, dict):
        raise BadData(f"holds a JSON {type(parsed).__name__}, but an object is needed")
    return parsed


def parse_seconds(name: str, value: Any, least: float = 0) -> float:
    """A field that holds a time, as a number or as a string."""
    try:  # `suppress` would take longer than all the rest.
        if least <= (seconds := float(value)) <= MOST_SECONDS and type(value) is not bool:
            return seconds
    except (TypeError, ValueError, OverflowError):
        pass
    floor = ", 0 or more" if least == 0 else ""
    raise BadData(f"{name} is {value!r}, but it must be a number of seconds{floor}")


def read_small(extent: Extent) -> bytes:
    """A file that holds one sample's text or fields."""
    if extent.size > MOST_LINE_BYTES:
        raise BadData(f"has {extent.size} bytes, but the limit for a sample's text is {_LIMIT}")
    return extent.read(0, extent.size)


def decode_text(content: bytes, encoding: str = UTF8) -> str:
    """A small text file's content."""
    return without_nul("".join(decode_chunks([content], encoding, "strict")))


def _utf8(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """A byte that cannot be decoded becomes invalid UTF-8, so that it spoils only its own line."""
    for text in decode_chunks(chunks, encoding, "surrogateescape"):
        yield text.encode(errors="surrogatepass")


class _Unfinished:
    """The start of a line that goes on in the next chunk. Past the limit it is only counted."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._size = 0

    def add(self, piece: bytes) -> None:
        self._size += len(piece)
        self._pieces.append(piece)
        if self._size > MOST_LINE_BYTES:
            self._pieces = [_TOO_LONG]

    def finish(self, piece: bytes) -> bytes:
        self.add(piece)
        line, self._pieces, self._size = b"".join(self._pieces), [], 0
        return line


def _split(chunks: Iterator[bytes]) -> Runs:
    count, rest, after_cr = 0, _Unfinished(), False
    for chunk in itertools.chain(filter(None, chunks), [b"\n"]):
        if after_cr:  # A CRLF may lie across two chunks.
            chunk = chunk.removeprefix(b"\n")
        after_cr = chunk.endswith(b"\r")
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if lines := chunk[:end].splitlines():
            lines[0] = rest.finish(lines[0])
        rest.add(chunk[end:])
        numbers: Sequence[int] = range(count + 1, count + 1 + len(lines))
        count += len(lines)
        if not all(map(bytes.strip, lines)):
            numbers = [number for number, line in zip(numbers, lines, strict=True) if line.strip()]
            lines = [line for line in lines if line.strip()]
        if lines:
            yield numbers, lines


def _array_items(chunks: Iterator[bytes]) -> Runs:
    """The items of one JSON array, a chunk at a time, so that it may be of any size."""
    count, text, retry_at = 0, "", 0
    for chunk in itertools.chain(chunks, [None]):
        text += (chunk or b"").decode(errors="surrogatepass")
        if chunk is not None and len(text) < retry_at:
            continue
        items, text = _whole_items(text, is_first=not count)
        if items:
            yield range(count + 1, count + 1 + len(items)), items
        count, retry_at = count + len(items), min(2 * len(text), MOST_LINE_BYTES + 1)
        if len(text) > MOST_LINE_BYTES:
            raise BadData(f"is not valid JSON: item {count + 1} is broken, or longer than {_LIMIT}")
    if not (ending := (_CLOSING if count else _EMPTY).match(text)):
        raise BadData(f"is not valid JSON: its array is cut off or broken after item {count}")
    if ending.end() < len(text):
        raise BadData(f"is not valid JSON: more follows its array of {count} items")


def _whole_items(text: str, is_first: bool) -> tuple[list[bytes], str]:
    """Those at the start of a piece of an array, and the rest, which may go on in the next."""
    decode, items, done = json.JSONDecoder(strict=False).raw_decode, list[bytes](), 0
    with suppress(ValueError, RecursionError):
        while before := (_OPENING if is_first and not items else _COMMA).match(text, done):
            if not _AFTER_ITEM.match(text, end := decode(text, before.end())[1]):
                break
            item, done = text[before.end() : end].encode(errors="surrogatepass"), end
            items.append(item if len(item) <= MOST_LINE_BYTES else _TOO_LONG)
    return items, text[done:]
