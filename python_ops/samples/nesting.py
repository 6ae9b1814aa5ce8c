"""Samples of any shape as flat, named fields, and batches of that shape from those.

    (image, {"box": box})   has the fields "[0]" and "[1]['box']"

Mappings and tuples are taken apart, as `default_collate` does. A list is only if it holds arrays.
Any other list is one value, so a batch has a list of them, one for each sample.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from python_ops.samples.values import IMMUTABLE, is_array


class Branch(NamedTuple):
    """A mapping, tuple or list. Each child is a `Branch`, or the name of a field."""

    kind: type
    keys: tuple | None
    children: tuple


Nesting = Branch | str | None
"""None for a dict of fields that is not nested, and a name for a sample that is one value."""


def flatten(sample: Any, whole: Collection[str] = ()) -> tuple[dict[str, Any], Nesting]:
    """The values under the top-level keys `whole` are not taken apart."""
    fields: dict[str, Any] = {}
    if type(sample) is dict:  # Most samples are flat, and are to cost few microseconds.
        for key, value in sample.items():
            if type(key) is not str or not (type(value) in IMMUTABLE or is_array(value)):
                break
        else:
            return sample.copy(), None
    return fields, _walk(sample, "sample", "", fields, whole)


def _walk(value: Any, name: str, path: str, fields: dict, whole: Collection[str]) -> Branch | str:
    """It adds the values to `fields`. Those under a top-level key are named by that key alone."""
    is_sequence = isinstance(value, tuple) or (
        isinstance(value, list) and _has_arrays(value, not path)
    )
    if not (is_sequence or isinstance(value, Mapping)) or (path and name in whole):
        fields[name] = value
        return name
    children = []
    for key, each in enumerate(value) if is_sequence else value.items():
        inner = f"{path}[{key!r}]"
        own_name = key if isinstance(key, str) and not path else inner
        children.append(_walk(each, own_name, inner, fields, whole))
    return Branch(type(value), None if is_sequence else tuple(value), tuple(children))


def rebuilt(nesting: Nesting, fields: Mapping[str, Any], is_batch: bool = False) -> Any:
    """A sample, or a batch as `default_collate` shapes it. Fields that the sample did not have,
    such as lengths, go into the outermost mapping."""
    if nesting is None:
        return dict(fields)
    left = dict(fields)

    def build(node: Branch | str, in_sequence: bool) -> Any:
        if isinstance(node, str):
            value = left.pop(node)
            is_texts = is_batch and isinstance(value, list) and isinstance(value[0], str | bytes)
            return tuple(value) if is_texts and in_sequence else value
        values = [build(child, node.keys is None) for child in node.children]
        if node.keys is not None:
            items = dict(zip(node.keys, values, strict=True))
            return _as_kind(node.kind, items | left if node is nesting else items)
        if hasattr(node.kind, "_fields"):
            return node.kind(*values)
        return values if is_batch or not issubclass(node.kind, tuple) else tuple(values)

    return build(nesting, False)


def _has_arrays(value: Any, is_sample: bool) -> bool:
    """Only arrays, at whatever depth. A list that is the sample itself, such as [image, label],
    needs just one."""
    if not isinstance(value, Mapping | tuple | list):
        return is_array(value)
    items = value.values() if isinstance(value, Mapping) else value
    return bool(items) and (any if is_sample else all)(_has_arrays(v, is_sample) for v in items)


def _as_kind(kind: type, items: dict) -> Mapping:
    try:
        return kind(items)
    except TypeError:  # Its constructor takes other arguments, as a `defaultdict`'s does.
        return items
