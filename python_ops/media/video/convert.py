"""Planning how a decoded frame becomes a sample's uint8 pixels. csrc/converter.c follows the plan.

A frame is cropped and scaled as it is stored, in a few `Step`s of swscale. Only the final copy
stands it upright and mirrors it, so every box here is first moved to where it lies as stored.
"""

import re
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from python_ops.media.video.clip import UNTAGGED, StreamInfo
from python_ops.media.video.core import core
from python_ops.media.video.hdr import tone_map
from python_ops.storage.cache import Cache

Size = tuple[int, int]
"""(height, width)"""
Box = tuple[int, int, int, int]
"""(top, left, height, width)"""

# swscale's flags. Bilinear scaling is antialiased where it shrinks.
_BILINEAR = 0x2
_EVERY_PIXEL = _BILINEAR | 0x2000  # By default, two pixels of the result share one colour.
FULL_COLOUR = _EVERY_PIXEL | 0x4000  # And so do two of an RGB source.
_NO_MATRIX = 0, 3  # "RGB" and "reserved", which say nothing of a YUV frame

_PLANAR = re.compile(r"yuv[ja]?4(20|22|44)p(\d\dle)?")
_EIGHT_BITS = {f"yuv{j}{kind}p" for j in ("", "j") for kind in (420, 422, 444)}
_BLOCK = 16  # A box that is cut at multiples of this is converted just as within its frame.
_NARROWEST = 32  # FFmpeg 9 rounds a narrower box differently.
# Frames of up to this many pixels become RGB before they are scaled. That costs them little, and
# their colour is so coarse that scaling it first would show at every edge.
_SMALL = 224 * 224


class Crop(NamedTuple):
    """A part of the upright frame, perhaps mirrored."""

    top: int
    left: int
    height: int
    width: int
    flip: bool = False

    @property
    def size(self) -> Size:
        return self.height, self.width

    def of(self, frames: np.ndarray) -> np.ndarray:
        """A view of (..., H, W, C) frames."""
        view = frames[..., self.top : self.top + self.height, self.left : self.left + self.width, :]
        return view[..., ::-1, :] if self.flip else view

    def moved(self, old: Size, new: Size) -> "Crop":
        """The same part of a frame that has been scaled from one size to another."""
        starts, lengths = [], []
        for start, length, before, after in zip(self[:2], self.size, old, new, strict=True):
            starts.append(min(round(start * after / before), after - 1))
            lengths.append(max(1, round((start + length) * after / before) - starts[-1]))
        return Crop(starts[0], starts[1], lengths[0], lengths[1], self.flip)


class Framing(NamedTuple):
    """Take `region` of a frame of the size `source`, scale it to `scaled`, and take `crop`."""

    source: Size
    region: Crop
    scaled: Size | None
    crop: Crop
    pixel_aspect: float = 1.0
    """Of `source`: a pixel's width over its height."""


class Step(NamedTuple):
    """One call of swscale, on a box of the frame or of the step before."""

    box: Box
    size: Size
    pixel_format: str
    flags: int
    by_field: bool = False
    """Whether the two fields of an interlaced frame are converted apart."""


def converter_for(
    frame: core.Frame, info: StreamInfo, framing: Framing, channels: int, cache: Cache
) -> core.Converter:
    """For `frame`, which `info` describes, and for later ones like it."""
    hdr = info.hdr
    is_plain = info.bt601 and not hdr and info.pixel_format in ("gray", *_EIGHT_BITS)
    from_luma = channels == 1 and is_plain
    steps, box = _plan(info, framing, from_luma)
    return core.Converter(
        frame,
        matrix=UNTAGGED if info.colorspace in _NO_MATRIX else info.colorspace,
        from_luma=from_luma,
        steps=steps,
        box=box,
        transposed=info.transposed,
        flip_x=info.flip_x != framing.crop.flip,
        flip_y=info.flip_y,
        channels=channels,
        stretches=from_luma and not info.full_range,
        tone_map=tone_map(hdr, cache) if hdr else None,
    )


def to_rgb(frame: core.Frame, info: StreamInfo, size: Size | None, cache: Cache) -> np.ndarray:
    """(H, W, 3): a whole frame as the loader gives it, upright and perhaps scaled to `size`."""
    source = info.upright_size
    framing = Framing(source, Crop(0, 0, *source), size, Crop(0, 0, *(size or source)))
    out = np.empty((*framing.crop.size, 3), np.uint8)
    converter_for(frame, info, framing, 3, cache).write(frame, out)
    return out


def _plan(info: StreamInfo, framing: Framing, from_luma: bool) -> tuple[list[Step], Box]:
    """The steps, and the box of their result that is the crop."""
    whole = region = 0, 0, info.height, info.width
    scaled = info
    if framing.scaled:
        region = _as_stored(info, framing.region.moved(framing.source, info.upright_size))
        height, width = framing.scaled[::-1] if info.transposed else framing.scaled
        scaled = replace(info, height=height, width=width)
    size, crop = (scaled.height, scaled.width), _as_stored(scaled, framing.crop)
    if region[2:] == size and (from_luma or region == whole):
        box = region[0] + crop[0], region[1] + crop[1], crop[2], crop[3]
        return ([], box) if from_luma else _unscaled(info, box)
    if from_luma:
        return [Step(region, size, "gray", FULL_COLOUR)], crop
    if info.height * info.width <= _SMALL or not _PLANAR.fullmatch(info.pixel_format):
        steps, box = _unscaled(info, region)
        return [*steps, Step(box, size, "rgb24", FULL_COLOUR)], crop
    return _through_planes(region, size, by_field=False), crop


def _unscaled(info: StreamInfo, box: Box) -> tuple[list[Step], Box]:
    """To RGB. Where the format allows, only the blocks that the box touches are converted."""
    size = info.height, info.width
    if info.hdr:  # The quick conversion is a level too dark, which tone-mapping would multiply.
        return _through_planes((0, 0, *size), size, info.interlaced), box
    if info.height % 2 or info.width % 2 or info.interlaced or info.pixel_format not in _EIGHT_BITS:
        return [Step((0, 0, *size), size, "rgb24", _BILINEAR, info.interlaced)], box
    top, left = box[0], max(0, min(box[1], info.width - _NARROWEST))
    top, left = top - top % _BLOCK, left - left % _BLOCK
    bottom, right = box[0] + box[2], max(box[1] + box[3], left + _NARROWEST)
    height = min(info.height, bottom + -bottom % _BLOCK) - top
    width = min(info.width, right + -right % _BLOCK) - left
    step = Step((top, left, height, width), (height, width), "rgb24", _BILINEAR)
    return [step], (box[0] - top, box[1] - left, box[2], box[3])


def _through_planes(box: Box, size: Size, by_field: bool) -> list[Step]:
    """Scale first, and then convert. With a colour for every pixel, swscale has vector code only
    for RGB in separate planes."""
    planes = Step(box, size, "gbrp", _EVERY_PIXEL, by_field)
    return [planes, Step((0, 0, *size), size, "rgb24", _BILINEAR)]


def _as_stored(info: StreamInfo, crop: Crop) -> Box:
    """Where a part of the upright frame lies in the frame as it is decoded."""
    (top, left, height, width, _), (rows, columns) = crop, info.upright_size
    top = rows - top - height if info.flip_y else top
    left = columns - left - width if info.flip_x else left
    return (left, top, width, height) if info.transposed else (top, left, height, width)
