"""The user's `collate_fn`: calling it in a worker, and moving what it returns to the device."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from dali_pipelines.engine.kind import Kind
from python_ops.samples.loading import CollateFn
from python_ops.samples.sample import Sample

_NO_DATA = type, FunctionType, MethodType, ModuleType, torch.nn.Module


def call(function: CollateFn, kind: Kind, samples: list[Sample]) -> Any:
    return function([kind.for_collate_fn(sample) for sample in samples])


def on_device(batch: Any, device: torch.device) -> tuple[Any, list[torch.Tensor]]:
    """With the tensors in its mappings, sequences and attributes moved; and a list of those."""
    moved: list[torch.Tensor] = []

    def move(tensor: torch.Tensor) -> torch.Tensor:
        moved.append(tensor.to(device))
        return moved[-1]

    return (batch if device.type == "cpu" else _mapped(batch, move, {})), moved


def _mapped(value: Any, move: Callable, seen: dict[int, tuple[Any, Any]]) -> Any:
    """What holds no tensor is returned itself. `seen` keeps shared parts shared."""
    if isinstance(value, (str, bytes, int, float, *_NO_DATA)):
        return value
    if id(value) not in seen:
        seen[id(value)] = value, value  # in case it refers to itself
        seen[id(value)] = value, _copy_with(value, lambda each: _mapped(each, move, seen), move)
    return seen[id(value)][1]


def _copy_with(value: Any, mapped: Callable, move: Callable) -> Any:
    if isinstance(value, torch.Tensor):
        return move(value)
    if isinstance(value, PackedSequence):  # Its batch_sizes must stay on the CPU.
        data, sizes, *orders = value
        return type(value)(mapped(data), sizes, *map(mapped, orders))
    if isinstance(value, tuple | list):
        items = list(map(mapped, value))
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    old = dict(value) if isinstance(value, Mapping) else _attributes(value)
    changed = {key: new for key, each in old.items() if (new := mapped(each)) is not each}
    if not changed:
        return value
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return old | changed
    twin = copy.copy(value)
    for key, new in changed.items():
        if isinstance(twin, MutableMapping):
            twin[key] = new
        else:
            object.__setattr__(twin, key, new)  # also of a frozen dataclass
    return twin


def _attributes(value: Any) -> dict[str, Any]:
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
    found = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return found | getattr(value, "__dict__", {})
