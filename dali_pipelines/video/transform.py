"""What happens to frames between the decoder and the batch."""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np

from dali_pipelines.engine.signatures import suggests_options
from python_ops import arguments
from python_ops.video.normalization import Normalization
from python_ops.video.transform import FrameTransform


@suggests_options
@dataclass(frozen=True)
class VideoTransform:
    """Frames are scaled, cropped, made gray, flipped, masked and normalised. Padding stays zero.

    Args:
        resize: (height, width) to scale every frame to.
        crop: (height, width); at a random place in training, else centred.
        grayscale: One channel of BT.601 luma, on the full 0-255 scale.
        mean: Subtracted after scaling to [0, 1]; one value, or one for each channel.
        std: Divided by after that. Both need a floating-point `dtype`.
        horizontal_flip: Mirror half of the clips in training.
        time_masking: In training, hide one run of frames for each second, up to 0.4 s each.
        spatial_masking: In training, hide one horizontal and one vertical band, up to 30 px each.
            Masks hold the clip's mean.
        layout: "BTHWC", "BCTHW" or "BTCHW".
        dtype: "uint8", "float32", "float16" or "bfloat16".
        short_side: In place of `resize`, scale so that the shorter side has this many pixels.
        random_resized_crop: (least, most) share of the frame's area. In training, a random region
            of such an area is scaled to the size `crop`. Otherwise `crop` is centred in the frame
            as `resize` or `short_side` scales it; without those, it spans the frame.
        cover: (height, width). In place of those four, scale until the frame covers this size, and
            crop it at the centre.
    """

    resize: Sequence[int] | int | None = None
    crop: Sequence[int] | int | None = None
    grayscale: bool = False
    mean: Sequence[float] | float | None = None
    std: Sequence[float] | float | None = None
    horizontal_flip: bool = False
    time_masking: bool = False
    spatial_masking: bool = False
    layout: Literal["BTHWC", "BCTHW", "BTCHW"] = "BTHWC"
    dtype: Literal["uint8", "float32", "float16", "bfloat16"] = "uint8"
    short_side: int | None = None
    random_resized_crop: Sequence[float] | None = None
    cover: Sequence[int] | int | None = None

    def __post_init__(self) -> None:
        for name in "grayscale", "horizontal_flip", "time_masking", "spatial_masking":
            arguments.flag(name, getattr(self, name))
        arguments.choice("layout", self.layout, ("BTHWC", "BCTHW", "BTCHW"))
        arguments.choice("dtype", self.dtype, ("uint8", "float32", "float16", "bfloat16"))
        resize, crop = checked_size("resize", self.resize), checked_size("crop", self.crop)
        if resize and crop and (crop[0] > resize[0] or crop[1] > resize[1]):
            arguments.refuse("crop", self.crop, f"no larger than resize={resize}")
        checked: dict[str, Any] = {"resize": resize, "crop": crop}
        if self.cover is not None:
            checked["cover"] = checked_size("cover", self.cover)
            if resize or crop or self.short_side:
                arguments.refuse("cover", self.cover, "None with resize, short_side or crop")
        if self.short_side is not None:
            checked["short_side"] = side = arguments.integer("short_side", self.short_side, 1)
            if resize:
                arguments.refuse("short_side", side, "None when resize is given")
            if crop and min(crop) > side:
                arguments.refuse("crop", self.crop, f"no larger than short_side={side}")
        if self.random_resized_crop is not None:
            checked["random_resized_crop"] = _area(self.random_resized_crop, crop)
        for name, value in (checked | {n: self._levels(n) for n in ("mean", "std")}).items():
            object.__setattr__(self, name, value)

    def _levels(self, name: str) -> float | tuple[float, ...] | None:
        value = getattr(self, name)
        if value is None:
            return None
        if self.dtype == "uint8":
            arguments.refuse(name, value, "None unless dtype is a floating-point one")
        values = list(value) if isinstance(value, Iterable) else [value]
        if len(values) not in (1, 1 if self.grayscale else 3):
            arguments.refuse(name, value, "one number, or one for each channel")
        check = arguments.positive if name == "std" else arguments.number
        levels = tuple(check(name, item) for item in values)
        if not all(map(math.isfinite, levels)):
            arguments.refuse(name, value, "finite")
        return levels if isinstance(value, Iterable) else levels[0]


def resolved(transform: VideoTransform, train: bool) -> FrameTransform:
    def levels(value: Any, default: float) -> tuple[float, ...]:
        channels = 1 if transform.grayscale else 3
        return tuple(np.broadcast_to(default if value is None else value, channels).tolist())

    normalization = Normalization(levels(transform.mean, 0.0), levels(transform.std, 1.0))
    return FrameTransform(
        gray=transform.grayscale,
        resize=cast(Any, transform.resize),
        short_side=transform.short_side,
        cover=cast(Any, transform.cover),
        area=cast(Any, transform.random_resized_crop),
        crop=cast(Any, transform.crop),
        flip=transform.horizontal_flip and train,
        time_masks=transform.time_masking and train,
        space_masks=transform.spatial_masking and train,
        normalization=None if transform.dtype == "uint8" else normalization,
        dtype=transform.dtype,
        layout=transform.layout,
    )


def _area(value: Any, crop: tuple[int, int] | None) -> tuple[float, float]:
    shares = list(value) if isinstance(value, Iterable) else []
    real = all(isinstance(share, numbers.Real) for share in shares)
    if len(shares) != 2 or not real or not 0 < shares[0] <= shares[1] <= 1:
        arguments.refuse("random_resized_crop", value, "(least, most), above 0 and up to 1")
    if not crop:
        arguments.refuse("random_resized_crop", value, "given with crop, the size of its output")
    return float(shares[0]), float(shares[1])


def checked_size(name: str, value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    sides = list(value) if isinstance(value, Iterable) else [value, value]
    if len(sides) != 2 or not all(isinstance(n, numbers.Integral) and int(n) > 0 for n in sides):
        arguments.refuse(name, value, "(height, width) in whole pixels")
    return int(sides[0]), int(sides[1])
