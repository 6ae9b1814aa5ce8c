"""The read-ahead as the training process sees it: draws go in, and workers get tickets.

From the first remote file on, every draw goes to a `Fetcher`, and a worker waits for its sample's
ticket before it begins. Local files are left to the workers.
"""

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from python_ops.errors import Outage
from python_ops.plan.steps import Draw
from python_ops.read_ahead.fetcher import Fetched, Fetcher, Limits
from python_ops.read_ahead.process import FetcherProcess
from python_ops.read_ahead.reads import Reads
from python_ops.storage.held import NOTHING, Held
from python_ops.storage.paths import is_remote
from python_ops.workers.forks import ForkServer, memory_file
from python_ops.workers.process import Warn

_SAMPLES_AHEAD = 256
_LOOK_EVERY = 16
_MOST_REPLACED = 3


class Ticket:
    """For one draw, and one worker."""

    def __init__(self, owner: "ReadAhead", number: int, draw: Draw) -> None:
        self._owner, self.number, self.draw, self.ready = owner, number, draw, threading.Event()
        self.fetched: Fetched = []

    @contextmanager
    def redeemed(self) -> Iterator[Held]:
        """Waits for what is being fetched, which stays in place until the block ends."""
        has_waited = not self.ready.is_set()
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
    """Worker processes must be handed `memory`."""

    def __init__(self, reads: Reads, workers: int, server: ForkServer | None, warn: Warn) -> None:
        """Without a `server`, threads of this process fetch."""
        self._reads, self._workers, self._server, self._warn = reads, workers, server, warn
        self.memory: Any = memory_file()
        self._changing = threading.RLock()
        """Held while the fetcher is replaced, so that it hears of each ticket once."""
        self.unused: dict[int, Ticket] = {}
        self.in_use: set[Ticket] = set()
        self._numbers = itertools.count()
        self._fetcher: Fetcher | FetcherProcess | None = None
        self._ended = False
        self._passed: int | None = None
        """The draws since the last look for a remote file."""

    @property
    def samples(self) -> int:
        """How many to announce, beyond those that the workers have been given."""
        return _SAMPLES_AHEAD if self._fetcher and not self._ended else 0

    def announce(self, draws: Sequence[Draw]) -> list[Ticket]:
        """A ticket for each of the next draws, or none at all."""
        if not (self._fetcher or self._ended) and (url := self._remote_url(draws)):
            self._start_fetcher(Limits.of(url, self._workers))
        if not self._fetcher or self._ended:
            return []
        tickets = [Ticket(self, next(self._numbers), draw) for draw in draws]
        with self._changing:
            self.unused.update({ticket.number: ticket for ticket in tickets})
            self._fetcher.want([(ticket.number, ticket.draw) for ticket in tickets])
        if self._ended:  # meanwhile, on another thread
            self._wake_all()
        return tickets

    def release(self, numbers: list[int]) -> None:
        with self._changing:
            if numbers and (fetcher := self._fetcher):
                fetcher.release(numbers)

    def cancel(self) -> None:
        """Give up all that was announced, but for what workers are reading now."""
        dropped = [self.unused.pop(number, None) for number in list(self.unused)]
        for ticket in filter(None, dropped):
            ticket.ready.set()
        self.release([ticket.number for ticket in dropped if ticket])

    def close(self, deadline: float) -> None:
        with self._changing:
            self._ended = True
        self.cancel()
        fetcher, self._fetcher = self._fetcher, None
        # A thread that was left behind must not find another file under the same number.
        if (fetcher is None or fetcher.close(deadline)) and not self.in_use:
            self.memory.close()

    def _remote_url(self, draws: Sequence[Draw]) -> str | None:
        """All of the first batch is looked at. Later, one draw in many, as this takes time."""
        if self._passed is None:
            looked, self._passed = draws, 0
        elif self._passed + len(draws) >= _LOOK_EVERY:
            looked, self._passed = draws[:1], 0
        else:
            looked, self._passed = [], self._passed + len(draws)
        for draw in looked:
            with suppress(Exception):  # The worker will meet it too.
                for read in self._reads.of(draw):
                    if is_remote(read.place.path):
                        return read.place.path
        return None

    def _start_fetcher(self, limits: Limits) -> None:
        given = limits, self.memory, self._fetched, self._warn
        if self._server:
            with self._changing:
                self._fetcher = FetcherProcess(self._server, *given, partial(self._lost, limits))
        else:
            self._fetcher = Fetcher(self._reads, *given)

    def _fetched(self, number: int, fetched: Fetched) -> None:
        if ticket := self.unused.get(number):
            ticket.fetched = fetched
            ticket.ready.set()

    def _lost(self, limits: Limits, why: str) -> None:
        with self._changing:
            if self._ended:
                return
            if limits.start < _MOST_REPLACED * limits.budget:
                self._warn(f"the fetcher of remote files is replaced, as {why}", UserWarning)
                # What the old one has fetched may still be read, so the new one writes beyond it.
                self._start_fetcher(limits._replace(start=limits.start + limits.budget))
                waiting = [
                    ticket for ticket in list(self.unused.values()) if not ticket.ready.is_set()
                ]
                assert self._fetcher
                self._fetcher.want([(ticket.number, ticket.draw) for ticket in waiting])
                return
            self._ended = True
        self._warn(f"remote files are no longer read ahead, which is slower: {why}", UserWarning)
        self._wake_all()

    def _wake_all(self) -> None:
        for ticket in list(self.unused.values()):
            ticket.ready.set()
