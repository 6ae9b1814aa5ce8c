"""What the training process tells a worker about a sample's video, and what it is told back."""

from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from python_ops.media.video.clip import UNTAGGED
from python_ops.media.video.timing import TimeSpan
from python_ops.video.decoders.chunks import Chunk
from python_ops.video.framing import Framing, Size

DecoderName = Literal["auto", "dali_reader", "dali_decoder", "pyav"]
SMALL, SPARSE = "smaller than 720p", "fewer than half of the decoded frames are wanted"
"""Why "auto" keeps a clip on the host, where NVDEC would not pay."""


class Route(NamedTuple):
    """What the training process allows for a sample."""

    decoder: DecoderName = "pyav"
    gpu: bool = False
    reason: str | None = None
    """Why it is "pyav" though the user asked for another."""
    budget: int = 0
    """The bytes that DALI may take to decode."""
    engines: int = 1
    """How many parts it decodes at a time."""
    only_bt601: bool = False
    """Whether it is unknown what DALI's decoder makes of another colour matrix."""
    probe: int | None = None
    """To check DALI against: only a few of the frames, each moved on by this many."""
    plan_only: bool = False
    """To list coming rows for DALI's reader: the sample gets its notes, and no fields."""


class ReaderFormat(NamedTuple):
    """What all rows of one of DALI's readers must share."""

    codec: str
    size: Size
    coded_size: Size
    header: int
    """A checksum of the codec header; 0 where any will do."""
    stride: int
    """From the number of one frame to that of the next."""


class ReaderFile(NamedTuple):
    """Where DALI's reader finds a sample's parts."""

    path: str
    rate: float
    """The frames a second that the file declares."""
    format: ReaderFormat


class Video(msgspec.Struct, array_like=True):
    """What is known of a sample's video, beside its pixels."""

    decoder: str
    fallback_reason: str | None
    frames: int
    span: TimeSpan
    framing: Framing
    times: list[float] = []
    """When each frame starts."""
    decoded: int = 0
    """The packets that the decoder was given."""
    codec: str = ""
    rate: float = 0.0
    """The source's frames a second."""
    matrix: int = UNTAGGED
    """The number of its colour matrix in ITU-T H.273."""
    parts: list[Chunk] = []
    """What DALI is to decode."""
    file: ReaderFile | None = None
    cached: bool = False
    cache_key: Any = None
    """Where to keep the frames once DALI has decoded them."""
    masks: dict[str, np.ndarray] = {}
    nvdec_obstacle: str | None = None
    """Only for `check`."""

    @property
    def size(self) -> Size:
        """As decoded and stood upright."""
        return self.framing.source

    @property
    def seconds(self) -> float:
        return self.span.seconds

    @property
    def has_pixels(self) -> bool:
        """False while it is encoded, and waits for DALI."""
        return self.decoder == "pyav" or self.cached
