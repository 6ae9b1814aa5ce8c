"""Large data sets made of small ones, by hard links under distinct names."""

import io
import json
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import data

_MANIFESTS = {"video": "manifest.jsonl", "duplex": "cuts.jsonl"}


def originals(kind: str, source: str) -> list[Path]:
    if kind == "lidar":
        return sorted(Path(source).glob("*.npz"))
    rows = data.read_lines(Path(source, _MANIFESTS[kind]))
    if kind == "video":
        return [Path(row["video_filepath"]) for row in rows]
    return [Path(row["recording"]["sources"][0]["source"]) for row in rows]


def _name(copy: int, original: Path) -> str:
    return f"{copy:05}-{original.name}"


def link(kind: str, source: str, folder: Path, copies: int) -> None:
    """A data set like `source`, with each of its files `copies` times."""
    folder.mkdir(exist_ok=True)
    for original in originals(kind, source):
        for copy in range(copies):
            os.link(original, folder / _name(copy, original))
    if kind != "lidar":
        os.link(f"{source}/tokenizer.model", folder / "tokenizer.model")
        data.write_lines(folder / _MANIFESTS[kind], rows(kind, source, copies, f"{folder}/"))


def rows(kind: str, source: str, copies: int, prefix: str) -> Iterator[dict[str, Any]]:
    """The manifest of the links, whose names follow `prefix`: a folder or a URL."""
    files, listed = originals(kind, source), data.read_lines(Path(source, _MANIFESTS[kind]))
    for copy in range(copies):
        for row, original in zip(listed, files, strict=True):
            path = prefix + _name(copy, original)
            if kind == "video":
                yield row | {"video_filepath": path}
                continue
            cut = json.loads(json.dumps(row).replace('"talk', f'"copy{copy}-talk'))
            how = "url" if "://" in path else "file"
            cut["recording"]["sources"][0] |= {"type": how, "source": path}
            yield cut


@data.made_once
def loose_and_tarred(folder: Path, kind: str, name: str, copies: int) -> None:
    """The data set `name` as links in `loose`, and in `tars` with a shard for each copy."""
    source, tars = str(data.WORK / name), folder / "tars"
    link(kind, source, folder / "loose", copies)
    tars.mkdir()
    if kind == "duplex":
        import lhotse

        suffix = originals(kind, source)[0].suffix[1:]
        cuts = lhotse.CutSet.from_file(f"{source}/cuts.jsonl")
        cuts.to_shar(str(tars), fields={"recording": suffix}, shard_size=1000)
    else:
        # A manifest finds a video by its name, so those shards must differ.
        for copy in range(copies if kind == "video" else 1):
            with tarfile.open(tars / f"shard.{copy:06}.tar", "w") as shard:
                for original in originals(kind, source):
                    member = tarfile.TarInfo(_name(copy, original))
                    member.size = len(content := original.read_bytes())
                    shard.addfile(member, io.BytesIO(content))
    for first in list(tars.glob("*.000000.*")) if kind != "video" else ():
        for copy in range(1, copies):
            os.link(first, tars / first.name.replace("000000", f"{copy:06}"))
