"""Paths and URLs as users write them: lists, commas, numbered ranges and globs."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from python_ops import arguments
from python_ops.errors import Mismatch, blame
from python_ops.storage.globs import local_matches, remote_matches
from python_ops.storage.spellings import is_on_windows, respelled

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*(://|::[a-z][a-z0-9:+.-]*://)")
_RANGE = re.compile(
    r"\{(\d+\.\.\d+)\}|\((\d+\.\.\d+)\)|\[(\d+\.\.\d+)\]|<(\d+\.\.\d+)>|_OP_(\d+\.\.\d+)_CL_"
)
_GROUP = re.compile(_RANGE.pattern + r"|\{([^{}]*,[^{}]*)\}")
_COMMA = re.compile(r",(?![^{}]*\})")
_MOST_FILES = 1_000_000
"""That the braces of one argument may stand for."""


def is_remote(path: str) -> bool:
    return _SCHEME.match(path) is not None and not path.startswith("file://")


def absolute(path: str) -> str:
    """`path` made independent of the working directory."""
    if is_remote(path):
        return path
    # Not abspath: it would fold "link/.." without following the link.
    return os.path.join(os.getcwd(), _local(path))


def _local(path: str) -> str:
    """A path for one that may start with "~" or "file://"."""
    if path.startswith("file://"):
        path = path.removeprefix("file://").removeprefix("localhost")
        return path if os.path.exists(path) else unquote(path)
    return os.path.expanduser(path)


def base_name(path: str) -> str:
    if path.startswith(("http://", "https://")):
        path = unquote(urlsplit(path).path)
    return path.rpartition("/")[2]


def beside(file: str, relative: str) -> str:
    """A path from the file's folder. A URL keeps its query, which may hold a token."""
    if file.startswith(("http://", "https://")):
        url, mark, query = file.partition("?")
        return f"{url.rpartition('/')[0]}/{quote(relative)}{mark}{query}"
    return f"{file.rpartition('/')[0]}/{relative}"


def resolve(path: str, file: str, working_dir: str) -> str:
    """A path found in `file`: relative to that, else to `working_dir`."""
    if is_remote(path):
        return path
    path = _local(path)
    if is_on_windows(path):
        return path
    if os.path.isabs(path):
        return respelled("/", path) or path
    if is_remote(file):
        path = path.replace("\\", "/")
    near = beside(file, path := path.removeprefix("./"))
    if file.startswith(("http://", "https://")) or os.path.exists(near):
        return near
    if os.path.exists(far := os.path.join(working_dir, path)):
        return far
    return respelled(beside(file, ""), path) or respelled(working_dir, path) or near


def expand(name: str, value: Any) -> list[str]:
    """The files that the argument `name` stands for, in order."""
    patterns, count = [], 0
    for pattern in _patterns(name, value):
        count += pattern.count if pattern.count > 1 else 0
        if count > _MOST_FILES:
            allowed = f"braces and ranges for at most {_MOST_FILES:,} files in all"
            arguments.refuse(name, pattern.text, allowed)
        patterns.append(pattern)
    paths = (absolute(path) for pattern in patterns for path in pattern.paths())
    return [found for path in paths for found in _matches(path)]


def _matches(path: str) -> list[str]:
    if is_remote(path):
        with blame(path):
            found = remote_matches(path)
    else:
        found = local_matches(path)
    if not found:
        raise Mismatch(path, "", "does not exist, and as a pattern it matches no files")
    return found


def _exists(path: str) -> bool:
    """Whether it or a match of it exists; or a folder that has all of its commas in its name."""
    folder, name = os.path.split(path)
    if "," in folder and "," not in name and os.path.isdir(absolute(folder)):
        return True
    return not is_remote(path) and any(map(os.path.exists, local_matches(absolute(path))))


class _Pattern:
    """A path cut into parts, each with its choices: "s{0..2}.tar" is ["s"], range(3), [".tar"]."""

    def __init__(self, name: str, text: str, literal: bool = False) -> None:
        self.text, self.count, start = text, 1, 0
        self._parts: list[tuple[Sequence[int | str], int]] = []
        """The choices, and the width that numbers are filled to."""
        for match in () if literal else _GROUP.finditer(text):
            self._parts.append(([text[start : match.start()]], 0))
            start, inner = match.end(), match[match.lastindex or 0]
            if "," in inner:
                self._parts.append((inner.split(","), 0))
                self.count *= inner.count(",") + 1
                continue
            low, high = inner.split("..")
            if int(high) < int(low):
                arguments.refuse(name, text, "a rising range")
            self._parts.append((range(int(low), int(high) + 1), len(low) * low.startswith("0")))
            self.count *= int(high) + 1 - int(low)
        self._parts.append(([text[start:]], 0))

    def first(self) -> str:
        return "".join(str(choices[0]).zfill(width) for choices, width in self._parts)

    def paths(self) -> Iterator[str]:
        parts = ([str(each).zfill(width) for each in choices] for choices, width in self._parts)
        return map("".join, itertools.product(*parts))


def _patterns(name: str, value: Any) -> Iterator[_Pattern]:
    if not isinstance(value, str | bytes | os.PathLike) and isinstance(value, Iterable):
        empty = True
        for item in value:
            empty = False
            yield from _patterns(name, item)
        if empty:
            arguments.refuse(name, value, "at least one path")
        return
    text = arguments.path(name, value)
    pattern = _Pattern(name, text, literal=(exists := os.path.exists(absolute(text))))
    pieces = [piece.strip() for piece in _COMMA.split(text) if piece.strip()]
    if pieces != [text] and not exists:
        # In "a,b/shard{0..3}.tar" the comma belongs to a folder's name.
        in_url = is_remote(text) and not all(map(is_remote, pieces))
        if not (in_url or _exists(pattern.first())):
            yield from _patterns(name, pieces)
            return
    yield pattern
