"""The files that a path with wildcards stands for."""

import glob
import os
import re

from python_ops.storage import remote
from python_ops.storage.spellings import respelled

_WILDCARD = re.compile(r"[*?[]")


def local_matches(path: str) -> list[str]:
    """Sorted, so that all ranks agree. A path without wildcards is its own match, existing or not.

    What exists is taken as it is written, so "take [1]/*.mp4" looks into the folder "take [1]".
    """
    path = respelled("/", path) or path
    if not _WILDCARD.search(path) or os.path.exists(path):
        return [path]
    folder = path = path.replace("\\", "/")
    while not os.path.exists(found := respelled("/", folder) or folder):
        folder = os.path.dirname(folder)
    if not _WILDCARD.search(rest := path[len(folder) :]):
        return [path]
    return sorted(set(glob.iglob(glob.escape(found) + rest, recursive=True)))


def remote_matches(url: str) -> list[str]:
    """The same for a URL, which is a pattern only if it has a `*`. HTTP cannot list files."""
    if url.startswith(("http://", "https://")) or "*" not in url:
        return [url]
    from fsspec.utils import glob_translate

    folder = url[: url.index("*")].rpartition("/")[0] + "/"
    listed = remote.list_files(folder)
    if url in listed:
        return [url]
    matches = re.compile(glob_translate(url[len(folder) :])).match
    shown = (found for found in listed if "/." not in found[len(folder) - 1 :])
    return [found for found in shown if matches(found[len(folder) :])]
