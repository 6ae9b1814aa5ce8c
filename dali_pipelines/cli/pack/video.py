"""`dali-pipelines pack video`: copying or re-encoding videos into WebDataset shards.

Re-encoded videos are kept in a work folder, so that an interrupted run can carry on.
"""

import fcntl
import hashlib
import itertools
import json
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, wait
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from dali_pipelines.cli.common.indexing import index_shards
from dali_pipelines.cli.common.output import progress, say, show_json
from dali_pipelines.cli.pack.shard_writer import ShardWriter, read_row, source_names
from python_ops.errors import DataError, bare, blame, redact
from python_ops.rows.catalog import index_rows
from python_ops.rows.manifest import Layout, form_of
from python_ops.storage.files import Storage, default_storage
from python_ops.storage.paths import expand
from python_ops.storage.remote import thread_pool
from python_ops.storage.tar.reading import FileRef
from python_ops.video.pack.reencode import RULES, Encoding, reencode

_LEFT_OUT = "left-out.ndjson"
"""Not ".jsonl", which `check` and `bench` would take for a second manifest of the folder."""


def run(
    manifest: str,
    layout: Layout,
    destination: Path,
    shard_bytes: int,
    encoding: Encoding | None,
    workers: int | None,
    as_json: bool,
    text_encoding: str,
) -> bool:
    """With no `encoding`, videos are copied. False if some rows were left out."""
    if destination.exists() and any(destination.iterdir()):
        raise ValueError(f"{destination} is not empty: give a new folder")
    if os.path.ismount(destination := destination.resolve()):
        raise ValueError(f"{destination} is a mount point: give a new folder inside it")
    packing = _Packing(
        default_storage(text_encoding), manifest, layout, lenient=encoding is not None
    )
    destination.parent.mkdir(parents=True, exist_ok=True)
    with work_folder(destination) as work:
        if encoding:
            packing.encode(encoding, work, workers)
        # The folder appears whole or not at all.
        shutil.rmtree(folder := work / "shards", ignore_errors=True)
        folder.mkdir()
        result: dict[str, Any] = packing.write(folder, shard_bytes)
        for path in folder.iterdir():  # Sync first: the work folder is deleted next.
            with open(path, "rb") as file:
                os.fsync(file.fileno())
        index_shards(default_storage(), [str(path) for path in sorted(folder.glob("*.tar"))])
        os.replace(folder, destination)
    result["manifest"] = f"{destination}/manifest.jsonl"
    result["tar_filepaths"] = f"{destination}/shard-{{000000..{result['shards'] - 1:06}}}.tar"
    if encoding:
        left_out = f"{destination}/{_LEFT_OUT}" if packing.left_out else None
        result |= {"reused": packing.reused, "problems": packing.problems, "left_out": left_out}
    if as_json:
        show_json(result)
    else:
        _show(result, packing.source_rows.count)
    return not packing.problems


def _show(result: dict[str, Any], rows: int) -> None:
    if result.get("reused"):
        say(f"Reused {result['reused']} videos that an earlier run had encoded.")
    say("Wrote {rows} rows of {videos} videos in {shards} shards. Load them with".format(**result))
    say("  VideoTextLoader({manifest!r}, tar_filepaths={tar_filepaths!r}, ...)".format(**result))
    if result.get("problems"):
        say(f"{rows - result['rows']} of {rows} rows were not packed.", "red")
    if result.get("left_out"):
        say(f"Once their files are mended, pack {result['left_out']} into another folder.")


