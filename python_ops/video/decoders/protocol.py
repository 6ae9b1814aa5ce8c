"""What a decoder is asked for, and what it must do."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from python_ops.errors import BadData
from python_ops.media.video.demux import check_size
from python_ops.media.video.selection import Extend, Selection
from python_ops.media.video.timing import Segment, TimeSpan
from python_ops.plan.randomness import KeyedRandom
from python_ops.samples.sample import Empty
from python_ops.storage.files import Storage
from python_ops.storage.tar.reading import FileRef
from python_ops.video.decoders.route import Route, Video
from python_ops.video.framing import Framing, Size, draw_framing
from python_ops.video.sampling import Sampling
from python_ops.video.transform import FrameTransform


@dataclass
class Request:
    """The frames that one sample needs."""

    storage: Storage
    file: FileRef
    segment: Segment
    extend: Extend | None
    sampling: Sampling | None
    transform: FrameTransform
    rng: KeyedRandom | None
    """None outside training."""
    route: Route
    use_cache: bool
    max_bytes: int
    empty: Empty
    """Gives the memory for the sample."""
    along: float = 0.5
    """Outside training, where the crop lies along the longer side: from 0 to 1."""

    @property
    def frames_vary(self) -> bool:
        """Whether another epoch, or another `pick`, may take other frames of the row."""
        sampling = self.sampling
        return bool(sampling and (sampling.pick or (self.rng and sampling.num_frames)))

    @property
    def scales_at_random(self) -> bool:
        return bool(self.rng and self.transform.area)

    def video(self, size: Size, pixel_aspect: float, frames: int, span: TimeSpan) -> Video:
        """The sample's notes, before a decoder has filled them in."""
        framing = draw_framing(size, pixel_aspect, self.transform, self.rng, self.along)
        self.check_size(frames, framing)
        return Video("pyav", self.route.reason, frames, span, framing)

    def check_size(self, frames: int, framing: Framing) -> None:
        check_size(frames, *framing.crop.size, self.max_bytes, self.transform.pixel_bytes)

    def empty_frames(self, video: Video) -> np.ndarray:
        shape = video.frames, *video.framing.crop.size, self.transform.channels
        return self.empty(shape, np.uint8)


class Decoder(Protocol):
    @property
    def gives_pixels(self) -> bool: ...

    def decode(self, request: Request, selection: Selection, video: Video) -> np.ndarray | None:
        """The sample's field "video". It notes in `video` which frames it took, and how.

        Raises:
            Refusal: The host's decoder may still take the sample. `video` is as it was.
        """


class Refusal(BadData):
    """A sample that is not for one of DALI's decoders. The message is the reason."""
