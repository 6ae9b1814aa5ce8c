"""Writing the index of shards, for `index` and `pack`.

Each shard's file is written as soon as it is made, so an interrupted run loses little. Loaders
use none of them until the summary is there, which comes last.
"""

import os
from collections import defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dali_pipelines.cli.common.output import progress
from python_ops.cuts.index.parallel import map_on_cores
from python_ops.errors import DataError, blame, redact, summary
from python_ops.lidar.catalog import OUTLINE
from python_ops.lidar.survey import outline_clips
from python_ops.media.audio.compressed import CompressedReader
from python_ops.rows.samples import outline_samples
from python_ops.speech import schema as speech
from python_ops.storage.atomic import write_atomically
from python_ops.storage.files import Storage, each_file
from python_ops.storage.paths import base_name, beside, is_remote
from python_ops.storage.tar import index
from python_ops.storage.tar.index import ShardIndex, ShardSummary, Summary
from python_ops.storage.tar.scan import scan
from python_ops.video import schema as video

_MOST_DECODED = 2 * 2**30  # bytes, of audio whose header does not give its length


class Outcome(NamedTuple):
    shard: str
    summary: ShardSummary | None
    """None for a shard that is missing."""
    problem: str = ""
    reused: bool = False


def index_shards(storage: Storage, shards: list[str]) -> list[Outcome]:
    """The shards of a folder that an earlier run has indexed stay in its summary."""
    folders: dict[str, list[str]] = defaultdict(list)
    for shard in shards:
        folders[index.folder_of(shard)].append(shard)
    places = {folder: _summary_path(storage, own[0]) for folder, own in folders.items()}
    work = partial(_index_one, storage, places)
    if is_remote(shards[0]):
        results = each_file(lambda number: work(shards[number]), shards)
    else:
        results = map_on_cores(work, shards, len(os.sched_getaffinity(0)))
    with closing(results):
        outcomes = list(progress(results, "Indexing", len(shards), logged=True))
    made = {outcome.shard: outcome.summary for outcome in outcomes}
    for folder, own in folders.items():
        known: Summary = index.read(storage, places[folder], Summary) or {}
        merged = known | {base_name(shard): made[shard] for shard in own}
        _write(places[folder], index.encode({name: s for name, s in merged.items() if s}))
    return outcomes


def _summary_path(storage: Storage, shard: str) -> str:
    if storage.index_dir:
        path = index.in_index_dir(storage.index_dir, shard)
    else:
        cuts = beside(shard, "cuts.{}.jsonl".format(*base_name(shard).split(".")[-2:]))
        is_shar = index.is_shar_tar(shard) and any(
            index.read_if_there(storage, name) for name in (f"{cuts}.gz", cuts)
        )
        folder = index.SHAR_FOLDER if is_shar else index.FOLDER
        path = beside(shard, f"{folder}/{index.SUMMARY}")
    if path.startswith(("http://", "https://")):
        raise ValueError(
            "an index cannot be written to an HTTP server: give a folder as --index-dir"
        )
    return path


def _index_one(storage: Storage, places: dict[str, str], shard: str) -> Outcome:
    path = index.file_of(places[index.folder_of(shard)], shard)
    try:
        with blame(shard):
            made = index.read(storage, path, ShardIndex)
            if not (reused := bool(made) and _is_current(storage, shard, made)):
                _write(path, index.encode(made := _made(storage, shard)))
    except DataError as error:
        return Outcome(shard, None, str(error))
    damage = made.listing.damage
    return Outcome(shard, made.summary, damage and str(DataError(shard, "", damage)), reused)


def _is_current(storage: Storage, shard: str, made: ShardIndex) -> bool:
    encodings = {outline.encoding for outline in made.summary.outlines.values()}
    return made.version == storage.version(shard) and encodings <= {"", storage.encoding}


def _made(storage: Storage, shard: str) -> ShardIndex:
    version, sidecars = storage.version(shard), dict[int, bytes]()
    listing = scan(storage, shard, sidecars)
    made = ShardIndex(version, listing, ShardSummary(storage.size(shard), {}), sidecars)
    made.summary.outlines[OUTLINE] = outline_clips(storage, shard, listing)
    audio_seconds = partial(speech.audio_seconds, CompressedReader(storage.cache), _MOST_DECODED)
    for schema, measure in (video.SCHEMA, video.video_seconds), (speech.SCHEMA, audio_seconds):
        if outline := outline_samples(storage, shard, made, schema, measure):
            made.summary.outlines[schema.noun] = outline
    if storage.version(shard) != version:
        raise DataError(shard, "", "changed while it was being indexed")
    return made


def _write(path: str, content: bytes) -> None:
    """Whole or not at all. An object store sees to that itself."""
    try:
        if is_remote(path):
            import fsspec

            with fsspec.open(path, "wb", expand=False) as file:
                file.write(content)
        else:
            with write_atomically(Path(path)) as file:
                file.write(content)
    except Exception as error:  # Each file system has exception types of its own.
        advice = "--index-dir can name another folder"
        raise OSError(f"{redact(path)} cannot be written: {summary(error)}. {advice}") from None
