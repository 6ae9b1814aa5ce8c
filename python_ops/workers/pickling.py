"""Pickling that carries lambdas and a script's own classes, and leaves the originals alone."""

import io
import pickle
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import cloudpickle

from python_ops.samples.values import as_array, as_tensor
from python_ops.workers.lock import Lock

_sent: "weakref.WeakSet[type]" = weakref.WeakSet()


class Pickler(cloudpickle.Pickler):
    """cloudpickle sends a script's class whole. On coming back it would overwrite the original,
    whose methods would then see a frozen copy of the script's globals."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if not _is_class_by_value(value, reduced):
            return reduced
        _sent.add(value)
        make, arguments, state, _, _, set_state = reduced
        return make, arguments, (set_state, state), None, None, _fill_class


def _is_class_by_value(value: object, reduced: object) -> bool:
    """Whether cloudpickle has taken a class apart, as it does one that cannot be imported."""
    return isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6


def _fill_class(cls: type, how: tuple[Callable, Any]) -> None:
    if cls not in _sent:
        how[0](cls, how[1])


def dumps(value: object) -> bytes:
    Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


class _ForParent(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
            # torch would pickle all that a view is a view of. NumPy cannot hold every tensor.
            with suppress(TypeError, RuntimeError):
                return as_tensor, (as_array(value.contiguous()),)
        reduced = super().reducer_override(value)
        if _is_class_by_value(value, reduced):
            return _inherited_class, (id(value), value.__qualname__, _whole_class(value))
        return reduced


def dumps_for_parent(value: object, is_in_band: Any = None) -> bytes:
    """In a fork. Classes that cannot be imported arrive as the parent's own, and not as copies."""
    _ForParent(stream := io.BytesIO(), 5, buffer_callback=is_in_band).dump(value)
    return stream.getvalue()


@lru_cache(64)
def _whole_class(cls: type) -> bytes:
    try:
        return dumps(cls)
    except Exception:  # Then the parent has to have it.
        return b""


@lru_cache(64)
def _inherited_class(address: int, name: str, whole: bytes) -> type:
    """A class that is older than the fork has the same address on both sides."""
    waiting, seen = [object], set()
    while waiting:
        if id(cls := waiting.pop()) == address and cls.__qualname__ == name:
            return cls
        if id(cls) not in seen:
            seen.add(id(cls))
            waiting += type.__subclasses__(cls)
    return pickle.loads(whole)


class TextFunction:
    """A user's tokenizer or parser, called by one thread at a time, as it may keep state.

    A pickled copy can behave otherwise than the original, as when the vocabulary is a global of a
    module that the script has filled. So each copy is tried on a text, and refused if it differs.
    """

    _PROBE = "The quick brown fox and a dog, I said: 1 to 23 of it. El día. Да и нет. 你好 の"

    def __init__(self, function: Callable[..., Any], *further_arguments: object) -> None:
        self._function, self._further, self._lock = function, further_arguments, Lock()

    def __call__(self, *arguments: object) -> Any:
        with self._lock:
            return self._function(*arguments)

    def __getstate__(self) -> tuple:
        return vars(self), self._behaviour()

    def __setstate__(self, state: tuple) -> None:
        vars(self).update(state[0])
        if self._behaviour() != state[1]:
            raise pickle.UnpicklingError("a copy of the tokenizer or parser gives other tokens")

    def _behaviour(self) -> object:
        try:
            first, second = (
                list(map(str, self(self._PROBE * 4, *self._further))) for _ in range(2)
            )
        except Exception as error:  # It may not know these characters.
            return type(error).__name__
        return first if first == second else "random"
