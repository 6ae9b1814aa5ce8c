"""A sample's frames in parts that DALI can decode within a budget of GPU memory."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from python_ops.video.framing import Framing


class Chunk(msgspec.Struct, array_like=True):
    """Frames that DALI decodes in one go, from a keyframe on."""

    frames: list[int]
    """Their numbers, which rise: in the fragment, or for the reader in the file."""
    repeats: list[int]
    """How many times the sample has each."""
    keyframe: int = 0
    """The number of the frame at which decoding begins."""
    fragment: tuple[int, int] = (0, 0)
    """Where its bytes begin and end in the sample's field "video"."""

    @property
    def decoded(self) -> int:
        """The frames that have to be decoded for it, wanted or not."""
        return self.frames[-1] + 1 - self.keyframe


def in_chunks(wanted: Iterable[int], keys: Sequence[int], usual: int, most: int) -> list[Chunk]:
    """`wanted` are frame numbers that never fall, and `keys` those where decoding can begin.

    Whole GOPs are joined up to `usual` frames. One of over `most` is cut, which costs decoding its
    start again for each piece.
    """
    repeats = {frame: len(list(same)) for frame, same in itertools.groupby(wanted)}
    parts: list[list[int]] = []
    for _, members in itertools.groupby(repeats, lambda frame: bisect.bisect_right(keys, frame)):
        gop = list(members)
        if parts and len(parts[-1]) + len(gop) <= usual:
            parts[-1] += gop
        else:
            parts += [gop[start : start + most] for start in range(0, len(gop), most)]
    return [
        Chunk(frames, [repeats[n] for n in frames], keys[bisect.bisect_right(keys, frames[0]) - 1])
        for frames in parts
    ]


class Cost(NamedTuple):
    """The bytes of GPU memory that a part takes while it is decoded."""

    fixed: int
    each_frame: int

    def of(self, frames: int) -> int:
        return self.fixed + frames * self.each_frame

    def frames_within(self, budget: int) -> int:
        return max(1, (budget - self.fixed) // self.each_frame)


def decoder_cost(framing: Framing) -> Cost:
    """DALI puts each fragment's frames in order in 8 buffers. Its output is then scaled, given its
    colours, padded, and copied to torch."""
    return Cost(_bytes(framing, 8, 0), _bytes(framing, 1, 4))


def reader_cost(framing: Framing) -> Cost:
    """For one reader. It decodes into a buffer, of which its output is a copy. That may be scaled,
    and is then given its colours and copied to torch. The fixed part is an estimate for NVDEC's
    own surfaces and for scaling."""
    return Cost(_bytes(framing, 16, 0), _bytes(framing, 2, 3 if framing.scaled else 2))


def _bytes(framing: Framing, at_full_size: int, scaled: int) -> int:
    (rows, columns), (height, width) = framing.source, framing.scaled or framing.source
    return 3 * (at_full_size * rows * columns + scaled * height * width)