class _Packing:
    """One run of `pack video`. A bad row stops a copy, which is quick to repeat. A `lenient` run
    re-encodes, which may take days, so it names the row and goes on without it."""

    def __init__(self, storage: Storage, manifest: str, layout: Layout, lenient: bool) -> None:
        self._storage, self._manifest, self._lenient = storage, manifest, lenient
        paths = expand("MANIFEST", manifest)
        form = form_of(paths, layout.schema)
        manifests, shards = ([], paths) if form == "shards" else (paths, [])
        self.source_rows = index_rows(self._storage, manifests, shards, {}, layout)
        if not self.source_rows.count:
            raise DataError(manifest, "", "has no rows")
        self.problems: list[str] = []
        self.left_out: list[int] = []
        self.reused = 0
        self._encoded: dict[FileRef, FileRef] = {}
        self._rows_of: dict[FileRef, list[int]] = defaultdict(list)
        for index in range(self.source_rows.count):
            with self._leaving_out([]):  # A broken line cannot be written out as a row.
                video = self.source_rows.entry(index).media
                self._rows_of[video].append(index)
        has_rows = form == "manifests"
        self._names = source_names(self._rows_of, paths if has_rows else [], manifest)

    def encode(self, encoding: Encoding, work: Path, workers: int | None) -> None:
        if workers is None:
            from dali_pipelines.engine.placement import resolve_workers  # It imports torch.

            workers = resolve_workers(None, 1)
        firsts = [(video, rows[0]) for video, rows in self._rows_of.items()]
        videos = ((video, self.source_rows.entry(row).location) for video, row in firsts)
        with closing(encode_all(self._storage, videos, encoding, work, workers)) as outcomes:
            for outcome in progress(outcomes, "Encoding", len(firsts), logged=True):
                if isinstance(outcome.result, DataError):
                    self._leave_out(self._rows_of.pop(outcome.source), outcome.result)
                else:
                    self._encoded[outcome.source] = FileRef(outcome.result)
                    self.reused += outcome.reused

    def write(self, folder: Path, shard_bytes: int) -> dict[str, int]:
        with closing(ShardWriter(self._storage, folder, shard_bytes)) as writer:
            for video, indices in progress(self._rows_of.items(), "Packing", len(self._rows_of)):
                rows = []
                for index in indices:
                    with self._leaving_out([index]):
                        rows.append(
                            read_row(self._storage, self.source_rows, index, self._names[video])
                        )
                if rows:
                    writer.add(self._encoded.get(video, video), rows)
        if not writer.rows:
            raise DataError(
                self._manifest, "", f"has no row that can be packed: {self.problems[0]}"
            )
        writer.write_manifest()
        if self.left_out:
            lines = (
                json.dumps(self._portable_row(index)) + "\n" for index in sorted(self.left_out)
            )
            (folder / _LEFT_OUT).write_text("".join(lines))
        return {"rows": writer.rows, "videos": writer.videos, "shards": writer.shards}

    @contextmanager
    def _leaving_out(self, rows: list[int]) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            if not self._lenient:
                raise
            self._leave_out(rows, error)

    def _leave_out(self, rows: list[int], error: DataError) -> None:
        say(f"not packed: {error}", "red", aside=True)
        self.problems.append(str(error))
        if not self.source_rows.tars:  # A manifest cannot point into a shard.
            self.left_out += rows

    def _portable_row(self, index: int) -> dict[str, Any]:
        """A row with absolute paths. They lose their passwords, as packed folders get shared."""
        fields, entry = self.source_rows.fields(index), self.source_rows.entry(index)
        files = {"video": entry.media, "audio": entry.audio_file, "text": entry.text_file}
        fields.pop("video_filename", None)
        found = ((kind, file) for kind, file in files.items() if isinstance(file, FileRef))
        return fields | {f"{kind}_filepath": redact(file.path) for kind, file in found}


class EncodeResult(NamedTuple):
    """What became of the video at `source`."""

    source: FileRef
    result: str | DataError
    """The new file, or why there is none."""
    reused: bool = False


@contextmanager
def work_folder(destination: Path) -> Iterator[Path]:
    """A hidden folder beside `destination`, for one run at a time. If the run does not succeed, it
    stays for the next, unless it holds no video."""
    folder = destination.with_name(f".{destination.name}.packing")
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is already packing into {destination}") from None
        for partial in folder.glob("*/.*.partial"):  # A run that was killed could not remove them.
            partial.unlink()
        try:
            yield folder
        except BaseException:
            if not any(folder.glob("*/*.mp4")):
                shutil.rmtree(folder)
            raise
        shutil.rmtree(folder)


def encode_all(
    storage: Storage,
    videos: Iterable[tuple[FileRef, str]],
    encoding: Encoding,
    folder: Path,
    workers: int,
) -> Generator[EncodeResult, None, None]:
    """Encode each (video, location of its row) into `folder`, and yield them as they finish.

    The workers are threads: FFmpeg does the work without the GIL, and no thread outlives a kill.
    """
    stopped = threading.Event()

    def give_up_if_stopped() -> None:
        if stopped.is_set():
            raise CancelledError

    def encode(video: FileRef, location: str) -> EncodeResult:
        try:
            with blame(video.path, location):
                target = folder / _name(storage, video, encoding)
                if not (reused := target.exists()):
                    reencode(storage, video, encoding, target, give_up_if_stopped)
        except DataError as error:
            return EncodeResult(video, bare(error))
        return EncodeResult(video, str(target), reused)

    with thread_pool(workers) as pool:
        jobs = (pool.submit(encode, *video) for video in videos)
        try:
            running = set(itertools.islice(jobs, 2 * workers))  # There may be millions in all.
            while running:
                # With a timeout, because a Ctrl-C that lands on a worker does not end this wait.
                done, running = wait(running, 0.1, FIRST_COMPLETED)
                running.update(itertools.islice(jobs, len(done)))
                yield from (future.result() for future in done)
        finally:
            stopped.set()


def _name(storage: Storage, video: FileRef, encoding: Encoding) -> str:
    """The re-encoded file's name, which changes with the source's content and the settings."""
    facts = RULES, encoding, video.identity(storage)
    digest = hashlib.sha256(ascii(facts).encode()).hexdigest()
    return f"{digest[:2]}/{digest[2:32]}.mp4"
