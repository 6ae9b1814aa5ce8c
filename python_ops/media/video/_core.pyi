"""The compiled core. Import it from `core`. Each call that reads or decodes releases the GIL."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from typing_extensions import Buffer

# A packet's flags
KEYFRAME: int
CORRUPT: int
DISCARD: int
# Its traits, which its own header tells
TRUE_KEYFRAME: int
NO_KEYFRAME: int
IDR: int
B_FRAME: int  # of H.264 and MPEG-1, 2 and 4
REFERENCE: int  # of H.264 and HEVC
UPPER_LAYER: int  # an HEVC frame that is not in temporal layer 0
SEQUENCE_HEADER: int  # It holds an SPS of H.264 or HEVC.
HIDDEN: int  # of VP8, VP9 and MPEG-4: it may be other than one new frame that is shown

def bind(modules: list[bytes], raise_error: Callable[[int], object], /) -> None:
    """Find FFmpeg's functions through these loaded modules."""

def header_traits(codec: str, extradata: bytes | None, data: Any, /) -> int: ...
def packet_table(packets: list[Packet], /) -> bytes:
    """Five arrays of int64: pts, dts, pos, size, and flags with traits."""

class Packet(Buffer):
    """A compressed frame, never empty. The names are those of PyAV's packet."""

    stream: Any
    pts: int | None
    dts: int | None
    duration: int
    pos: int | None
    is_keyframe: bool
    is_corrupt: bool
    is_discard: bool
    has_new_header: bool
    traits: int
    def with_flags(self, flags: int, /) -> Packet: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Demuxer:
    changed: bool
    """Whether the packets so far held a change that a seek past it would miss."""
    false_keyframes: bool
    """Whether any of them was marked as a keyframe against its own header."""
    _ignores_single_ticks: bool
    def _open(
        self,
        descriptor: int,
        start: int,
        size: int,
        read: Callable[[int, int], bytes],
        format_name: str | None,
        options: dict[str, str],
        /,
    ) -> dict[str, Any] | None:
        """The header of the best video stream, if there is one. `read` serves descriptor -1."""

    def _read(self, count: int, stop: float = ..., /) -> list[Packet] | None:
        """None if a packet is encrypted."""

    def seek(self, timestamp: int, /) -> None:
        """To a keyframe at or before it, as far as the container knows."""

    def close(self) -> None: ...

class Frame:
    tags: dict[str, Any]
    """Its size, format and colours, by their names in a `StreamInfo`."""
    rank: int | None
    is_keyframe: bool
    display_matrix: bytes | None
    mastering_display: bytes | None
    def tobytes(self) -> bytes:
        """Its planes, without padding."""

class Converter:
    """For frames with the tags of `frame`. `convert.py` explains the plan."""

    def __init__(
        self,
        frame: Frame,
        matrix: int,
        from_luma: bool,
        steps: list[Any],
        box: tuple[int, int, int, int],
        transposed: bool,
        flip_x: bool,
        flip_y: bool,
        channels: int,
        stretches: bool,
        tone_map: bytes | memoryview | None,
    ) -> None: ...
    def write(self, frame: Frame, out: np.ndarray, /) -> None: ...

class Decoder:
    done: int
    """How many of the wanted frames it has given."""
    fault: str | None
    """What it has stopped at, if not the end: a "corrupt" or a "misordered" frame."""
    def __init__(self, stream: Demuxer, options: dict[str, str], /) -> None: ...
    def start(
        self,
        packets: Sequence[Packet],
        ranks: list[int],
        spare: list[bool],
        wanted: list[int],
        sound_from: int,
        /,
    ) -> None:
        """Begin a clip; see `Clip`. No frame from the rank `sound_from` on may be corrupt.

        With nothing `wanted`, every frame is given as it comes, and none is checked.
        """

    def advance(self, converter: Converter = ..., out: np.ndarray = ..., /) -> Frame | None:
        """The next wanted frame that `converter` does not take, or None at the end or a fault.

        Those that it takes are written to `out`, which has a place for each wanted frame.
        """

    def findings(self) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int], bool]:
        """The coded size, pixel aspect and frame rate that it has read, and if it reorders."""
