"""A long run of tasks, spread over the cores once it has proven to be long.

Whatever the other processes fail at is done again in the calling one, so errors have one author.
"""

import pickle
import select
import socket
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from python_ops.errors import summary
from python_ops.workers import libc
from python_ops.workers.channel import Channel
from python_ops.workers.interpreter import Interpreter
from python_ops.workers.pickling import dumps

Task = TypeVar("Task")
Result = TypeVar("Result")

_ALONE_SECONDS = 0.3
"""The CPU time that is spent before any process is started: about what one takes to start."""
_MOST_PROCESSES = 8
"""The calling process could not feed more."""
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}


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
        with _failing("the work cannot be given to another"):
            program = dumps(work)
            processes = [_Process(program, opened) for _ in range(count)]
        while not all(process.has_answered() for process in processes):
            if (task := next(tasks, None)) is None:
                return
            yield work(task)
        for process in processes:
            process.receive()  # that it is ready
        busy: deque[_Process] = deque()
        for task in tasks:
            unanswered.append(task)
            request = pickle.dumps(task)
            process = processes.pop() if processes else busy.popleft()
            answer = process.receive() if len(unanswered) > count else None
            process.send(request)  # First, so that it works while its answer is used.
            busy.append(process)
            if answer is not None:
                unanswered.popleft()
                yield pickle.loads(answer)
        for process in busy:
            answer = process.receive()
            unanswered.popleft()
            yield pickle.loads(answer)


@contextmanager
def _failing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pickling runs the user's code, which may raise anything.
        raise _Failed(f"{what} ({summary(error).rstrip(':')})") from None


class _Process:
    """It ends when `opened` is closed, and also with the thread that started it."""

    def __init__(self, program: bytes, opened: ExitStack) -> None:
        ours, theirs = socket.socketpair()
        self._channel = Channel(opened.enter_context(ours))
        with theirs:
            descriptor = theirs.fileno()
            process = Interpreter(__name__, (descriptor,), [descriptor], _ENVIRONMENT)
        opened.callback(process.wait)
        opened.callback(process.kill)
        self._poll = select.poll()
        self._poll.register(ours, select.POLLIN)
        self._channel.send(program)

    def has_answered(self) -> bool:
        return bool(self._poll.poll(0))

    def send(self, request: bytes) -> None:
        with _failing("another process has ended"):
            self._channel.send(request)

    def receive(self) -> memoryview:
        with _failing("another process has ended"):
            return self._channel.receive()


def main(connection: int) -> None:
    """The program of the other processes."""
    libc.end_with_parent()
    channel = Channel(socket.socket(fileno=connection))
    with suppress(Exception):  # The caller does the task again, and so meets the same error.
        work = pickle.loads(channel.receive())
        channel.send(b"")
        while True:
            channel.send(pickle.dumps(work(pickle.loads(channel.receive()))))
