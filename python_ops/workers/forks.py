"""The one way in which child processes are made: workers, the fetcher and the indexer.

They are forks, as a `DataLoader`'s workers are, so they see the user's objects, modules and open
files as they are, and need no `__main__` guard. The training process forks once, into a
`ForkServer`, and that forks the children. So training pays for one fork however many workers there
are, and a child that replaces a dead one starts from the same snapshot.
"""

import array
import io
import os
import pickle
import select
import signal
import socket
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from python_ops.workers import isolation, libc
from python_ops.workers.channel import Channel

Program = Callable[..., object]
"""It is called with its `Channel`, the list of its descriptors, and its arguments."""

_MESSAGE_BYTES, _MOST_DESCRIPTORS = 4096, 4

_private: "weakref.WeakSet[socket.socket | io.FileIO]" = weakref.WeakSet()
"""What every fork of this process closes, whoever makes it. A socket that lived on there would hide
that its other end has died, and a memory file would keep its memory."""
_forking = threading.RLock()
"""Held during a fork, and from opening something private until it is listed."""


def _close_private() -> None:
    _forking.release()
    while _private:
        _private.pop().close()


os.register_at_fork(
    before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_close_private
)


def memory_file() -> io.FileIO:
    """A file in memory, which a child has only if it is handed the descriptor."""
    with _forking:
        _private.add(file := io.FileIO(libc.memory_file(), "r+"))
    return file


def _socket_pair(kind: int) -> tuple[socket.socket, socket.socket]:
    with _forking:
        _private.update(ends := socket.socketpair(type=kind))
    for end in ends:
        end.settimeout(None)
    return ends


class Child:
    """One thread uses it, and any may `kill` it."""

    def __init__(self, pid: int, channel: Channel, reap: Callable[[], int]) -> None:
        self.channel, self._pid, self._reap = channel, pid, reap
        self._status: int | None = None

    def kill(self) -> None:
        """With any program that it has started, which may be the one that is stuck."""
        if self._status is None:
            with suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)

    def close(self) -> int:
        """Kill it, if it still runs. Returns its exit status, or its signal's negative number."""
        if self._status is None:
            self.kill()
            self._status = -signal.SIGKILL  # Once it is reaped, its number may be another's.
            self._status = self._reap()
            self.channel.close()
        return self._status


class ForkServer:
    """A snapshot of this process, taken now, from which any thread can start `programs`."""

    def __init__(self, programs: Mapping[str, Program], for_user_code: bool = False) -> None:
        self._programs, self._for_user_code = programs, for_user_code
        self._lock, self._pid, self._is_closed = threading.Lock(), 0, False
        self._fork()

    def start(self, name: str, descriptors: Sequence[int] = (), *arguments: object) -> Child:
        """Raises `OSError` if no process can be made."""
        ours, theirs = _socket_pair(socket.SOCK_STREAM)
        request = ("start", name, arguments), [theirs.fileno(), *descriptors]
        try:
            with self._lock, theirs:
                try:
                    pid = self._ask(*request)
                except ConnectionError:  # The server was killed, and its children with it.
                    if self._is_closed:
                        raise
                    self._end()
                    self._fork()
                    pid = self._ask(*request)
                control = self._control
        except BaseException:
            ours.close()
            raise

        def reap() -> int:
            with self._lock, suppress(OSError):
                if control is self._control:
                    return self._ask(("reap", pid), [])
            return -signal.SIGKILL

        return Child(pid, Channel(ours), reap)

    def close(self) -> None:
        """Any children that are left end too."""
        with self._lock:
            self._is_closed = True
            self._end()

    def _fork(self) -> None:
        self._control, theirs = _socket_pair(socket.SOCK_SEQPACKET)
        parent = os.getpid()
        isolation.flush_output()
        with theirs, _forking:
            _private.discard(theirs)
            self._pid = os.fork()
            if not self._pid:
                kept = theirs.detach()  # Leaving this block would close it.
        if not self._pid:
            _run(lambda: self._serve(socket.socket(fileno=kept), parent))
        try:
            self._control.recv(1)  # The snapshot is now apart from this process's open files.
        except BaseException:
            self._end()
            raise

    def _end(self) -> None:
        self._control.close()
        pid, self._pid = self._pid, 0
        if pid:
            with suppress(ProcessLookupError, ChildProcessError):  # The program may reap all.
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _ask(self, request: tuple, descriptors: list[int]) -> int:
        if not self._pid:
            raise ConnectionError("the fork server has ended")
        # Not `socket.send_fds`, which drops its flags.
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        self._control.sendmsg([pickle.dumps(request)], rights, socket.MSG_NOSIGNAL)
        if not (answer := self._control.recv(_MESSAGE_BYTES)):
            raise ConnectionError("the fork server has ended")
        if isinstance(result := pickle.loads(answer), OSError):
            raise result
        return result

    # In the server

    def _serve(self, control: socket.socket, parent: int) -> None:
        isolation.leave_parent(control.fileno(), self._for_user_code)
        _private.add(control)
        control.settimeout(None)
        control.send(b".")
        isolation.use_one_thread()
        poll = select.poll()
        poll.register(control, select.POLLIN)
        while os.getppid() == parent:  # A fork that Python did not make may hold the socket open.
            if not poll.poll(1000):
                continue
            message, descriptors, *_ = socket.recv_fds(control, _MESSAGE_BYTES, _MOST_DESCRIPTORS)
            if not message:
                return
            action, *details = pickle.loads(message)
            try:
                answer: Any = (
                    self._start(descriptors, *details) if action == "start" else _reap(*details)
                )
            except OSError as error:
                answer = error
            for descriptor in descriptors:
                os.close(descriptor)
            control.send(pickle.dumps(answer))

    def _start(self, descriptors: list[int], name: str, arguments: tuple) -> int:
        server = os.getpid()

        def child() -> None:
            isolation.settle_child()
            if os.getppid() == server:
                _private.add(connection := socket.socket(fileno=descriptors[0]))
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                self._programs[name](Channel(connection), descriptors[1:], *arguments)

        if not (pid := os.fork()):
            _run(child)
        os.setpgid(pid, pid)
        return pid


def _reap(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _run(program: Callable[[], object]) -> NoReturn:
    """A fork must never return into its parent's code, nor run that one's exit handlers."""
    status = 1
    try:
        with suppress(EOFError, ConnectionError, KeyboardInterrupt):
            program()
        status = 0
    except BaseException:
        traceback.print_exc(file=sys.stderr)
    finally:
        os._exit(status)
