"""The two threads beside a contender: a matrix product, and a watch on GPU memory."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch

_SHAPES = {"cuda": (8192, torch.bfloat16), "cpu": (256, torch.float32)}
_GROUP, _GROUPS_QUEUED = 4, 4
_SAMPLE_SECONDS = 0.02


class Product:
    """Stands in for a model: it multiplies in the loader's process, on a stream of its own."""

    def __init__(self, device: str) -> None:
        side, dtype = _SHAPES[device]
        self._left, self._right, self._out = torch.randn(3, side, side, dtype=dtype, device=device)
        self._stream = torch.cuda.Stream() if device == "cuda" else None
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
        self._thread, self._stop = ThreadPoolExecutor(1), threading.Event()
        self._work: Future[None] | None = None
        self._operations, self._finished = 2 * side**3, 0

    @contextmanager
    def running(self) -> Iterator[None]:
        self._stop.clear()
        self._work = self._thread.submit(self._on_cpu if self._stream is None else self._on_gpu)
        try:
            self.wait_past(self.teraflop())
            yield
        finally:
            self._stop.set()
            self._work.result()

    def teraflop(self) -> float:
        """The work that has been finished so far."""
        return self._finished * self._operations / 1e12

    def wait_past(self, teraflop: float) -> None:
        while self.teraflop() <= teraflop:
            if self._work and self._work.done():
                self._work.result()  # It can only have ended with an error.
            time.sleep(0.001)

    def _multiply(self) -> None:
        for _ in range(_GROUP):
            torch.mm(self._left, self._right, out=self._out)

    def _on_cpu(self) -> None:
        while not self._stop.is_set():
            self._multiply()
            self._finished += _GROUP

    def _on_gpu(self) -> None:
        """Keeps work queued, so that a short wait for the GIL does not leave the GPU idle."""
        queued: deque[torch.cuda.Event] = deque()
        with torch.cuda.stream(self._stream):
            while queued or not self._stop.is_set():
                while len(queued) < _GROUPS_QUEUED and not self._stop.is_set():
                    self._multiply()
                    queued.append(torch.cuda.Event(blocking=True))  # Waiting takes no core.
                    queued[-1].record()
                if queued:
                    queued.popleft().synchronize()
                    self._finished += _GROUP


class PeakMemory:
    """The most GPU memory in use since this was made, beyond what was in use then.

    It asks the driver, so it counts DALI's pool and NVDEC's surfaces as well as torch's tensors,
    and also whatever other processes take meanwhile.
    """

    def __init__(self, device: str) -> None:
        self._cuda = device == "cuda"
        if self._cuda:
            self._first_free = self._least_free = torch.cuda.mem_get_info()[0]
            threading.Thread(target=self._watch, daemon=True).start()

    def bytes(self) -> int | None:
        if not self._cuda:
            return None
        return self._first_free - min(self._least_free, torch.cuda.mem_get_info()[0])

    def _watch(self) -> None:
        while True:
            self._least_free = min(self._least_free, torch.cuda.mem_get_info()[0])
            time.sleep(_SAMPLE_SECONDS)
