"""The byte budget of the read-ahead, as places in one file."""

import bisect
import threading
from collections import deque
from dataclasses import dataclass, field


@dataclass(eq=False)
class Claim:
    """One sample's. Its room is free again once its fetch has ended and it is no longer wanted."""

    size: int | None = None
    start: int | None = None
    fetching: bool = True
    wanted: bool = True
    answered: threading.Event = field(default_factory=threading.Event)


class ByteBudget:
    """Samples get room in the order of their use, so a late one never keeps an early one out."""

    def __init__(self, size: int) -> None:
        self.size, self._lock = size, threading.Lock()
        self._waiting: deque[Claim] = deque()
        self._taken: list[tuple[int, int]] = []

    def queue(self) -> Claim:
        with self._lock:
            self._waiting.append(claim := Claim())
        return claim

    def take(self, claim: Claim, size: int) -> int | None:
        """Wait for room, and return where it starts. None if the sample is no longer wanted."""
        with self._lock:
            claim.size = min(size, self.size)
            self._grant()
        claim.answered.wait()
        return claim.start if claim.wanted else None

    def fetched(self, claim: Claim) -> None:
        with self._lock:
            claim.fetching = False
            self._settle(claim)

    def release(self, claim: Claim) -> None:
        with self._lock:
            claim.wanted = False
            self._settle(claim)
        claim.answered.set()

    def _settle(self, claim: Claim) -> None:
        if claim.start is not None and claim.size and not (claim.fetching or claim.wanted):
            self._taken.remove((claim.start, claim.start + claim.size))
            claim.start = None
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            claim = self._waiting[0]
            if claim.fetching and claim.wanted:
                if claim.size is None or (start := self._gap(claim.size)) is None:
                    return
                claim.start = start
                if claim.size:
                    bisect.insort(self._taken, (start, start + claim.size))
                claim.answered.set()
            self._waiting.popleft()

    def _gap(self, size: int) -> int | None:
        """The lowest that fits, so that the file takes no more memory than was ever in use."""
        free_from = 0
        for start, stop in self._taken:
            if start - free_from >= size:
                break
            free_from = stop
        return free_from if free_from + size <= self.size else None
