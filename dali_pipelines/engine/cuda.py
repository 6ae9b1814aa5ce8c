"""All of the engine that only a GPU can run: a stream of our own, events and memory.

The training thread never waits for the GPU here. A batch is made on our stream and an event is
recorded behind it; the caller's stream is then made to wait for the event.
"""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_uint, c_void_p
from functools import cache
from typing import Any, TypeVar

import torch

from dali_pipelines.engine.lazy_dali import dali

T = TypeVar("T")
# DALI reports a failed allocation as a RuntimeError, in the words of whichever part made it.
_FULL = re.compile(r"out.of.memory|can't allocate|allocation failed|bad_alloc|MemoryAlloc", re.I)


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


@cache
def nvdec_engines(index: int) -> int:
    """Of a GPU; 1 if the driver does not say. Where NVDEC is missing, DALI reports that."""
    caps = _DecodeCaps(codec=4, chroma_format=1)  # H.264 in 4:2:0
    with suppress(OSError):
        cuda, nvdec = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvcuvid.so.1")
        device, context = c_int(), c_void_p()
        # Each call returns 0 if it succeeds. The primary context is that of torch and DALI.
        if not (
            cuda.cuInit(0)
            or cuda.cuDeviceGet(byref(device), index)
            or cuda.cuDevicePrimaryCtxRetain(byref(context), device)
            or cuda.cuCtxPushCurrent_v2(context)
        ):
            nvdec.cuvidGetDecoderCaps(byref(caps))
            cuda.cuCtxPopCurrent_v2(byref(context))
    return caps.engines or 1


def release_pool(device: torch.device) -> None:
    """Give back the memory that DALI is not using. It would keep that from torch for good."""
    if device.type == "cuda":
        with suppress(RuntimeError, ImportError):  # A DALI that cannot start holds none.
            dali.backend.ReleaseUnusedMemory()


def retried_if_full(work: Callable[[], T], device: torch.device) -> T:
    """Neither torch nor DALI can use the memory that the other keeps in reserve."""
    try:
        return work()
    except Exception as error:
        if not (isinstance(error, MemoryError) or _FULL.search(str(error))):
            raise
    torch.cuda.empty_cache()  # Only here has the error let go of the first attempt's tensors.
    release_pool(device)
    return work()


def wait_for_gpu(device: torch.device) -> None:
    """Until the work on this thread's stream is done."""
    if device.type == "cuda":
        done = torch.cuda.Event(blocking=True)
        done.record(torch.cuda.current_stream(device))
        done.synchronize()


@contextmanager
def side_stream(device: torch.device) -> Iterator[torch.cuda.Event | None]:
    """For a background thread, whose CUDA work would else go onto the trainer's default stream.

    The event is recorded behind that work on leaving.
    """
    if device.type != "cuda":
        yield None
        return
    with torch.cuda.device(device), torch.cuda.stream(_stream_of(device)):
        event = torch.cuda.Event()
        yield event
        event.record()


@cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    """Only one, as torch keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)


def hand_over(batch: Any, event: torch.cuda.Event, device: torch.device) -> None:
    """On the caller's thread: make a batch from the side stream safe to use on the caller's."""
    stream = torch.cuda.current_stream(device)
    stream.wait_event(event)
    each_tensor(batch, lambda tensor: tensor.record_stream(stream) if tensor.is_cuda else None)


def each_tensor(batch: Any, visit: Callable[[torch.Tensor], object]) -> None:
    if isinstance(batch, torch.Tensor):
        visit(batch)
    elif isinstance(batch, dict | tuple | list):
        for item in batch.values() if isinstance(batch, dict) else batch:
            each_tensor(item, visit)
