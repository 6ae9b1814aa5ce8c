"""`dali-pipelines pack lidar`."""

import os
import shutil
from pathlib import Path, PurePosixPath

from dali_pipelines.cli.common.output import progress, say, show_json
from python_ops.errors import BadData, DataError, blame
from python_ops.lidar.archive import Archive
from python_ops.lidar.catalog import ClipFile, index_clips
from python_ops.lidar.pack import FORMAT, contents, packed_size, write_packed
from python_ops.storage.atomic import write_atomically
from python_ops.storage.files import Storage, default_storage
from python_ops.storage.paths import expand, is_remote


def run(source: str, destination: Path, dry_run: bool, as_json: bool) -> bool:
    storage, roots = default_storage(), expand("SRC", source)
    for root in (Path(root).resolve() for root in roots if not is_remote(root)):
        if destination.resolve().is_relative_to(root):
            raise ValueError(f"{destination} is inside {source}, which is never written to")
    clips = index_clips(storage, roots, {})
    if not clips.count:
        raise DataError(source, "", "has no NPZ clips")
    work: dict[Path, ClipFile] = {}
    problems, seen, before, after = [], set[Path](), 0, 0
    for index in progress(range(clips.count), "Measuring", clips.count):
        try:
            clip = clips.clip(index)
            with blame(*clip.origin), clip.place.open(storage) as extent:
                archive, target = Archive(extent), destination / clip.name
                if ".." in PurePosixPath(clip.name).parts or target in seen:
                    raise BadData("has a name that repeats, or that leads out of the new folder")
                seen.add(target)
                if not _already_packed(storage, target, archive):
                    before, after = before + extent.size, after + packed_size(archive)
                    work[target] = clip
        except DataError as error:
            problems.append(str(error))
    existing = next(folder for folder in (destination.absolute() / "x").parents if folder.exists())
    free = shutil.disk_usage(existing).free
    say(
        f"Packing {len(work)} clips takes {after / 1e6:,.1f} MB of disk, against "
        f"{before / 1e6:,.1f} MB now; {free / 1e6:,.0f} MB is free.",
        aside=as_json,
    )
    if after > free and not dry_run:
        raise ValueError(f"{destination} has too little room")
    written = 0
    for target, clip in progress({} if dry_run else work.items(), "Packing", len(work)):
        try:
            with (
                blame(*clip.origin),
                clip.place.open(storage) as extent,
                write_atomically(target) as file,
            ):
                write_packed(Archive(extent), file)
            written += 1
        except DataError as error:
            problems.append(str(error))
    if as_json:
        show_json({"clips": clips.count, "written": written, "bytes": after, "problems": problems})
    else:
        for problem in problems:
            say(f"not packed: {problem}", "red")
        say(f"Wrote {written} of {clips.count} clips to {destination}.")
    return not problems


def _already_packed(storage: Storage, target: Path, archive: Archive) -> bool:
    """Whether an earlier run wrote this clip. Any other file in its place is left alone."""
    if not os.path.lexists(target):
        return False
    with blame(str(target)), storage.open(str(target)) as extent:
        there = Archive(extent)
        if there.zip.comment != FORMAT or contents(there) != contents(archive):
            raise BadData("is in the way, and is not this clip's packed copy")
    return True
