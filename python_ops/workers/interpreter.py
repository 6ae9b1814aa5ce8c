"""A fresh interpreter that runs one of our modules.

It is no fork, so it is safe beside CUDA and threads, and it does not import the user's script.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from python_ops.workers import libc

_NICENESS = 5
# In a process group of its own, as Ctrl-C is the training process's to handle.
_BOOT = "import os, sys; os.setpgid(0, 0); sys.path[:] = sys.argv[1:]; import {0}; {0}.main{1}"


class Interpreter(subprocess.Popen):
    """Calls the module's `main` with `arguments`. It inherits `descriptors`."""

    def __init__(
        self,
        module: str,
        arguments: tuple[int | str, ...],
        descriptors: Sequence[int],
        variables: Mapping[str, str],
    ) -> None:
        super().__init__(
            [sys.executable, "-uc", _BOOT.format(module, arguments), *map(str, sys.path)],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            env={**os.environ, **variables},
        )

    def kill(self) -> None:
        """With any program that it has started, which may be the one that is stuck."""
        if self.returncode is None:
            for send in os.killpg, os.kill:  # Just after its start it has no group yet.
                with suppress(ProcessLookupError):
                    send(self.pid, signal.SIGKILL)


def settle() -> None:
    """In the new process: end with the thread that started it, and give way to training."""
    libc.end_with_parent()
    # Workers may fill every core. A thread of the training process should not then have to wait for
    # one, least of all while it holds the GIL. A sandbox may refuse this.
    with suppress(OSError):
        os.nice(_NICENESS)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
