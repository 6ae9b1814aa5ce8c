"""Time-outs that do not count the time for which a job was suspended."""

import time
from collections.abc import Callable

_SLICE_SECONDS = 0.25  # A signal that went to another thread, such as Ctrl-C, is seen this soon.


def wait_awake(wait: Callable[[float], bool], seconds: float) -> bool:
    """As `wait(seconds)`. Where a slice of that takes far longer than asked, as after Ctrl-Z or a
    scheduler's suspension, the excess does not count."""
    while seconds > 0:
        began, step = time.monotonic(), min(seconds, _SLICE_SECONDS)
        if wait(step):
            return True
        took = time.monotonic() - began
        seconds -= took if took < step + _SLICE_SECONDS else 0
    return False
