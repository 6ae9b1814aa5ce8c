"""The paths by which packed rows remember their sources. Folder names are often class labels."""

import posixpath
from collections.abc import Iterable
from itertools import takewhile
from urllib.parse import unquote, urlsplit

from python_ops.storage.paths import absolute, is_remote
from python_ops.storage.tars import FileRef


def source_names(
    videos: Iterable[FileRef], manifests: list[str], pattern: str = ""
) -> dict[FileRef, str]:
    """Relative paths, as shards get shared: no home folder, host or signature comes along.

    A member keeps its name. A file below the manifests' folder is named from there. Other files are
    named from the folder that they have in common, but keep their own folder at least, and all
    that the `pattern` which found them has matched with a wildcard.
    """
    home = _common(_parts(manifest)[:-1] for manifest in manifests)
    names, outside = {}, {}
    for video in videos:
        parts = _parts(video.path)
        if video.member:
            names[video] = video.member.name
        elif manifests and parts[: len(home)] == home:
            names[video] = "/".join(parts[len(home) :])
        else:
            outside[video] = parts
    root = _common(parts[:-2] for parts in outside.values())
    given = _parts(absolute(pattern))
    fixed = list(takewhile(lambda part: "*" not in part, given))
    if fixed != given and root[: len(fixed)] == fixed:
        root = fixed
    return names | {video: "/".join(parts[len(root) :]) for video, parts in outside.items()}


def _parts(path: str) -> list[str]:
    if is_remote(path):
        is_quoted, path = path.startswith("http"), urlsplit(path, allow_fragments=False).path
        path = unquote(path) if is_quoted else path
    return posixpath.normpath(path).lstrip("/").split("/")


def _common(folders: Iterable[list[str]]) -> list[str]:
    return list(posixpath.commonprefix(list(folders)))
