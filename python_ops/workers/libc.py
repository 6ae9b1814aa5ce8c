"""The few calls of the C library that Python lacks, or wraps in a way that does not serve.

Python's `mmap` holds a file descriptor for each mapping, of which a large batch has hundreds, and
some builds of Python, conda's among them, have no `os.memfd_create`.
"""

import ctypes
import mmap
import os
import signal
from ctypes import c_int, c_long, c_size_t, c_ulong, c_void_p

_MFD_CLOEXEC = _PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = c_long
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
_libc.munmap.argtypes = [c_void_p, c_size_t]
_libc.madvise.argtypes = [c_void_p, c_size_t, c_int]

munmap, madvise = _libc.munmap, _libc.madvise


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memory_file() -> int:
    """The descriptor of a file in memory. It has no name, and takes no room in /dev/shm."""
    return _checked(_libc.memfd_create(b"dali-pipelines", _MFD_CLOEXEC))


def map_memory(size: int, descriptor: int = -1, offset: int = 0) -> int:
    """The address of part of a file, shared with others who map it; or of fresh private memory."""
    flags = mmap.MAP_SHARED if descriptor >= 0 else mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    access = mmap.PROT_READ | mmap.PROT_WRITE
    return _checked(_libc.mmap(None, size, access, flags, descriptor, offset))


def keep_freed_memory() -> None:
    """Else glibc gives a decoder's memory back after each sample, and faults it in for the next."""
    if mallopt := getattr(_libc, "mallopt", None):
        for option in _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD:
            mallopt(option, 32 * 2**20)


def end_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends."""
    _libc.prctl(_PR_SET_PDEATHSIG, c_ulong(signal.SIGKILL))
