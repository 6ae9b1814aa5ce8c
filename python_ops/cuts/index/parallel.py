"""A long run of tasks, spread over the cores once it has proven to be long.

Whatever the other processes fail at is done again in the calling one, which alone reports errors.
"""

import pickle
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import TypeVar

from python_ops.errors import summary
from python_ops.workers.channel import Channel
from python_ops.workers.forks import ForkServer

Task = TypeVar("Task")
Result = TypeVar("Result")

_ALONE_SECONDS = 0.3
"""The CPU time that is spent before any process is started, so that a short run starts none."""
_MOST_PROCESSES = 8
"""The calling process could not feed more."""


class _Failed(Exception):
    """The processes cannot do the work, which says nothing about the work itself."""


def map_on_cores(
    work: Callable[[Task], Result], tasks: Iterable[Task], cores: int
) -> Generator[Result, None, None]:
    """As `map`, for a `work` without side effects. Closing the generator ends the processes."""
    tasks, until = iter(tasks), time.thread_time() + _ALONE_SECONDS
    for task in tasks:
        yield work(task)
        if cores > 1 and time.thread_time() > until:
            break
    else:
        return
    unanswered: deque[Task] = deque()
    try:
        yield from _in_processes(work, tasks, min(cores, _MOST_PROCESSES), unanswered)
    except _Failed as failure:
        cause = str(failure)
    else:
        return
    yield from map(work, unanswered)
    warnings.warn(f"indexing goes on in one process, which is slower: {cause}", stacklevel=2)
    yield from map(work, tasks)


def _in_processes(
    work: Callable[[Task], Result], tasks: Iterator[Task], count: int, unanswered: deque[Task]
) -> Iterator[Result]:
    """The processes take one task each in turn, so their results come in order."""
    with ExitStack() as opened:
        idle, busy = list[Channel](), deque[Channel]()
        with _failing("no other process can be started"):
            server = opened.enter_context(closing(ForkServer({"index": partial(_serve, work)})))
            for _ in range(count):
                idle.append(opened.enter_context(closing(server.start("index"))).channel)
        for task in tasks:
            unanswered.append(task)
            request, channel = pickle.dumps(task), idle.pop() if idle else busy.popleft()
            with _failing("another process has ended"):
                answer = channel.receive() if len(unanswered) > count else None
                channel.send(request)  # First, so that it works while its answer is used.
            busy.append(channel)
            if answer is not None:
                unanswered.popleft()
                yield pickle.loads(answer)
        for channel in busy:
            with _failing("another process has ended"):
                answer = channel.receive()
            unanswered.popleft()
            yield pickle.loads(answer)


@contextmanager
def _failing(what: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError) as error:
        raise _Failed(f"{what} ({summary(error).rstrip(':')})") from None


def _serve(work: Callable[[Task], Result], channel: Channel, _: list[int]) -> None:
    with suppress(Exception):  # The caller does the task again, and so meets the same error.
        while True:
            channel.send(pickle.dumps(work(pickle.loads(channel.receive()))))
