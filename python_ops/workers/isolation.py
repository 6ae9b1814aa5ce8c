"""What a fork must change, so that it and the training process cannot disturb each other."""

import fcntl
import gc
import multiprocessing.util
import os
import signal
import socket
import stat
import sys
import termios
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import threadpoolctl

from python_ops.workers import libc

_NICENESS = 5
_ONE_THREAD = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "TOKENIZERS_PARALLELISM": "false",
}
_never_finalized: list[object] = []
_decoys: list[tuple[int, int]] = []
"""The decoy's descriptor, and that of its other end."""


def leave_parent(own_descriptor: int, for_user_code: bool) -> None:
    """In the fork server, at once."""
    os.setpgid(0, 0)  # Ctrl-C is the training process's to handle.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number == signal.SIGCHLD:
            signal.signal(number, signal.SIG_DFL)
    # The parent's objects are never cleaned up here. That could free its CUDA memory, close its
    # connections or delete its folders, and a collection would also copy all their pages.
    gc.freeze()
    finalizers = weakref.finalize._registry  # type: ignore[attr-defined]
    _never_finalized.append(finalizers.copy())
    finalizers.clear()
    _reopen_files()
    _shut_off_connections(own_descriptor, for_user_code)
    if for_user_code:  # As in a `multiprocessing.Process`, queues and managers' proxies start anew.
        multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]


def has_used_parents_connection() -> bool:
    """Whether a child of this fork server has read or written one, even if it hid the failure."""
    return any(_unread(listener) or not _unread(decoy) for decoy, listener in _decoys)


def use_one_thread() -> None:
    """Each worker has one core. And OpenMP would wait for threads that a fork does not have."""
    os.environ.update(_ONE_THREAD)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    with suppress(Exception):  # It probes libraries that we know nothing of.
        threadpoolctl.threadpool_limits(1)


def settle_child() -> None:
    """In each child of the fork server."""
    libc.end_with_parent()
    libc.keep_freed_memory()
    _reopen_files()
    # Workers may fill every core. A thread of the training process should not then have to wait for
    # one, least of all while it holds the GIL. A sandbox may refuse this.
    with suppress(OSError):
        os.nice(_NICENESS)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def flush_output() -> None:
    """Before a fork, or both would print what is buffered; and in a child, which never exits."""
    for stream in sys.stdout, sys.stderr:
        with suppress(AttributeError, OSError, ValueError):  # It may be None, or closed.
            stream.flush()


def flush_queues() -> None:
    """As a child ends. A thread may still be sending what it has put in a `multiprocessing.Queue`.
    This runs only what the child itself has registered."""
    multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]


def _descriptors() -> Iterator[tuple[int, os.stat_result]]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # One was that of the listing.
            yield descriptor, os.fstat(descriptor)


def _reopen_files() -> None:
    """Forks share the position in each open file, and its lock. So one worker's `seek` would move
    another's `read`. Files that are only written, and the program's output, stay shared."""
    found: dict[int, Any] = dict(_descriptors())
    outputs = [found[number] for number in (1, 2) if number in found]
    for descriptor, status in found.items():
        if not stat.S_ISREG(status.st_mode) or any(os.path.samestat(status, o) for o in outputs):
            continue
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT)
        if flags & os.O_ACCMODE != os.O_WRONLY or flags & os.O_APPEND:
            with suppress(OSError):
                position = os.lseek(descriptor, 0, os.SEEK_CUR)
                _replace(descriptor, os.open(f"/proc/self/fd/{descriptor}", flags))
                os.lseek(descriptor, position, os.SEEK_SET)


def _shut_off_connections(own_descriptor: int, for_user_code: bool) -> None:
    """Workers that shared a socket, or a program's pipes, would read each other's answers. And one
    that stayed open here would keep its other end waiting. So each gives way to a decoy, which has
    one byte to read and keeps what is written, so that either shows. So does the event loop.

    The user's code keeps a pipe whose two ends are both here, as that of a `multiprocessing.Queue`.
    """
    _replace(0, os.open(os.devnull, os.O_RDONLY))
    found = [(n, status) for n, status in list(_descriptors()) if n > 2 and n != own_descriptor]
    pipes = {n: status.st_ino for n, status in found if stat.S_ISFIFO(status.st_mode)}
    ends = {(pipe, fcntl.fcntl(n, fcntl.F_GETFL) & os.O_ACCMODE) for n, pipe in pipes.items()}
    decoy, listener = socket.socketpair()
    decoy.setblocking(False)
    listener.send(b"\0")
    listener.shutdown(socket.SHUT_WR)
    for descriptor, status in found:
        is_queue = {(status.st_ino, os.O_RDONLY), (status.st_ino, os.O_WRONLY)} <= ends
        is_pipe = descriptor in pipes and not (for_user_code and is_queue)
        is_event_loop = os.readlink(f"/proc/self/fd/{descriptor}") == "anon_inode:[eventpoll]"
        if is_pipe or is_event_loop or stat.S_ISSOCK(status.st_mode):
            _replace(descriptor, os.dup(decoy.fileno()))
    _decoys.append((decoy.detach(), listener.detach()))


def _unread(descriptor: int) -> bool:
    return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))


def _replace(descriptor: int, new: int) -> None:
    if new != descriptor:
        os.dup2(new, descriptor, os.get_inheritable(descriptor))
        os.close(new)
