"""Whether files are manifests, tar shards or the videos themselves, by their names."""

import os
from collections.abc import Iterator
from typing import Literal

from python_ops.errors import Mismatch
from python_ops.lidar.catalog import TAR_SUFFIXES
from python_ops.rows.shards import VIDEO_SUFFIXES
from python_ops.storage.paths import base_name

LOOSE_SUFFIXES = (*VIDEO_SUFFIXES, ".ogv", ".mts", ".m2ts", ".mxf")

Form = Literal["manifests", "shards", "videos"]


def form_of(paths: list[str]) -> Form:
    """The one form that all of the files have."""
    first = _form(paths[0])
    for path in paths:
        if (form := _form(path)) != first:
            raise Mismatch(
                path,
                "",
                f"counts among {form} by its name, but {paths[0]} among {first}: narrow the "
                "pattern, or give each kind as a Source of its own",
            )
    return first


def _form(path: str) -> Form:
    name = base_name(path).lower()
    if name.endswith(TAR_SUFFIXES):
        return "shards"
    return "videos" if name.endswith(LOOSE_SUFFIXES) else "manifests"


def video_rows(paths: list[str]) -> Iterator[dict[str, str]]:
    """A row for each whole video, with the local `.txt` file of its name as the text."""
    for path in paths:
        text = os.path.splitext(path)[0] + ".txt"
        yield {"video_filepath": path} | ({"text_filepath": text} if os.path.isfile(text) else {})
