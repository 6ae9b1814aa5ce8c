"""Manifests as numbered lines, however they were saved."""

import codecs
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from python_ops.errors import BadData

MOST_SECONDS = 1e9
_ARRAY = re.compile(rb"\s*\[\s*[{\]]")


def text_lines(chunks: Iterable[bytes]) -> Iterator[tuple[Sequence[int], list[bytes]]]:
    """Runs of the lines that are not blank, as UTF-8, with their numbers from 1."""
    return _split(_utf8(iter(chunks)))


def json_lines(chunks: Iterable[bytes]) -> Iterator[tuple[Sequence[int], list[bytes]]]:
    """The same for JSON lines. The items of a file that is one array count as its lines."""
    stream = _utf8(iter(chunks))
    first = next(stream, b"")
    if not _ARRAY.match(first):
        yield from _split(itertools.chain([first], stream))
        return
    content = b"".join([first, *stream])
    try:
        items = [bytes(item) for item in msgspec.json.decode(content, type=list[msgspec.Raw])]
    except (msgspec.DecodeError, RecursionError):
        items = [json.dumps(item).encode() for item in parse_json(content)]
    yield range(1, len(items) + 1), items


def parse_json(line: bytes) -> Any:
    """JSON as Python's own library writes it, which includes NaN."""
    try:
        return msgspec.json.decode(line)
    except (ValueError, msgspec.DecodeError, RecursionError):
        pass
    try:
        return json.loads(line.decode("utf-8-sig"))  # Joined files have a BOM in the middle.
    except UnicodeDecodeError:
        raise BadData("is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise BadData(f"is not valid JSON: {error}") from None


def parse_object(line: bytes) -> dict[str, Any]:
    parsed = parse_json(line)
    if not isinstance(parsed, dict):
        raise BadData(f"holds a JSON {type(parsed).__name__}, but an object is needed")
    return parsed


def parse_seconds(name: str, value: Any, least: float = 0) -> float:
    """A field that holds a time, as a number or as a string."""
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and least <= float(value) <= MOST_SECONDS:
            return float(value)
    floor = ", 0 or more" if least == 0 else ""
    raise BadData(f"{name} is {value!r}, but it must be a number of seconds{floor}")


def decode_text(content: bytes) -> str:
    """A small text file's content."""
    try:
        return b"".join(_utf8(iter([content]))).decode()
    except UnicodeDecodeError:
        raise BadData("is not UTF-8 text") from None


def _utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    if not first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from chunks
        return
    try:
        for text in codecs.iterdecode(itertools.chain([first], chunks), "utf-16"):
            yield text.encode()
    except UnicodeError:
        raise BadData("starts as UTF-16 text, but is not") from None


def _split(chunks: Iterator[bytes]) -> Iterator[tuple[Sequence[int], list[bytes]]]:
    count, rest = 0, b""
    for chunk in itertools.chain(chunks, [b"\n"]):
        data = rest + chunk
        # A final CR may be half of a CRLF, so it waits for the next chunk.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        lines, rest = data[:end].splitlines(), data[end:]
        numbers: Sequence[int] = range(count + 1, count + 1 + len(lines))
        count += len(lines)
        if not all(map(bytes.strip, lines)):
            numbers = [number for number, line in zip(numbers, lines, strict=True) if line.strip()]
            lines = [line for line in lines if line.strip()]
        if lines:
            yield numbers, lines
