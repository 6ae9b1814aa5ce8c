"""A `VideoTransform` as it applies to one loader."""

from dataclasses import dataclass

from python_ops.video.normalization import Normalization


@dataclass(frozen=True)
class FrameTransform:
    """The first four steps make frames smaller, so whichever decoder runs does them.

    The graph does the rest. The random steps are off outside training.
    """

    gray: bool
    resize: tuple[int, int] | None
    crop: tuple[int, int] | None
    flip: bool
    time_masks: bool
    space_masks: bool
    normalization: Normalization | None
    dtype: str
    channels_first: bool

    @property
    def channels(self) -> int:
        return 1 if self.gray else 3
