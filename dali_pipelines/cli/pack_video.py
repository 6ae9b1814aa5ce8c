"""`dali-pipelines pack video`."""

import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from dali_pipelines.cli.output import progress, say, show_json
from python_ops.errors import DataError, blame
from python_ops.storage.files import Storage, default_storage
from python_ops.storage.paths import base_name, expand
from python_ops.video.catalog import VideoPart, index_video
from python_ops.video.shards import VIDEO_SUFFIXES

FORMAT_VERSION = 1


def run(manifest: str, destination: Path, shard_bytes: int, as_json: bool) -> None:
    if destination.exists() and any(destination.iterdir()):
        raise ValueError(f"{destination} is not empty: give a new folder")
    storage = default_storage()
    part = index_video(storage, expand("MANIFEST", manifest), [], {})
    if not part.count:
        raise DataError(manifest, "", "has no rows")
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears whole or not at all.
    with tempfile.TemporaryDirectory(prefix=".packing-", dir=destination.parent) as hidden:
        (folder := Path(hidden, "shards")).mkdir()
        videos, shards = _write(storage, part, folder, shard_bytes)
        os.replace(folder, destination)
    tars = f"{destination}/shard-{{000000..{shards - 1:06}}}.tar"
    result = {"rows": part.count, "videos": videos, "shards": shards}
    if as_json:
        show_json({**result, "manifest": f"{destination}/manifest.jsonl", "tar_filepaths": tars})
    else:
        say(
            "Wrote {rows} rows of {videos} videos in {shards} shards. Load them with".format(
                **result
            )
        )
        say(f"  VideoTextLoader({f'{destination}/manifest.jsonl'!r}, tar_filepaths={tars!r}, ...)")


def _write(storage: Storage, part: VideoPart, folder: Path, shard_bytes: int) -> tuple[int, int]:
    import webdataset

    rows_of: dict[str, list[int]] = defaultdict(list)
    for index in range(part.count):
        rows_of[part.entry(index).video.path].append(index)
    lines = [""] * part.count
    pattern = str(folder).replace("%", "%%") + "/shard-%06d.tar"
    with webdataset.ShardWriter(
        pattern,
        maxcount=2**62,
        maxsize=shard_bytes,
        verbose=0,
        encoder=False,
        opener=lambda name: open(name, "wb"),
    ) as writer:
        for number, (path, indices) in enumerate(
            progress(rows_of.items(), "Packing", len(rows_of))
        ):
            suffix = os.path.splitext(base_name(path))[1].lower()
            # WebDataset needs a key without dots. FFmpeg goes by content, not by suffix.
            key, suffix = f"{number:09}", suffix if suffix in VIDEO_SUFFIXES else ".mp4"
            rows = [_row(storage, part, index, key + suffix) for index in indices]
            with blame(path, part.entry(indices[0]).location), storage.open(path) as extent:
                sample: dict[str, Any] = {"__key__": key, suffix[1:]: extent.read(0, extent.size)}
            notes = rows[0] if len(rows) == 1 else {"manifest_rows": rows}
            sample["json"] = json.dumps({**notes, "pack_version": FORMAT_VERSION}).encode()
            if len(rows) == 1 and isinstance(rows[0].get("text"), str):
                sample["txt"] = rows[0]["text"].encode()
            writer.write(sample)
            for index, row in zip(indices, rows, strict=True):
                lines[index] = json.dumps({**row, "shard_id": writer.shard - 1}) + "\n"
        shards = writer.shard
    (folder / "manifest.jsonl").write_text("".join(lines))
    return len(rows_of), shards


def _row(storage: Storage, part: VideoPart, index: int, member: str) -> dict[str, Any]:
    fields, entry = part.fields(index), part.entry(index)
    if entry.text_file:
        fields["text"] = entry.transcript(storage)
    kept = {
        k: v for k, v in fields.items() if k not in ("video_filename", "text_filepath", "shard_id")
    }
    return kept | {"video_filepath": member, "source_filename": base_name(entry.video.path)}
