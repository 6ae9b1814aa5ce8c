"""The header of NumPy's .npy format."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from python_ops.errors import BadData

_LONGEST_HEADER = 10_000
_FIELDS = (
    rb"""['"]shape['"]: *\(([0-9L, ]*)\)""",
    rb"""['"]fortran_order['"]: *(True|False)""",
    rb"""['"]descr['"]: *['"]([<>|=]?[biufcSUO][0-9]{0,6})['"]""",
)


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype


def read_header(read: Callable[[int], bytes], name: str) -> Header:
    """`read` gives the file's next bytes, and is left at the data. `name` is for errors."""
    lead = read(8)
    length = int.from_bytes(read(4 if lead[6:7] > b"\1" else 2), "little")
    if lead[:6] != b"\x93NUMPY" or length > _LONGEST_HEADER:
        raise BadData(f"{name} is damaged, or is not a NumPy array")
    try:
        header = _parsed(read(length))
    except (ValueError, TypeError) as error:
        raise BadData(f"{name} has a damaged header: {error}") from None
    if header.dtype.hasobject:
        raise BadData(f"{name} is an object array, which only unpickling could read")
    return header


def _parsed(text: bytes) -> Header:
    """NumPy parses this as Python source, which is slow, and in Python 3.11 not thread-safe."""
    found = [re.search(pattern, text) for pattern in _FIELDS]
    if not (found[0] and found[1] and found[2]):
        raise ValueError("it lacks a shape, an order or a plain dtype")
    shape = tuple(map(int, re.findall(rb"\d+", found[0][1])))
    return Header(shape, found[1][1] == b"True", np.dtype(found[2][1].decode()))
