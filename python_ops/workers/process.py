"""A worker process, as the training process sees it. `serve.py` is the other end."""

import math
import mmap
import pickle
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from python_ops.errors import NotPortable
from python_ops.plan.steps import Draw
from python_ops.samples.sample import Sample
from python_ops.storage.held import Held
from python_ops.storage.remote.hosts import HostNews
from python_ops.workers.arena import Block
from python_ops.workers.forks import Child, memory_file
from python_ops.workers.serve import Errors, Status

# What a damaged file can do to a decoder. Other signals come from the machine or its users.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)

Warn = Callable[[str, type[Warning]], None]


class WorkerDied(Exception):
    """The message says how the process ended, and `at_work` whether it had taken the request."""

    def __init__(self, status: int, at_work: bool) -> None:
        how = f"exit status {status}"
        if status < 0:
            hint = ", which usually means that memory ran out" * (-status == signal.SIGKILL)
            how = f"signal {-status} ({signal.strsignal(-status)}){hint}"
        super().__init__(how)
        self.at_work, self.crashed = at_work, -status in _CRASHES


class WorkerTraceback(Exception):
    """Shows, as the cause of an error, where in a worker process it was raised."""


@dataclass(slots=True)
class Reply:
    """Samples that are still pickled. A batch's are unpickled together, while that code is in the
    CPU's cache, which holds the GIL for less."""

    draws: Sequence[Draw]
    pickled: bytes
    large: list[tuple[int, str, np.ndarray]]

    def __iter__(self) -> Iterator[Sample]:
        samples: list[Sample] = []
        every, draws, views_left = [], iter(self.draws), 0
        for fields, small, views, *notes in pickle.loads(self.pickled):
            for name, shape, dtype, content in small:
                fields[name] = np.ndarray(shape, dtype, content)
            if views_left:
                every.append(Sample(samples[-1].draw, fields, *notes))
                samples[-1].views = [*samples[-1].views, every[-1]]
                views_left -= 1
            else:
                every.append(Sample(next(draws), fields, *notes))
                samples.append(every[-1])
                views_left = views
        for number, name, array in self.large:
            every[number].fields[name] = array
        return iter(samples)


class Loans:
    """The blocks of shared memory that a pool's samples are in. It sets what a worker may keep."""

    def __init__(self, workers: int) -> None:
        self.blocks: set[int] = set()
        self.per_sample = 0
        """The most blocks that one sample has taken, or one batch from a `collate_fn`."""
        self._workers, self._most = workers, 0

    def share(self) -> int:
        """Left alone, each worker would keep blocks for the most samples that it ever had on loan.
        Together that is far more than `prefetch` needs. But fresh pages are costly, so there is
        slack: a quarter more, or enough to cover for one worker that stalls. And there is always
        room for the few samples that even one worker has under way."""
        self._most = max(self._most, len(self.blocks))
        sharing = max(1, min(self._workers / 1.25, self._workers - 1))
        return max(math.ceil(self._most / sharing) + 1, 4 * self.per_sample)


class WorkerProcess:
    """As a `Runner`. One thread uses it, and any may `kill` it."""

    def __init__(self, start: Callable[[int], Child], loans: Loans, warn: Warn) -> None:
        """`start` is given the descriptor of its memory."""
        self._loans, self._warn, self._hosts = loans, warn, HostNews()
        self._blocks: dict[int, Block] = {}
        self._returned: deque[Block] = deque()
        """Blocks whose arrays have been dropped here, which the worker has yet to be told."""
        with ExitStack() as opened:
            self._memory = opened.enter_context(memory_file())
            self._memory.truncate(mmap.PAGESIZE)
            first_page = self._block(0, mmap.PAGESIZE).array((mmap.PAGESIZE,), "u1", id)
            self.status = Status.from_buffer(first_page.data)
            self._child = start(self._memory.fileno())
            opened.pop_all()

    def begin(self) -> None:
        """Returns once it is ready."""
        self._exchange(None)

    def load(self, draws: Sequence[Draw], given: Sequence[Any], held: Held) -> tuple[Reply, Errors]:
        plain = [(row, rng.key, lap) for row, rng, lap in draws]
        pickled, lent, sent = self._exchange("load", plain, given, held.files)
        large = [(number, name, self._borrow(*place)) for number, name, place in lent]
        self._loans.per_sample = max(self._loans.per_sample, len(lent) // max(1, len(draws)))
        good = [draw for place, draw in enumerate(draws) if place not in sent] if sent else draws
        return Reply(good, pickled, large), {place: _error(*each) for place, each in sent.items()}

    def collate(self, is_wanted: bool) -> Any:
        pickled, lent, error = self._exchange("collate", is_wanted)
        if error:
            raise _error(*error)
        self._loans.per_sample = max(self._loans.per_sample, len(lent))
        # A batch is the caller's, so it cannot stay in memory that the worker will reuse.
        return pickle.loads(pickled, buffers=[self._borrow(*place).copy() for place in lent])

    def kill(self) -> None:
        self._child.kill()

    def let_exit(self) -> None:
        """Have it exit by itself, and wait until it has, or has been killed."""
        with suppress(EOFError, OSError):
            self._child.channel.end_sending()
            while True:
                self._child.channel.receive()

    def close(self) -> None:
        self._child.close()
        self._memory.close()

    def _exchange(self, action: str | None, *request: object) -> Any:
        channel = self._child.channel
        try:
            if action:
                returned = [self._returned.popleft().offset for _ in range(len(self._returned))]
                news = returned, self._loans.share(), self._hosts.to_send()
                channel.send(pickle.dumps((action, request, *news)))
            message = channel.receive()
        except (EOFError, OSError) as error:
            # Only a process that had read the request leaves a plain end of file.
            raise WorkerDied(self._child.close(), at_work=isinstance(error, EOFError)) from None
        outcome, content, given_back, warned, hosts = pickle.loads(message)
        self._hosts.receive(hosts)
        for offset in given_back:
            self._blocks.pop(offset, None)
        for text, category in warned:
            self._warn(text, category)
        if outcome == "not portable":
            raise NotPortable(content)
        return content

    def _borrow(self, shape: tuple[int, ...], dtype: str, offset: int, size: int) -> np.ndarray:
        on_loan, returned = self._loans.blocks, self._returned

        def give_back(block: Block) -> None:
            on_loan.discard(block.address)
            returned.append(block)

        on_loan.add((block := self._block(offset, size)).address)
        return block.array(shape, dtype, give_back)

    def _block(self, offset: int, size: int) -> Block:
        if offset not in self._blocks:
            self._blocks[offset] = Block(size, self._memory.fileno(), offset)
            self._blocks[offset].hide_from_forks()
        return self._blocks[offset]


def _error(error: BaseException, traceback: str | None) -> BaseException:
    error.__cause__ = WorkerTraceback(f"\n{traceback}") if traceback else None
    return error
