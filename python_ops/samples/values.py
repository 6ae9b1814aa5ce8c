"""What the user's code returns, as the values that a sample may hold."""

import copy
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from python_ops.errors import BadData
from python_ops.samples.sample import BFLOAT16, Array, Empty
from python_ops.workers.arena import SMALL_BYTES

IMMUTABLE = frozenset({int, float, str, bool, bytes, type(None)})


def is_numeric(array: np.ndarray) -> bool:
    """Whether a tensor can hold it."""
    dtype = array.dtype
    return (dtype.kind in "biufc" and dtype.char not in "gG") or dtype == BFLOAT16


def copied(array: np.ndarray, empty: Empty) -> Any:
    """A contiguous copy in this machine's byte order. Strings and objects become a list."""
    if not is_numeric(array):
        return array.tolist()
    if array.nbytes < SMALL_BYTES and array.dtype.isnative:
        return array.copy()
    out = empty(array.shape, array.dtype.newbyteorder("="))
    out[...] = array
    return out


def private_copy(value: Any) -> Any:
    """A copy that nothing else can change; or the value, if it is a file or the like."""
    if (kind := type(value)) in IMMUTABLE:
        return value
    if kind is list or kind is tuple:
        return kind(map(private_copy, value))
    if kind is dict:
        return {key: private_copy(each) for key, each in value.items()}
    if is_array(value) and not isinstance(value, np.ndarray):
        # A deep copy would take all that a view is a view of.
        return value.detach().clone()
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError, copy.Error):
        return value


def as_fields(returned: Any) -> dict[str, Any]:
    """A new dict, with arrays in place of tensors."""
    if not isinstance(returned, Mapping) or not all(isinstance(key, str) for key in returned):
        found = list(returned) if isinstance(returned, Mapping) else type(returned).__name__
        raise TypeError(f"map must return a dict with strings for keys, but gave {found}")
    return {name: as_array(value) for name, value in returned.items()}


def is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")  # If it has not been imported, this is no tensor.
    return isinstance(value, (np.ndarray, torch.Tensor) if torch else np.ndarray)


def as_array(value: Any) -> Any:
    """A tensor as an array over the same memory, and any other value as it is."""
    if isinstance(value, np.ndarray) or not is_array(value):
        return value
    try:
        return value.numpy()  # three times as quick as with `force`
    except (TypeError, RuntimeError):
        torch = sys.modules["torch"]
    if value.dtype == torch.bfloat16:
        return value.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
    return value.numpy(force=True)


def as_tensor(array: np.ndarray) -> Any:
    import torch

    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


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
