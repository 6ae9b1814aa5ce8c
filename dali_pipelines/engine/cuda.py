"""All of the engine that only a GPU can run: page-locking, a stream of our own, and events.

The training thread never waits for the GPU here. A batch's uploads and operators are queued on our
stream and an event is recorded behind them; the caller's stream is then made to wait for the event.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache, partial
from typing import Any

import torch

from dali_pipelines.engine.lazy_dali import dali
from dali_pipelines.engine.pipeline import Feeds, Pipeline
from python_ops.workers.arena import Block, block_of
from python_ops.workers.process import Warn

_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE
_LOCK_UNIT = 64 * 1024


class _DecodeCaps(ctypes.Structure):
    """CUVIDDECODECAPS, as far as it is read here."""

    _fields_ = (
        ("codec", c_int),
        ("chroma_format", c_int),
        ("bit_depth_and_reserved", c_uint * 4),
        ("is_supported", ctypes.c_ubyte),
        ("engines", ctypes.c_ubyte),
        ("rest", ctypes.c_ubyte * 254),
    )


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

    def nvdec_engines(self) -> int:
        caps = _DecodeCaps(codec=4, chroma_format=1)  # H.264 in 4:2:0
        with self._current():
            failed = ctypes.CDLL("libnvcuvid.so.1").cuvidGetDecoderCaps(byref(caps))
        return 0 if failed else caps.engines

    def _in_context(self, name: str, *arguments: object) -> None:
        with self._current():
            self._call(name, *arguments)

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)  # A block may be dropped on any thread.
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            self._library.cuGetErrorName(c_int(status), byref(text := c_char_p()))
            raise OSError(f"{name} gave {text.value.decode() if text.value else status}")


@cache
def nvdec_engines(index: int) -> int:
    """Of a GPU; 1 if the driver does not say. Where NVDEC is missing, DALI reports that."""
    with suppress(OSError):
        return _Driver(index).nvdec_engines() or 1
    return 1


def release_pool(device: torch.device) -> None:
    """Give back the memory that DALI is not using. It would keep that from torch for good."""
    if device.type == "cuda":
        dali.backend.ReleaseUnusedMemory()


def wait_for_gpu(device: torch.device) -> None:
    """Until the work on this thread's stream is done."""
    if device.type == "cuda":
        done = torch.cuda.Event(blocking=True)
        done.record(torch.cuda.current_stream(device))
        done.synchronize()


@contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """For a background thread, whose CUDA work would else go onto the trainer's default stream.
    That work is done on leaving."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
        yield
        wait_for_gpu(device)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, as torch keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)


class PageLocker:
    """Locks the blocks that samples arrive in. They are reused, so that is soon done for good."""

    def __init__(self, index: int, warn: Warn) -> None:
        self._index, self._warn = index, warn
        self._driver: _Driver | None = None
        self.refused = False

    def lock(self, array: Any) -> bool:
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
        """What the GPU may still be reading for the last batch."""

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
        return pipeline.run(feeds, locked)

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
