"""What the user's code returns, as the values that a sample may hold."""

import copy
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from python_ops.errors import BadData
from python_ops.samples.sample import BFLOAT16, Array, Empty


def is_numeric(array: np.ndarray) -> bool:
    """Whether a tensor can hold it."""
    dtype = array.dtype
    return dtype == BFLOAT16 or (dtype.kind in "biufc" and dtype.char not in "gG")


def copied(array: np.ndarray, empty: Empty) -> Any:
    """A contiguous copy in this machine's byte order. Strings and objects become a list."""
    if not is_numeric(array):
        return array.tolist()
    out = empty(array.shape, array.dtype.newbyteorder("="))
    out[...] = array
    return out


def private_copy(value: Any) -> Any:
    """A copy that nothing else can change; or the value, if it is a file or the like."""
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError, copy.Error):
        return value


def as_fields(author: str, returned: Any) -> dict[str, Any]:
    """A new dict, with arrays in place of tensors."""
    if not isinstance(returned, Mapping) or not all(isinstance(key, str) for key in returned):
        found = list(returned) if isinstance(returned, Mapping) else type(returned).__name__
        raise TypeError(f"{author} must return a dict with strings for keys, but gave {found}")
    return {name: _without_tensor(value) for name, value in returned.items()}


def _without_tensor(value: Any) -> Any:
    torch = sys.modules.get("torch")  # If it has not been imported, this is no tensor.
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16:
        return value.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
    return value.numpy(force=True)


def as_padded(name: str, value: Any) -> np.ndarray:
    """A field that is to be padded. A manifest gives it as a list."""
    try:
        array = np.asarray(value)
    except ValueError:  # lists of different lengths
        array = np.asarray(None)
    if not (array.ndim and is_numeric(array)):
        raise BadData(f"{name} is {value!r:.80}, but pad needs an array or a list of numbers")
    return array


def checked_array(name: str, value: Any, wanted: Array) -> np.ndarray:
    """One of the loader's own arrays after `map`. Its width may have changed, but not its kind."""
    array = np.asarray(value)
    convertible = not array.size or np.can_cast(array.dtype, wanted.dtype, "same_kind")
    if array.ndim != wanted.ndim or not convertible:
        found = "none" if value is None else f"{array.dtype} of shape {array.shape}"
        raise TypeError(
            f"map must return {name!r} as {wanted.dtype} with {wanted.ndim} axes, but gave {found}"
        )
    return array.astype(wanted.dtype, copy=False)
