"""The read-ahead as the training process sees it: draws go in, and workers get tickets.

Local files need only a hint to the kernel. From the first remote file on, every draw goes to a
`Fetcher`, and a worker waits for its sample's ticket before it begins.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from python_ops.errors import Outage
from python_ops.plan.steps import Draw
from python_ops.read_ahead.fetcher import Fetched, Fetcher, Limits
from python_ops.read_ahead.hints import Hinter
from python_ops.read_ahead.process import FetcherProcess
from python_ops.read_ahead.reads import Reads
from python_ops.storage.held import NOTHING, Held
from python_ops.storage.paths import is_remote
from python_ops.workers import libc
from python_ops.workers.latch import Latch
from python_ops.workers.process import Warn

_LOCAL_SAMPLES, _REMOTE_SAMPLES = 32, 256


class Ticket:
    """For one draw, and one worker."""

    def __init__(self, owner: "ReadAhead", number: int) -> None:
        self._owner, self.number, self.ready = owner, number, Latch()
        self.fetched: Fetched = []

    @contextmanager
    def redeemed(self) -> Iterator[Held]:
        """Waits for what is being fetched, which stays in place until the block ends."""
        has_waited = not self.ready.is_set
        self.ready.wait()
        owner = self._owner
        owner.in_use.add(self)
        # Whoever takes a ticket out of `unused` has to release it: this worker, or `cancel`.
        is_ours = owner.unused.pop(self.number, None) is not None
        try:
            if not isinstance(self.fetched, Outage):
                yield Held(owner.memory.fileno(), self.fetched) if is_ours else NOTHING
            elif has_waited:
                raise self.fetched
            else:  # That was some time ago, and the server may be back.
                yield NOTHING
        finally:
            owner.in_use.discard(self)
            owner.release([self.number] * is_ours)


class ReadAhead:
    """Worker processes must inherit `memory`."""

    def __init__(self, reads: Reads, workers: int, processes: bool, warn: Warn) -> None:
        self._reads, self._workers, self._processes, self._warn = reads, workers, processes, warn
        self.memory = open(libc.memory_file(), "r+b", buffering=0)  # noqa: SIM115
        self.unused: dict[int, Ticket] = {}
        self.in_use: set[Ticket] = set()
        self._numbers = itertools.count()
        self._hinter = Hinter(reads, _LOCAL_SAMPLES)
        self._fetcher: Fetcher | FetcherProcess | None = None
        self._begun = self._ended = False

    @property
    def samples(self) -> int:
        """How many to announce, beyond those that the workers have been given."""
        return _REMOTE_SAMPLES if self._fetcher else _LOCAL_SAMPLES

    def announce(self, draws: Sequence[Draw]) -> list[Ticket]:
        """A ticket for each of the next draws, or none at all."""
        if not (self._fetcher or self._ended) and (url := self._remote_url(draws)):
            self._start_fetcher(Limits.of(url, self._workers))
        if not self._fetcher or self._ended:
            self._hinter.add(draws)
            return []
        tickets = [Ticket(self, next(self._numbers)) for _ in draws]
        self.unused.update({ticket.number: ticket for ticket in tickets})
        self._fetcher.want([(t.number, draw) for t, draw in zip(tickets, draws, strict=True)])
        if self._ended:  # meanwhile, on another thread
            self._wake_all()
        return tickets

    def release(self, numbers: list[int]) -> None:
        if numbers and (fetcher := self._fetcher):
            fetcher.release(numbers)

    def cancel(self) -> None:
        """Give up all that was announced, but for what workers are reading now."""
        dropped = [self.unused.pop(number, None) for number in list(self.unused)]
        for ticket in filter(None, dropped):
            ticket.ready.set()
        self.release([ticket.number for ticket in dropped if ticket])

    def close(self, deadline: float) -> None:
        self._ended = True
        self.cancel()
        self._hinter.close(deadline)
        fetcher, self._fetcher = self._fetcher, None
        # A thread that was left behind must not find another file under the same number.
        if (fetcher is None or fetcher.close(deadline)) and not self.in_use:
            self.memory.close()

    def _remote_url(self, draws: Sequence[Draw]) -> str | None:
        """The first batch is looked at here, and the others by the thread that gives hints."""
        if self._begun:
            return self._hinter.remote_url
        self._begun = True
        for draw in draws:
            with suppress(Exception):  # The worker will meet it too.
                for read in self._reads.of(draw):
                    if is_remote(read.place.path):
                        return read.place.path
        return None

    def _start_fetcher(self, limits: Limits) -> None:
        given = self._reads, limits, self.memory, self._fetched, self._warn
        if self._processes:
            with suppress(Exception):  # The workers have told what cannot be pickled.
                self._fetcher = FetcherProcess(*given, self._lost)
        self._fetcher = self._fetcher or Fetcher(*given)

    def _fetched(self, number: int, fetched: Fetched) -> None:
        if ticket := self.unused.get(number):
            ticket.fetched = fetched
            ticket.ready.set()

    def _lost(self, why: str) -> None:
        self._ended = True
        self._warn(f"remote files are no longer read ahead, which is slower: {why}", UserWarning)
        self._wake_all()

    def _wake_all(self) -> None:
        for ticket in list(self.unused.values()):
            ticket.ready.set()
