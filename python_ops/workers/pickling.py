"""Pickling that carries lambdas and a script's own classes, and leaves the originals alone."""

import io
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from python_ops.workers import inherit
from python_ops.workers.lock import Lock

_sent: "weakref.WeakSet[type]" = weakref.WeakSet()
_received: "weakref.WeakSet[type]" = weakref.WeakSet()


class Pickler(cloudpickle.Pickler):
    """cloudpickle sends a script's class whole. On coming back it would overwrite the original,
    whose methods would then see a frozen copy of the script's globals."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if not (isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6):
            return reduced
        if value in _received and inherit.is_worker_process():
            return reduced[:2]  # This is enough for the training process to find its own.
        _sent.add(value)
        make, arguments, state, _, _, set_state = reduced
        return make, arguments, (set_state, state), None, None, _fill_class


def _fill_class(cls: type, how: tuple[Callable, Any]) -> None:
    if cls not in _sent:
        how[0](cls, how[1])
        _received.add(cls)


def dumps(value: object) -> bytes:
    Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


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
