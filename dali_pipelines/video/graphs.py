"""The video graphs: three ways to get frames, and one way to transform them."""

from dataclasses import dataclass

import numpy as np
from nvidia.dali import fn, types

from dali_pipelines.engine.pipeline import Inputs, Node
from python_ops.video.normalization import Normalization
from python_ops.video.transform import FrameTransform


def apply_transform(transform: FrameTransform, video: Node, inputs: Inputs, shrunk: bool) -> Node:
    """From a clip's (T, H, W, C) uint8 frames to its padded row of the batch.

    Frames are `shrunk` if the host decoder has already made them gray, resized and cropped them.
    """
    if not shrunk:
        video = _shrink(transform, video, inputs)
    if transform.time_masks or transform.space_masks:
        video = _mask(transform, video, inputs)
    if transform.channels_first:
        video = fn.transpose(video, perm=[3, 0, 1, 2])
    if transform.normalization:
        video = _normalize(transform, video, transform.normalization)
    return fn.pad(video, axes=[int(transform.channels_first)])


def _shrink(transform: FrameTransform, video: Node, inputs: Inputs) -> Node:
    if transform.gray:
        video = fn.color_space_conversion(video, image_type=types.RGB, output_type=types.GRAY)
    if transform.resize:
        video = fn.resize(video, size=list(map(float, transform.resize)), antialias=True)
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
    shape = (-1, 1, 1, 1) if transform.channels_first else (1, 1, 1, -1)
    mean, std = (
        types.Constant(255 * np.array(levels, np.float32).reshape(shape), device=video.device)
        for levels in normalization
    )
    video = (video - mean) / std
    return fn.cast(video, dtype=types.FLOAT16) if transform.dtype == "float16" else video


@dataclass(frozen=True)
class FramesGraph:
    """Frames that have been decoded already."""

    transform: FrameTransform
    shrunk: bool

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        frames = inputs.device("frames", "FHWC")
        return {"video": apply_transform(self.transform, frames, inputs, self.shrunk)}


@dataclass(frozen=True)
class DecoderGraph:
    """`fn.decoders.video` on fragments. Each codec gets a pipeline of its own."""

    transform: FrameTransform
    codec: str | None
    also_decoded: bool = False

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        video = fn.decoders.video(
            inputs.host("fragment"),
            start_frame=inputs.host("start_frame"),
            end_frame=inputs.host("end_frame"),
            pad_mode="none",  # so that a short fragment shows in the shape and not as black frames
            affine=False,
            device="mixed" if inputs.gpu else "cpu",
        )
        outputs = {
            "video": apply_transform(self.transform, video, inputs, shrunk=False),
            "shape": video.shape(),
        }
        if self.also_decoded:
            outputs["decoded"] = fn.pad(video)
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
        return {
            "video": apply_transform(self.transform, video, inputs, shrunk=False),
            "label": labels,
            "numbers": numbers,
        }
