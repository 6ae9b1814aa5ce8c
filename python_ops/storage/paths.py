"""Paths and URLs as users write them: lists, commas and numbered ranges."""

import os
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from python_ops import arguments

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*(://|::[a-z][a-z0-9:+.-]*://)")
_RANGE = re.compile(
    r"\{(\d+\.\.\d+)\}|\((\d+\.\.\d+)\)|\[(\d+\.\.\d+)\]|<(\d+\.\.\d+)>|_OP_(\d+\.\.\d+)_CL_"
)
_CHOICES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_COMMA = re.compile(r",(?![^{}]*\})")
_MOST_FILES = 10_000_000


def is_remote(path: str) -> bool:
    return _SCHEME.match(path) is not None and not path.startswith("file://")


def absolute(path: str) -> str:
    """`path` made independent of the working directory."""
    if is_remote(path):
        return path
    # Not abspath: it would fold "link/.." without following the link.
    return os.path.join(os.getcwd(), os.path.expanduser(path.removeprefix("file://")))


def base_name(path: str) -> str:
    if path.startswith(("http://", "https://")):
        path = unquote(urlsplit(path).path)
    return path.rpartition("/")[2]


def resolve(path: str, beside: str, working_dir: str) -> str:
    """A path found in the file `beside`: relative to that file, else to `working_dir`."""
    if is_remote(path):
        return path
    path = os.path.expanduser(path.removeprefix("file://"))
    if os.path.isabs(path):
        return path
    path = path.removeprefix("./")
    if beside.startswith(("http://", "https://")):
        folder, mark, query = beside.partition("?")
        return f"{folder.rpartition('/')[0]}/{quote(path)}{mark}{query}"
    near, far = f"{beside.rpartition('/')[0]}/{path}", os.path.join(working_dir, path)
    return far if not os.path.exists(near) and os.path.exists(far) else near


def expand(name: str, value: Any) -> list[str]:
    """The files that the argument `name` stands for, in order."""
    if not isinstance(value, str | bytes | os.PathLike) and isinstance(value, Iterable):
        paths = [path for item in value for path in expand(name, item)]
        return paths or arguments.refuse(name, value, "at least one path")
    text = arguments.path(name, value)
    if os.path.exists(absolute(text)):
        return [absolute(text)]
    pieces = [piece.strip() for piece in _COMMA.split(text) if piece.strip()]
    if pieces != [text]:
        # In "a,b/shard{0..3}.tar" the comma belongs to a folder's name.
        whole = _patterns(name, text)
        in_url = is_remote(text) and not all(map(is_remote, pieces))
        if not (in_url or os.path.exists(absolute(whole[0]))):
            return expand(name, pieces)
    return [absolute(path) for path in _patterns(name, text)]


def _patterns(name: str, text: str) -> list[str]:
    found = [match for match in (_RANGE.search(text), _CHOICES.search(text)) if match]
    if not found:
        return [text]
    match = min(found, key=lambda match: match.start())
    if match.re is _CHOICES:
        middles = match[1].split(",")
    else:
        low, high = match[match.lastindex or 0].split("..")
        if not 0 <= int(high) - int(low) < _MOST_FILES:
            arguments.refuse(name, text, f"a rising range of at most {_MOST_FILES} files")
        width = len(low) if low.startswith("0") else 0
        middles = [str(number).zfill(width) for number in range(int(low), int(high) + 1)]
    tails = _patterns(name, text[match.end() :])
    return [text[: match.start()] + middle + tail for middle in middles for tail in tails]
