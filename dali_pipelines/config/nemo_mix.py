"""The share of the samples that each data set of a NeMo config gets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dali_pipelines.engine.source import Source
from python_ops import arguments
from python_ops.errors import Mismatch


@dataclass
class Mix:
    """An `input_cfg`, or a list of Shar folders or manifests."""

    members: list["Mix | Source"]
    weights: list[float | None]
    temperature: float = 1.0
    by_size: bool = False
    """Whether a member without a weight counts as its number of cuts, as a Shar folder does."""

    @classmethod
    def of(cls, members: list["Mix | Source"], weights: list[Any], **others: Any) -> "Mix":
        """Without the members of weight 0, which are never opened."""
        if len(members) == 1:
            return cls(members, [None], **others)
        given = [arguments.number("weight", w, 0) for w in weights if w is not None]
        if given and len(given) < len(weights) and not others.get("by_size"):
            arguments.refuse("weight", weights, "given for every entry, as one of them has weights")
        if math.isinf(sum(given)) or set(weights) == {0}:
            arguments.refuse("weight", weights, "numbers whose sum is finite, and not all 0")
        kept = [place for place, weight in enumerate(weights) if weight != 0]
        return cls([members[p] for p in kept], [weights[p] for p in kept], **others)

    def sources(self) -> Iterator[Source]:
        for member in self.members:
            yield from member.sources() if isinstance(member, Mix) else [member]

    def shares(self, sizes: list[int], equal: bool) -> list[float] | None:
        """For `sources()`, which have these numbers of samples. None if they are simply joined.

        Entries without weights get `equal` shares, as in NeMo. Else they are joined.
        """
        return self._shares(iter(sizes), equal)[1]

    def _shares(self, sizes: Iterator[int], equal: bool) -> tuple[list[int], list[float] | None]:
        inner = [
            member._shares(sizes, equal) if isinstance(member, Mix) else ([next(sizes)], None)
            for member in self.members
        ]
        if len(inner) == 1:
            return inner[0]
        counts = [count for own, _ in inner for count in own]
        mixes = equal and not self.by_size
        if not mixes and set(self.weights) == {None}:
            return counts, None
        weights: list[float] = []
        largest = max(weight or 1 for weight in self.weights)
        for member, weight, (own, _) in zip(self.members, self.weights, inner, strict=True):
            if weight is None:
                weights.append(bool(sum(own)) if mixes else sum(own) / largest)
            elif sum(own):
                weights.append((weight / largest) ** self.temperature)
            else:
                first = next(member.sources()) if isinstance(member, Mix) else member
                raise Mismatch(first.label, "", "has no samples, or none that pass the filters")
        total = sum(weights) or 1
        return counts, [
            weight / total * share
            for weight, (own, shares) in zip(weights, inner, strict=True)
            for share in shares or [count / (sum(own) or 1) for count in own]
        ]
