"""The video graphs: three ways to get frames, and one way to transform them."""

from dataclasses import dataclass

import numpy as np
from nvidia.dali import fn, types

from dali_pipelines.engine.pipeline import Inputs, Node
from python_ops.video.normalization import Normalization
from python_ops.video.transform import FrameTransform


def apply_transform(transform: FrameTransform, video: Node, inputs: Inputs) -> Node:
    """From a clip's cropped (T, H, W, C) uint8 frames to its padded row of the batch.

    DALI has no bfloat16, so that comes out as float32.
    """
    if transform.time_masks or transform.space_masks:
        video = _mask(transform, video, inputs)
    if transform.layout != "BTHWC":
        video = fn.transpose(video, perm=transform.axes)
    if transform.normalization:
        video = _normalize(transform, video, transform.normalization)
    return fn.pad(video, axes=[transform.axis("T")])


def _scale(transform: FrameTransform, video: Node, inputs: Inputs) -> Node:
    """With `_crop`, what the host decoder does by itself."""
    if transform.gray:
        video = fn.color_space_conversion(video, image_type=types.RGB, output_type=types.GRAY)
    if not transform.scales:
        return video
    region = {name: inputs.host(name) for name in ("roi_start", "roi_end")}
    return fn.resize(video, size=inputs.host("scaled"), antialias=True, **region)


def _crop(transform: FrameTransform, video: Node, inputs: Inputs) -> Node:
    if transform.crop:
        video = fn.slice(video, start=inputs.host("corner"), shape=transform.crop, axes=[1, 2])
    return fn.flip(video, horizontal=inputs.host("flip")) if transform.flip else video


def _mask(transform: FrameTransform, video: Node, inputs: Inputs) -> Node:
    wanted = {"frames_kept": transform.time_masks, "pixels_kept": transform.space_masks}
    masks = [inputs.device(name, "FHWC") for name, used in wanted.items() if used]
    kept = masks[0] * masks[1] if len(masks) == 2 else masks[0]
    mean = fn.reductions.mean(video, dtype=types.FLOAT)
    if not transform.normalization:
        mean = fn.cast(mean, dtype=types.UINT8)
    return video * kept + mean * (np.uint8(1) - kept)


def _normalize(transform: FrameTransform, video: Node, normalization: Normalization) -> Node:
    shape = [-1 if axis == "C" else 1 for axis in transform.layout[1:]]
    mean, std = (
        types.Constant(255 * np.array(levels, np.float32).reshape(shape), device=video.device)
        for levels in normalization
    )
    video = (video - mean) / std
    return fn.cast(video, dtype=types.FLOAT16) if transform.dtype == "float16" else video


@dataclass(frozen=True)
class FramesGraph:
    """Frames that have been decoded, scaled and cropped already."""

    transform: FrameTransform

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        frames = inputs.device("frames", "FHWC")
        return {"video": apply_transform(self.transform, frames, inputs)}


@dataclass(frozen=True)
class DecoderGraph:
    """`fn.decoders.video` on fragments. Each codec gets a pipeline of its own."""

    transform: FrameTransform
    codec: str | None
    also_scaled: bool = False

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        video = fn.decoders.video(
            inputs.host("fragment"),
            start_frame=inputs.host("start_frame"),
            end_frame=inputs.host("end_frame"),
            pad_mode="none",  # so that a short fragment shows in the shape and not as black frames
            affine=False,
            device="mixed" if inputs.gpu else "cpu",
        )
        scaled = _scale(self.transform, video, inputs)
        cropped = _crop(self.transform, scaled, inputs)
        outputs = {
            "video": apply_transform(self.transform, cropped, inputs),
            "shape": video.shape(),
        }
        if self.also_scaled:
            outputs["scaled"] = fn.pad(scaled)
        return outputs


@dataclass(frozen=True)
class ReaderGraph:
    """DALI's video reader over a list of `path label start end` rows, one sample each."""

    transform: FrameTransform
    file_list: str
    longest: int

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        common = {
            "file_list": self.file_list,
            "sequence_length": self.longest,
            "enable_frame_num": "sequence",
            "random_shuffle": False,
        }
        if inputs.gpu:
            video, labels, numbers = fn.readers.video(
                device="gpu",
                file_list_frame_num=True,
                file_list_include_preceding_frame=True,  # no effect here, but it warns if unset
                pad_sequences=True,
                **common,
            )
        else:
            video, labels, numbers = fn.experimental.readers.video(
                device="cpu",
                file_list_format="frames",
                file_list_include_end=False,
                pad_mode="constant",
                **common,
            )
        video = fn.slice(video, start=[0], shape=inputs.host("length"), axes=[0])
        video = _crop(self.transform, _scale(self.transform, video, inputs), inputs)
        return {
            "video": apply_transform(self.transform, video, inputs),
            "label": labels,
            "numbers": numbers,
        }
