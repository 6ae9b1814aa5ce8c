"""Waiting for a server that throttles or fails, and giving up on one that refuses."""

import random
import sys
import time
import warnings
from collections.abc import Callable
from typing import TypeVar

from python_ops.errors import (
    Outage,
    StorageError,
    Unreachable,
    printable,
    raise_machine_fault,
    redact,
)
from python_ops.storage.remote import hosts
from python_ops.storage.remote.cancellation import pause
from python_ops.storage.remote.failures import Failure, diagnose
from python_ops.storage.remote.protocols import UnknownProtocol, transport_for
from python_ops.storage.remote.transport import Transport

T = TypeVar("T")

PATIENCE_SECONDS = 600.0
"""How long a server is waited for, unless the loader has a `timeout`."""
IDLE_SECONDS = 60.0
"""How long a server may send nothing before a try has failed."""
BACKOFF_SECONDS = (0.1, 0.3, 0.9, 2.7, 6.0, 10.0)
"""The pauses between tries. The last one repeats."""
_WARN_SECONDS = 60.0
# A host that has never answered may have lost one connection, so it gets a few quick tries.
_QUICK_TRIES, _QUICK_SECONDS = 3, 10.0
_jitter = random.SystemRandom()


class LocalFailure(Exception):
    """Carries a failure on our side of a transfer, which is not to be tried again."""


def with_retries(
    url: str, patience: float, attempt: Callable[[Transport], T], progress: Callable[[], int] = int
) -> T:
    """What `attempt` returns. A try that takes `progress` further starts the wait afresh.

    Raises:
        Unreachable: The server has no such file.
        StorageError: The server refuses, or has never answered.
        Outage: The server has been failing for `patience` seconds.
    """
    outer, wait = sys.exc_info()[1], None
    while True:
        before, began = progress(), time.monotonic()
        try:
            result = attempt(transport_for(url, min(IDLE_SECONDS, patience)))
        except (Unreachable, StorageError, UnknownProtocol):
            raise
        except LocalFailure as carrier:
            raise carrier.args[0] from None
        except Exception as error:
            raise_machine_fault(error, outer)
            failure = diagnose(error)
        else:
            hosts.note_answer(hosts.host_of(url))
            return result
        # Outside the handler, so that nothing is chained: its message may hold credentials.
        if wait is None or progress() > before:
            wait = _Wait(url, patience)
        wait.after(failure, time.monotonic() - began)


class _Wait:
    """The failed tries of one request."""

    def __init__(self, url: str, patience: float) -> None:
        self._url, self._host, self._patience = url, hosts.host_of(url), patience
        self._waited, self._tries, self._has_warned = 0.0, 0, False

    def after(self, failure: Failure, took: float) -> None:
        """Returns when it is time for the next try, and raises if there is to be none."""
        if failure.status:
            hosts.note_answer(self._host)
        if failure.verdict == "missing":
            raise Unreachable(f"cannot be read: {failure.reason}")
        if failure.verdict == "refused":
            raise StorageError(self._message(failure.reason))
        self._tries += 1
        if not hosts.has_answered(self._host):
            message = self._message(f"{self._host} has never answered: {failure.reason}")
            if took > _QUICK_SECONDS:
                raise Outage(message)
            if self._tries >= _QUICK_TRIES:
                raise StorageError(message)
        # Not by the clock, which also runs while the job is suspended.
        self._waited += min(took, IDLE_SECONDS, self._patience) * (self._tries > 1)
        waited = self._waited
        left = self._patience - waited
        if left <= failure.retry_after:
            asks = f", and asks for {failure.retry_after:.0f} s more" * bool(failure.retry_after)
            ending = f"The server has been failing for {waited:.0f} s{asks}"
            advice = "To wait longer, raise timeout"
            raise Outage(self._message(f"{failure.reason}. {ending}. {advice}"))
        backoff = BACKOFF_SECONDS[min(self._tries, len(BACKOFF_SECONDS)) - 1]
        # The jitter keeps ranks and threads from all coming back at once.
        seconds = min(failure.retry_after + backoff * _jitter.uniform(0.5, 1.0), left)
        if not self._has_warned and waited + seconds >= min(_WARN_SECONDS, self._patience / 10):
            self._has_warned = True
            # It names no file, so that the repeats of other requests are dropped.
            cause = f"HTTP status {failure.status}" if failure.status else failure.reason
            text = f"waiting up to {self._patience:.3g} s for {self._host}, which fails: {cause}"
            warnings.warn(printable(text), stacklevel=1)
        pause(seconds)
        self._waited += seconds

    def _message(self, reason: str) -> str:
        return printable(redact(f"{self._url} cannot be read: {reason}"))
