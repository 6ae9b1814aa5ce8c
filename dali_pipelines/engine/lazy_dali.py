"""DALI, imported when a graph first needs it.

The import takes half a second and 60 MB, and most loaders on a CPU never run a graph.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["dali", "fn", "types"]


class _OnFirstUse:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        importlib.import_module("nvidia.dali")  # This waits, if another thread is importing it.
        return getattr(importlib.import_module(self._module), name)


if TYPE_CHECKING:
    from nvidia import dali
    from nvidia.dali import fn, types
else:
    dali, fn, types = map(_OnFirstUse, ["nvidia.dali", "nvidia.dali.fn", "nvidia.dali.types"])
