"""All of the engine that only a GPU can run: page-locking, a stream of our own, and events.

The training thread never waits for the GPU here. A batch's uploads and operators are queued on our
stream and an event is recorded behind them; the caller's stream is then made to wait for the event.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import partial
from typing import Any

import numpy as np
import torch

from dali_pipelines.engine.pipeline import Feeds, Pipeline
from python_ops.workers.arena import Block, block_of
from python_ops.workers.process import Warn

_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE
_LOCK_UNIT = 64 * 1024


class _Driver:
    """CUDA's driver API. A refusal through its runtime API would fail torch's next kernel too."""

    def __init__(self, index: int) -> None:
        self._library, self._context, device = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_int()
        self._call("cuInit", c_uint(0))
        self._call("cuDeviceGet", byref(device), c_int(index))
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)  # torch's and DALI's

    def register(self, address: int, size: int) -> None:
        self._in_context(
            "cuMemHostRegister_v2", c_void_p(address), c_size_t(size), c_uint(_PORTABLE)
        )

    def unregister(self, address: int) -> None:
        self._in_context("cuMemHostUnregister", c_void_p(address))

    def _in_context(self, name: str, *arguments: object) -> None:
        self._call("cuCtxPushCurrent_v2", self._context)  # A block may be dropped on any thread.
        try:
            self._call(name, *arguments)
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            self._library.cuGetErrorName(c_int(status), byref(text := c_char_p()))
            raise OSError(f"{name} gave {text.value.decode() if text.value else status}")


class PageLocker:
    """Locks the blocks that samples arrive in. They are reused, so that is soon done for good."""

    def __init__(self, index: int, warn: Warn) -> None:
        self._index, self._warn = index, warn
        self._driver: _Driver | None = None
        self.refused = False

    def lock(self, array: np.ndarray) -> bool:
        """Returns whether the array is page-locked. A small one, which has no block, is not."""
        block = block_of(array)
        if block and block.locked < block.touched and not self.refused:
            self._lock(block)
        return block is not None and block.locked >= block.touched

    def _lock(self, block: Block) -> None:
        # A quarter more than is in use, as locking is slow and the next sample may be larger.
        size = min(block.size, (block.touched * 5 // 4 // _LOCK_UNIT + 1) * _LOCK_UNIT)
        try:
            self._driver = self._driver or _Driver(self._index)
            unlock, block.unlock, block.locked = block.unlock, None, 0
            if unlock:
                unlock()
            self._driver.register(block.address, size)
        except OSError as error:
            self.refused = True
            self._warn(
                f"uploading from pageable memory, which is slower, as it cannot be locked: {error}",
                UserWarning,
            )
            return
        block.hide_from_forks()  # A copy on write would leave the GPU reading the old pages.
        block.locked, block.unlock = size, partial(self._driver.unregister, block.address)


class Uploader:
    """One thread makes the batches, one at a time. `hand_over` is for the caller's thread."""

    def __init__(self, device: torch.device, warn: Warn) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self.locker = PageLocker(device.index, warn)
        self._last: torch.cuda.Event | None = None
        self._in_use: list[object] = []
        """What the GPU may still be reading for the last batch: its samples and DALI's outputs."""

    @contextmanager
    def making_batch(self) -> Iterator[torch.cuda.Event]:
        """CUDA work in here is queued on our stream. The event is recorded behind it on leaving."""
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self.settle()  # That upload has had all the time that this batch took to load.
            self._last = event = torch.cuda.Event(blocking=True)
            try:
                yield event
            finally:
                event.record(self._stream)

    def run(self, pipeline: Pipeline, feeds: Feeds) -> dict[str, torch.Tensor]:
        arrays = {name: feed if isinstance(feed, list) else [feed] for name, feed in feeds.items()}
        locked = [name for name in feeds if all(map(self.locker.lock, arrays[name]))]
        self._in_use.append(feeds)
        self._in_use.append(outputs := pipeline.run(feeds, locked))
        # DALI would reuse its memory without waiting for the caller's stream, as torch's will.
        return {name: tensor.clone() for name, tensor in outputs.items()}

    def hand_over(self, batch: Any, event: torch.cuda.Event) -> None:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(event)
        each_tensor(batch, lambda tensor: tensor.record_stream(stream) if tensor.is_cuda else None)

    def settle(self) -> None:
        """Let go of the last batch's inputs, once the GPU has done with them."""
        if self._last is not None:
            self._last.synchronize()
        self._in_use.clear()


def each_tensor(batch: Any, visit: Callable[[torch.Tensor], object]) -> None:
    if isinstance(batch, torch.Tensor):
        visit(batch)
    elif isinstance(batch, dict | tuple | list):
        for item in batch.values() if isinstance(batch, dict) else batch:
            each_tensor(item, visit)
