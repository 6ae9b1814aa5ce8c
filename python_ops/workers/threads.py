"""What the threads of a loader have in common."""

import threading
import time
from collections.abc import Sequence
from queue import SimpleQueue

THREAD_NAME = "dali-pipelines"
"""The names of all our threads begin with this."""


def end_threads(threads: Sequence[threading.Thread], queue: SimpleQueue, deadline: float) -> bool:
    """Each ends when it takes None from the queue. Returns whether all have, by the deadline."""
    for _ in threads:
        queue.put(None)
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)
