"""A `VideoTransform` as it applies to one loader."""

from dataclasses import dataclass

from python_ops.video.normalization import Normalization


@dataclass(frozen=True)
class FrameTransform:
    """The steps up to `flip` make frames smaller, so whichever decoder runs does them.

    The graph does the rest. The random steps are off outside training.
    """

    gray: bool
    resize: tuple[int, int] | None
    short_side: int | None
    cover: tuple[int, int] | None
    area: tuple[float, float] | None
    """The range of `random_resized_crop`."""
    crop: tuple[int, int] | None
    flip: bool
    time_masks: bool
    space_masks: bool
    normalization: Normalization | None
    dtype: str
    layout: str

    @property
    def channels(self) -> int:
        return 1 if self.gray else 3

    @property
    def scales(self) -> bool:
        return bool(self.resize or self.short_side or self.cover or self.area)

    @property
    def is_plain(self) -> bool:
        """Whether nothing follows the flip but padding."""
        changes = self.time_masks or self.space_masks or self.normalization
        return self.layout == "BTHWC" and not changes

    @property
    def pixel_bytes(self) -> int:
        return self.channels * {"uint8": 1, "float32": 4}.get(self.dtype, 2)

    @property
    def axes(self) -> tuple[int, ...]:
        """The permutation from (T, H, W, C) to a clip's layout."""
        return tuple(map("THWC".index, self.layout[1:]))

    def axis(self, name: str) -> int:
        """Where "T", "H", "W" or "C" is in a clip."""
        return self.layout.index(name) - 1
