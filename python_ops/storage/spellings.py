"""Local paths as Windows and macOS spell them.

Windows writes backslashes. macOS may write "é" as an "e" and an accent, and finds the file by
either form. Both ignore letter case. Linux does none of this.
"""

import functools
import os
import re
import unicodedata
from contextlib import suppress

_ON_WINDOWS = re.compile(r"/?[a-zA-Z]:[\\/]|\\\\")


def is_on_windows(path: str) -> bool:
    r"""Whether it starts with a drive or a network share, as C:\clips and \\host\clips do."""
    return _ON_WINDOWS.match(path) is not None


def respelled(folder: str, path: str) -> str | None:
    """The file that `path` means in `folder`, if it is spelled otherwise here.

    Letter case is ignored only where backslashes show that the path comes from Windows. Elsewhere
    "A.mp4" may well be another video than "a.mp4".
    """
    if path.isascii() and "\\" not in path and path == path.strip():
        return None
    if os.path.exists(os.path.join(folder, path)):
        return None
    found = _matches(folder, path, any_case="\\" in path)
    return found[0] if len(found) == 1 else None


def why_missing(path: str) -> str:
    """For a file that does not exist, a likely cause to add to the error; or nothing."""
    if is_on_windows(path):
        return ". It is a place on a Windows machine: make it relative, or give its path here"
    if found := _matches("/" if path.startswith("/") else ".", path, any_case=True):
        return f". Letter case and accents aside, it could be {' or '.join(found[:3])}"
    return ""


def _matches(folder: str, path: str, any_case: bool) -> list[str]:
    path = path.strip().replace("\\", "/")
    found = ["/" if path.startswith("/") else folder]
    for name in path.split("/"):
        if name not in ("", "."):
            found = [child for parent in found for child in _children(parent, name, any_case)]
    return found


def _children(folder: str, name: str, any_case: bool) -> list[str]:
    """Listing a large folder takes long, so the usual forms of `name` are tried first."""
    with suppress(OSError, ValueError):
        for form in name, _composed(name), unicodedata.normalize("NFD", name):
            # Names on disk are UTF-8, also where the locale says ASCII.
            stored = os.fsdecode(form.encode(errors="surrogateescape"))
            if os.path.exists(child := os.path.join(folder, stored)):
                return [child]
        names = _listing(folder, os.stat(folder).st_mtime_ns).get(_composed(name).lower(), [])
        same = (each for each in names if any_case or _composed(each) == _composed(name))
        return [os.path.join(folder, each) for each in same]
    return []


@functools.lru_cache(maxsize=16)
def _listing(folder: str, modified: int) -> dict[str, list[str]]:
    """A folder's names by their composed lower case. `modified` only keeps the cache fresh."""
    names: dict[str, list[str]] = {}
    for name in sorted(os.listdir(folder)):
        names.setdefault(_composed(name).lower(), []).append(name)
    return names


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
