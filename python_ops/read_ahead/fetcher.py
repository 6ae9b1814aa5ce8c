"""Fetching the remote bytes of many samples at once, within a budget."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from queue import SimpleQueue
from typing import BinaryIO, NamedTuple

from python_ops.errors import Outage, printable, redact, summary
from python_ops.plan.steps import Draw
from python_ops.read_ahead.budget import ByteBudget, Claim
from python_ops.read_ahead.reads import ByteRange, Read, Reads, joined
from python_ops.storage import remote
from python_ops.storage.held import HeldFile, HeldRange
from python_ops.storage.paths import is_remote
from python_ops.storage.remote import Stamp, connections_for
from python_ops.storage.tar.members import Member
from python_ops.workers.process import Warn
from python_ops.workers.threads import THREAD_NAME, end_threads

BUDGET_BYTES = 256 * 2**20
"""For all that has been fetched and not yet used. It grows with workers beyond `_WORKERS`."""
_WORKERS = 8
_SHARE_OF_CACHE = 0.25  # Downloads that wait for their turn must not evict each other.
_FAILURES_WARNED_OF = 16  # in a row
_FIRST_GUESS = 4 * 2**20  # bytes, of a file before any has come
_PEEK_BYTES = 32 * 1024  # a request, while finding out which spans are wanted

Fetched = list[HeldFile] | Outage
Report = Callable[[int, Fetched], None]


class Limits(NamedTuple):
    connections: int
    budget: int
    share: int
    """The most of the budget that a sample takes, so that every worker can have one."""
    start: int = 0
    """Where its part of the memory begins."""

    @classmethod
    def of(cls, url: str, workers: int) -> "Limits":
        budget = BUDGET_BYTES * max(workers, _WORKERS) // _WORKERS
        return cls(connections_for(url), budget, budget // max(2, workers))


class _Wanted(NamedTuple):
    """Of one tar, for one sample."""

    spans: list[ByteRange]
    peeked: list[tuple[int, bytes]]
    """What was read to find the spans, by its offset. The worker will read the same."""

    def pieces(self) -> list[ByteRange]:
        had = ((start, start + len(data)) for start, data in self.peeked)
        return joined([*joined(self.spans), *had], gap=0)


class Fetcher:
    """Members of tars go into `memory`, and other files into the cache.

    `report` is called once for each sample, from any thread. A fetch that fails reports nothing
    held, and the worker reads for itself and meets the error. Only an `Outage` is passed on, as
    the worker would wait for the server all over again.
    """

    def __init__(
        self, reads: Reads, limits: Limits, memory: BinaryIO, report: Report, warn: Warn
    ) -> None:
        self._reads, self._storage, self._limits = reads, reads.storage, limits
        self._memory, self._report, self._room = memory, report, ByteBudget(limits.budget)
        self._warn, self._failures = warn, 0
        self._usual_bytes = 0
        """What a new file counts as, since asking for its size would cost a request."""
        self._claims: dict[int, Claim] = {}
        self._queue: SimpleQueue[tuple[int, Draw, Claim] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def want(self, draws: Iterable[tuple[int, Draw]]) -> None:
        """Each draw comes with a number of its own, and in the order of use."""
        for number, draw in draws:
            self._claims[number] = claim = self._room.queue()
            self._queue.put((number, draw, claim))
            if len(self._threads) < min(self._limits.connections, len(self._claims)):
                thread = threading.Thread(target=self._serve, name=f"{THREAD_NAME}-fetch")
                thread.daemon = True
                thread.start()
                self._threads.append(thread)

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if claim := self._claims.pop(number, None):  # A Ctrl-C may have cut `want` short.
                self._room.release(claim)

    def close(self, deadline: float) -> bool:
        """Returns whether nothing writes to the memory any longer."""
        for claim in list(self._claims.values()):
            self._room.release(claim)
        return end_threads(self._threads, self._queue, deadline)

    def _serve(self) -> None:
        while task := self._queue.get():
            number, draw, claim = task
            fetched: Fetched = []
            remote.still_wanted.set(partial(getattr, claim, "wanted"))
            try:
                fetched = self._fetch(draw, claim) if claim.wanted else []
                self._failures = 0
            except Outage as error:
                fetched = Outage(str(error))  # Its traceback would keep buffers alive.
            except Exception as error:
                self._failures += claim.wanted
                if claim.wanted and self._failures == _FAILURES_WARNED_OF:
                    text = f"reading ahead keeps failing, so loading is slower: {summary(error)}"
                    self._warn(printable(redact(text)), UserWarning)
            self._room.fetched(claim)
            self._report(number, fetched)

    def _fetch(self, draw: Draw, claim: Claim) -> list[HeldFile]:
        storage, stamps, downloads = self._storage, dict[str, Stamp](), dict[str, int]()
        wanted: dict[str, _Wanted] = defaultdict(lambda: _Wanted([], []))
        for read in self._reads.of(draw):
            if not is_remote(url := read.place.path):
                continue
            if not read.place.member and storage.is_new(url):
                downloads[url] = self._usual_bytes or _FIRST_GUESS
                continue
            stamps[url] = storage.stamp(url)
            if read.is_cached and read.is_cached():
                continue
            if read.place.member:
                self._add_spans(read, read.place.member, wanted[url])
            elif not storage.has_downloaded(url):
                downloads[url] = stamps[url].size or 0
        size = sum(stop - start for own in wanted.values() for start, stop in own.pieces())
        if size > self._limits.share:
            wanted, size = {}, 0
        offset = self._room.take(claim, size + self._charge(sum(downloads.values())))
        if offset is None:
            return []
        offset += self._limits.start
        for url in downloads:
            self._download(url)
            stamps[url] = storage.stamp(url)
        pieces = defaultdict(list)
        for url, own in wanted.items():
            for start, stop in own.pieces():
                self._fill(url, stamps[url], piece := HeldRange(start, stop, offset), own)
                pieces[url].append(piece)
                offset += stop - start
        return [HeldFile(url, stamp, pieces[url]) for url, stamp in stamps.items()]

    def _download(self, url: str) -> None:
        with self._storage.open(url) as copy:
            # It rises at once and sinks slowly, as too little would overfill the cache.
            self._usual_bytes = max(copy.size, self._usual_bytes * 7 // 8)

    def _charge(self, downloaded: int) -> int:
        """Downloads take no memory, so a large one counts in full only against the cache."""
        of_cache = downloaded / (_SHARE_OF_CACHE * self._storage.cache.max_bytes + 1)
        return max(min(downloaded, self._limits.share // 2), int(of_cache * self._limits.budget))

    def _add_spans(self, read: Read, member: Member, wanted: _Wanted) -> None:
        """There are none if the tar is read from a copy in the cache."""
        if not (extent := self._storage.in_ranges(read.place.path)):
            return
        with extent:
            extent.block_bytes, extent.fetched = _PEEK_BYTES, wanted.peeked
            wanted.spans.extend(read.within(extent))
        if member.version != self._storage.version(read.place.path):  # They will be checked.
            wanted.spans.extend((each.member.header, each.member.stop) for each in member.sidecars)

    def _fill(self, url: str, stamp: Stamp, piece: HeldRange, wanted: _Wanted) -> None:
        shift = piece.offset - piece.start
        for start, data in wanted.peeked:
            if piece.start <= start < piece.stop:
                self._write(start + shift, 0, data)
        for start, stop in joined(wanted.spans):
            if piece.start <= start < piece.stop:
                self._copy(url, stamp, HeldRange(start, stop, start + shift))

    def _copy(self, url: str, stamp: Stamp, piece: HeldRange) -> None:
        write = partial(self._write, piece.offset)
        try:
            remote.copy(
                url, stamp, piece.start, piece.stop - piece.start, write, self._storage.patience
            )
        except (remote.Changed, remote.RangesIgnored):
            if self._storage.stamp(url) == stamp:  # Else another thread has seen it already.
                self._storage.refresh(url, is_shard=True)
            raise

    def _write(self, offset: int, done: int, data: bytes) -> None:
        if os.pwrite(self._memory.fileno(), data, offset + done) < len(data):
            raise MemoryError
