"""Runs a generator in a process of its own, which may crash or hang without ending the run."""

import faulthandler
import gc
import math
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

T = TypeVar("T")


class Failed(Exception):
    pass


def isolated(
    work: Callable[[], Iterator[T]], seconds: float, start_method: str
) -> Generator[T, None, None]:
    """What `work` yields within `seconds`. Afterwards its process and its workers are killed."""
    if seconds <= 0:
        raise Failed("skipped: the deadline has passed")
    context: Any = multiprocessing.get_context(start_method)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(work, sender, seconds))
    end = time.monotonic() + seconds
    # A fork that collected this process's garbage could wait for threads that it does not have.
    gc.freeze()
    process.start()
    gc.unfreeze()
    try:
        while True:
            alive = process.is_alive()
            if receiver.poll(0.1):
                kind, value = receiver.recv()
                if kind == "done":
                    return
                if kind == "error":
                    raise Failed(value)
                yield value
            elif not alive:
                raise Failed(f"its process ended with status {process.exitcode}")
            elif time.monotonic() > end:
                os.kill(process.pid, signal.SIGALRM)  # It prints where its threads are stuck.
                process.join(0.5)
                raise Failed(f"timed out after {seconds:.3g} s")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # It may not have made its group yet.
        process.join(5)
        receiver.close()
        sender.close()


def _serve(work: Callable[[], Iterator[object]], sender: Connection, seconds: float) -> None:
    os.setsid()
    for number in signal.SIGALRM, signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, file=2, chain=True)
    signal.alarm(math.ceil(seconds) + 5)  # This ends it even if the parent has been killed.
    try:
        for value in work():
            sender.send(("value", value))
    except Exception as error:
        traceback.print_exc()
        sender.send(("error", f"{type(error).__name__}: {error}"[:2000]))
    else:
        sender.send(("done", None))
    signal.pause()
