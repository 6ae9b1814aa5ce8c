"""The re-encoded videos of a `pack video`, which outlast an interruption."""

import fcntl
import hashlib
import itertools
import shutil
import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, wait
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from python_ops.errors import DataError, bare, blame
from python_ops.storage.files import Storage
from python_ops.storage.remote import thread_pool
from python_ops.storage.tars import FileRef
from python_ops.video.pack.reencode import RULES, Encoding, reencode


class Encoded(NamedTuple):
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
) -> Generator[Encoded, None, None]:
    """Encode each (video, location of its row) into `folder`, and yield them as they finish.

    The workers are threads: FFmpeg does the work without the GIL, and no thread outlives a kill.
    """
    stopped = threading.Event()

    def give_up_if_stopped() -> None:
        if stopped.is_set():
            raise CancelledError

    def encode(video: FileRef, location: str) -> Encoded:
        try:
            with blame(video.path, location):
                target = folder / _name(storage, video, encoding)
                if not (reused := target.exists()):
                    reencode(storage, video, encoding, target, give_up_if_stopped)
        except DataError as error:
            return Encoded(video, bare(error))
        return Encoded(video, str(target), reused)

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
    """It changes with the source's content and with the settings."""
    facts = RULES, encoding, video.identity(storage)
    digest = hashlib.sha256(ascii(facts).encode()).hexdigest()
    return f"{digest[:2]}/{digest[2:32]}.mp4"
