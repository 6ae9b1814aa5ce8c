"""Suggestions for mistyped options."""

import difflib
import functools
import inspect
from typing import Any, TypeVar

ClassT = TypeVar("ClassT", bound=type)


def suggests_options(cls: ClassT) -> ClassT:
    """Answer a mistyped keyword argument with the nearest that the class takes."""
    initialize = cls.__init__  # type: ignore[misc]
    known = list(inspect.signature(initialize).parameters)[1:]

    @functools.wraps(initialize)
    def checked(self: Any, *args: Any, **options: Any) -> None:
        for name in options:
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                raise TypeError(
                    f"{cls.__name__}() got an unexpected keyword argument {name!r}"
                    + (f". Did you mean {close[0]!r}?" if close else "")
                )
        initialize(self, *args, **options)

    cls.__init__ = checked  # type: ignore[misc]
    return cls
