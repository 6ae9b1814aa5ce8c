"""Which part of a clip's frames is kept, and at what size. It is the same for every decoder."""

import math

import numpy as np

from python_ops.errors import Misfit
from python_ops.media.video.convert import Crop, Framing, Size
from python_ops.plan.randomness import KeyedRandom
from python_ops.video.transform import FrameTransform

_STRETCH = 4 / 3
"""How much wider or taller than `crop` a random region may be, as in torchvision."""


def shown_size(size: Size, pixel_aspect: float) -> Size:
    """(576, 720) with pixels of 64:45 is shown as (576, 1024)."""
    height, width = size
    return max(height, round(height / pixel_aspect)), max(width, round(width * pixel_aspect))


def draw_framing(
    size: Size,
    pixel_aspect: float,
    transform: FrameTransform,
    rng: KeyedRandom | None,
    along: float = 0.5,
) -> Framing:
    """Without `rng` there is no flip, and the crop lies `along` the longer side, from 0 to 1."""
    shown = shown_size(size, pixel_aspect)
    scaled, region = _scaled_size(shown, transform), Crop(0, 0, *size)
    if transform.area and transform.crop and (rng or not scaled):
        region = _draw_region(scaled or shown, transform, rng, along).moved(scaled or shown, size)
        # On even pixels, where those of subsampled colour planes begin too.
        region = region._replace(top=region.top & ~1, left=region.left & ~1)
        scaled = transform.crop
    rows, columns = scaled or size
    height, width = transform.cover or transform.crop or (rows, columns)
    if height > rows or width > columns:
        state = "are scaled to" if scaled else "are"
        raise Misfit(
            f"its frames {state} {rows}x{columns}, smaller than crop={height}x{width}: "
            "scale them up with resize or short_side, or crop less"
        )
    crop = _placed((rows, columns), (height, width), along)
    if rng and not transform.cover:
        top, left = rng.up_to("top", rows - height), rng.up_to("left", columns - width)
        crop = Crop(top, left, height, width)
    if rng and transform.flip:
        crop = crop._replace(flip=rng.coin("flip", 0.5))
    return Framing(size, region, scaled, crop, pixel_aspect)


def _placed(frame: Size, size: Size, along: float) -> Crop:
    """`along` the side that has more room, and in the middle of the other."""
    rows, columns = frame[0] - size[0], frame[1] - size[1]
    down, across = (along, 0.5) if rows > columns else (0.5, along)
    return Crop(int(rows * down + 1e-9), int(columns * across + 1e-9), *size)


def framing_to_keep(drawn: Framing, transform: FrameTransform, train: bool) -> Framing:
    """The smallest frames from which every draw can still be made, for the decoded cache."""
    if not train:
        return drawn
    size, shown = drawn.source, shown_size(drawn.source, drawn.pixel_aspect)
    scaled = drawn.scaled if transform.cover else _scaled_size(shown, transform)
    if transform.area and transform.crop:
        # The shortest and the narrowest region are still to have as many pixels as the output.
        base = scaled or shown
        low, high = _shapes(base, transform.crop, transform.area[0])
        pixels = transform.area[0] * base[0] * base[1]
        least = math.sqrt(pixels / high), math.sqrt(pixels * low)
        height, width = (
            min(size[axis], math.ceil(base[axis] * transform.crop[axis] / least[axis]))
            for axis in (0, 1)
        )
        scaled = height, width
    return Framing(
        size, Crop(0, 0, *size), scaled, Crop(0, 0, *(scaled or size)), drawn.pixel_aspect
    )


def _scaled_size(size: Size, transform: FrameTransform) -> Size | None:
    if side := transform.short_side:
        return size[0] * side // min(size), size[1] * side // min(size)
    if cover := transform.cover:
        scale = max(cover[0] / size[0], cover[1] / size[1])
        return max(cover[0], round(size[0] * scale)), max(cover[1], round(size[1] * scale))
    return transform.resize


def _draw_region(
    size: Size, transform: FrameTransform, rng: KeyedRandom | None, along: float
) -> Crop:
    """Without `rng`, the largest region of the crop's shape."""
    assert transform.area and transform.crop
    (rows, columns), (least, most) = size, transform.area
    shape = transform.crop[1] / transform.crop[0]
    # The largest share of the frame that a region of that shape can have.
    share = min(shape * rows / columns, columns / rows / shape)
    if rng:
        share = rng.uniform("area", least, max(least, min(most, share * _STRETCH)))
        low, high = _shapes(size, transform.crop, share)
        shape = low * (high / low) ** rng.uniform("shape")
    height = min(rows, max(1, round(math.sqrt(share * rows * columns / shape))))
    width = min(columns, max(1, round(math.sqrt(share * rows * columns * shape))))
    if not rng:
        return _placed(size, (height, width), along)
    top, left = rng.up_to("region top", rows - height), rng.up_to("region left", columns - width)
    return Crop(top, left, height, width)


def _shapes(size: Size, crop: Size, share: float) -> tuple[float, float]:
    """The least and the most width for each unit of height, of a region with this share of the
    frame's area. It is stretched further only where it would not fit otherwise."""
    wanted, frame = crop[1] / crop[0], size[1] / size[0]
    low, high = np.clip([wanted / _STRETCH, wanted * _STRETCH], frame * share, frame / share)
    return float(low), float(high)
